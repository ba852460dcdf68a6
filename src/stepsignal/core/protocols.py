"""What the core asks of built-in callbacks, triggers and controls, besides the public API.

None of it is promised to users. The core asks for these mixins by class, so no name in a user's
callback can be taken for one of them.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable

from stepsignal.rows.window import Window


class Labelled:
    """A callback or a trigger that goes by something other than its class's name."""

    def state_label(self) -> str:
        raise NotImplementedError


def label_of(owner: object) -> str:
    return owner.state_label() if isinstance(owner, Labelled) else type(owner).__name__


class HasNoPast:
    """A callback that may be added between two starts without a word."""


class FollowsPosition:
    def step_cell(self) -> memoryview:
        """Where `record` stores the step, at index 0. A stage would double its cost."""
        raise NotImplementedError

    def on_position(self, tracker: Any) -> None:
        """A tracker is made or moved, perhaps outside a run."""


class UsesControls:
    def on_controls(self, tracker: Any) -> None:
        """An adapter has brought controls to a training phase that was already open."""

    def on_first_step(self, tracker: Any) -> None:
        """Training takes its first step, or ends without one. No controls will come now."""

    def on_late_safe_point(self, tracker: Any) -> None:
        """The loop declares a safe point at a step whose ``record`` was taken for one."""

    def on_release(self, tracker: Any) -> None:
        """A training with these controls ends cleanly. Another may follow in the same run."""


class KnowsWeights:
    """Controls that can tell whether they are of the same model as others."""

    def weight_objects(self) -> Iterable[object]:
        """Return objects that belong to this model alone, and that allow weak references."""
        raise NotImplementedError


class ChecksCompleteness:
    """Controls that can notice something which a snapshot needs, and which they were not given."""

    def check_complete(self) -> None:
        """Raise a ``ValueError`` that names it. This may be slow."""
        raise NotImplementedError


class SavesRun:
    """A callback that saves snapshots, which must not be lost to a sink's trouble."""

    #: Whether a score decides what it saves.
    saves_best = False


class WorksInBackground:
    def wait_until_idle(self) -> None:
        """Wait until what was handed over is done, unless it is stuck."""
        raise NotImplementedError


class WatchesName:
    """A trigger that waits for a value."""

    def warn_if_absent(self, tracker: Any) -> None:
        """Training has ended cleanly. Warn if that value never came."""
        raise NotImplementedError


class WaitsForScore:
    """A trigger that compares scores. Validations that never bring its score are an error."""

    name: str

    @property
    def has_had_score(self) -> bool:
        raise NotImplementedError


class KeepsRunState:
    """A callback whose state is about one run, as that of every trigger and monitor is."""


class LeavesWeights:
    """An action that a waiting rollback need not hurry for."""


class VoidsTraining:
    """Once its trigger has fired for a row, no later row steers until the model is put back."""


class FollowsWeights:
    def follow_weights(self, state: dict[str, Any] | None) -> None:
        """The model is as it was when this trigger had ``state``, if it had one."""
        raise NotImplementedError


class Timed:
    """A trigger that may fire by the clock. A stop for that reason is not final."""

    _clock_fired_at: int | None = None

    def note_firing(self, step: int, fires: bool) -> bool:
        if fires:
            self._clock_fired_at = step
        return fires

    def has_fired_by_clock(self, step: int) -> bool:
        return self._clock_fired_at == step


class WantsRows:
    def rows_per_call(self) -> int:
        """A window closes at each multiple of so many rows of a phase, unless this is 0."""
        raise NotImplementedError


class WatchesTrainingThread:
    """A sink that follows what the user's code does, even from inside a `Background`."""

    def look_around(self, tracker: Any) -> None:
        """Called in the training thread after each step, so it must be quick."""
        raise NotImplementedError

    def on_step_end(self, tracker: Any) -> None:
        self.look_around(tracker)


class KnowsNextStep:
    """A trigger that need not be asked before the step at which it fires."""

    #: Tells the tracker that `next_step` may have another answer now.
    on_change: Callable[[], object] | None = None

    def next_step(self, tracker: Any) -> float:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if self.on_change is not None and not name.startswith("_"):
            self.on_change()


class Ticks:
    """A callback or a trigger that only watches the clock, so quick steps may pass it by.

    It gets the first step's begin, and a step's end at least once a tick.
    """


class ScansColumn:
    """A trigger that takes a window in one call, in place of ``after_row`` for each row."""

    def scan(self, tracker: Any, window: Window) -> list[int] | None:
        """Return the rows that fire; or None, having changed nothing, to be asked row by row."""
        raise NotImplementedError


def is_built_in(trigger: object, question: str) -> bool:
    """The two shortcuts above say nothing of a trigger that a user has changed."""
    return type(trigger).__module__.startswith("stepsignal.") and question not in vars(trigger)


class FiresOncePerWindow:
    """``on_trigger`` is called just for the last of a window's rows that fire."""
