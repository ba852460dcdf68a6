"""What passes between the core and the built-in callbacks and adapters, besides the public API.

None of it is promised to users. It is `Window.table`, `Tracker.internals`, and the mixins below.
The core asks for those by class, so no name in a user's callback can be taken for one of them.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from stepsignal.core.state import RunState
from stepsignal.groups.team import Alone
from stepsignal.replay.replay import Replay
from stepsignal.rows.timing import Stopwatch
from stepsignal.rows.window import Window


class Internals:
    """Built-in code reads the state, and changes it only through the state's own methods."""

    def __init__(
        self,
        state: RunState,
        last_values: Callable[[], dict[str, Any] | None],
        follow_weights: Callable[[Any], None],
        report_late: Callable[[Any, dict[str, Any]], None],
        stopwatch: Stopwatch | None,
        offer_config: Callable[[Mapping[str, Any], bool], None],
    ) -> None:
        self.state, self.stopwatch, self.offer_config = state, stopwatch, offer_config
        #: Given the tracker, a report that not all ranks need make. It waits for an exchange.
        self.report_late = report_late
        #: Those of the newest row, unless its window has closed.
        self.last_values = last_values
        #: Given a snapshot's tracker state, tells the triggers that the model is that one again.
        self.follow_weights = follow_weights
        #: A rollback that waits for its safe point, and must not come after another action.
        self.before_action: Callable[[Any], None] | None = None
        #: The tracker's, for an adapter that must know what it runs beside.
        self.callbacks: Sequence[object] = ()
        self.team = Alone()
        self.replay = Replay()
        #: For built-in callbacks that work together, each kind under its own class.
        self.shared: dict[type, Any] = {}
        #: An adapter's, if its framework's object must be brought up to date before it is shown.
        self.before_native: Callable[[], object] | None = None
        #: An adapter's: true while the user's step code runs for something that is no step.
        self.ignores_additions: Callable[[], object] | None = None
        #: An adapter's: given the tracker and a report's values, it returns those to deliver.
        self.before_report: Callable[[Any, dict[str, Any]], dict[str, Any]] | None = None
        #: An adapter's: sinks get the next report, but neither triggers nor `Tracker.latest` do.
        self.next_report_is_aside = False
        #: An adapter's: a signal that it holds back, which the next exchange gives to all ranks.
        self.held_signal: str | None = None

    def leave_group(self) -> None:
        team, self.team = self.team, Alone(self.team.rank)
        team.leave()

    def interrupt(self, cause: str, at_safe_point: bool = False) -> None:
        """A signal is about to end the run, and the other ranks may not be ending theirs."""
        self.state.interrupt(cause)
        if not (at_safe_point and self.team.agreed_signal):
            self.leave_group()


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


class OutlivesTraining:
    """Controls that may reach the model from a validation which is a run of its own."""


class LeavesWeights:
    """An action that a waiting rollback need not hurry for."""


class VoidsTraining:
    """Once its trigger has fired for a row, no later row steers until the model is put back."""


class FollowsWeights:
    def follow_weights(self, state: dict[str, Any] | None) -> None:
        """The model is as it was when this trigger had ``state``, if it had one."""
        raise NotImplementedError


class Timed:
    """A trigger that may fire by the clock. A stop for that reason does not last."""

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
