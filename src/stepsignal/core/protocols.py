"""What the core asks of built-in callbacks and triggers, besides the public API.

None of it is promised to users. The core asks for these mixins by class, so no method of a user's
callback can be taken for one of them.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping, NamedTuple

from stepsignal.rows.window import Window


class Labelled:
    """A callback or a trigger that is known by something other than its class's name."""

    def state_label(self) -> str:
        raise NotImplementedError


def label_of(owner: object) -> str:
    """Return the name of a callback or a trigger in messages and in saved states."""
    return owner.state_label() if isinstance(owner, Labelled) else type(owner).__name__


class FollowsPosition:
    """A callback that publishes the current step. A stage for that would double a step's cost."""

    def step_cell(self) -> memoryview:
        """Return the memory in which `record` stores the step, at index 0."""
        raise NotImplementedError

    def on_position(self, tracker: Any) -> None:
        """The tracker has been made or moved, perhaps outside a run."""


class WatchesName:
    """A trigger that waits for a value."""

    def warn_if_absent(self, tracker: Any) -> None:
        """Training has ended cleanly. Warn if that value never came."""
        raise NotImplementedError


class FiresByClock:
    """A trigger that may fire by the clock. A stop for that reason is not final."""

    _clock_fired_at: int | None = None

    def note_firing(self, step: int, fires: bool) -> bool:
        if fires:
            self._clock_fired_at = step
        return fires

    def has_fired_by_clock(self, step: int) -> bool:
        return self._clock_fired_at == step


class WantsRows:
    """A sink that needs its rows at fixed intervals."""

    def rows_per_call(self) -> int:
        """Return n to have a window close at each multiple of n rows of a phase, or else 0."""
        raise NotImplementedError


class WatchesTrainingThread:
    """A sink that follows what the user's code does, even from inside a `Background`."""

    def watch_training_thread(self, tracker: Any) -> None:
        """This is called in the training thread after each step, so it must be quick."""
        raise NotImplementedError

    def on_step_end(self, tracker: Any) -> None:
        self.watch_training_thread(tracker)


class ProtectsParent:
    """A sink that must not write a branch's rows where it wrote those of the branch's parent."""

    def why_unable_to_branch(self, parent: Mapping[str, Any]) -> str | None:
        """Return the cause and the remedy if it would. ``parent`` is that run's tracker state."""
        raise NotImplementedError


class KnowsNextStep:
    """A trigger that need not be checked before the step at which it fires."""

    #: It tells the tracker that `next_step` may have another answer now.
    on_change: Callable[[], object] | None = None

    def next_step(self, tracker: Any) -> float:
        """Return the first step at which this may fire."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if self.on_change is not None and not name.startswith("_"):
            self.on_change()


class Moments(NamedTuple):
    """When a trigger would have fired, in a run that has got to some position."""

    #: The steps, in rising order, and the epochs at whose ends it fired.
    steps: Iterable[int] = ()
    epochs: Iterable[int] = ()
    #: How many rows fired it.
    rows: int = 0


class FollowsSchedule:
    """A trigger that can tell when it would have fired, without having seen the training."""

    def moments_up_to(
        self, tracker: Any, step: int, epoch: int, epochs_done: float | None
    ) -> Moments:
        """Return its firings in ``step`` steps, in which ``epoch`` epochs have ended.

        ``epochs_done`` also has the fraction of the next epoch, or is None if that is not known.
        """
        raise NotImplementedError


class ScansColumn:
    """A trigger that takes a window in one call, in place of ``after_row`` for each row."""

    def scan(self, tracker: Any, window: Window) -> list[int] | None:
        """Return the rows that fire. To be asked row by row, change nothing and return None."""
        raise NotImplementedError


def is_built_in(owner: object, method: str) -> bool:
    """Return whether that method is our own. The shortcuts above do not hold for a user's."""
    return type(owner).__module__.startswith("stepsignal.") and method not in vars(owner)


# A built-in class says yes to each of the following by a class attribute of the same name, with a
# leading underscore.


def only_watches_clock(listener: object) -> bool:
    """Return whether quick steps may pass a callback or a trigger by.

    It then hears the first step begin, and a step end at least once in each period of a timer.
    """
    return getattr(listener, "_only_watches_clock", False)


def fires_once_per_window(callback: object) -> bool:
    """Return whether ``on_trigger`` is called just for the last of a window's rows that fire."""
    return getattr(callback, "_fires_once_per_window", False)
