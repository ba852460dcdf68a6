"""What a run does at a safe point when a signal waits, or when a sink has failed.

In both cases the model comes first: the run is saved as it would be at its end, and stays open.
Only then does the signal have its effect, or is the sink's error raised. The ranks of a group learn
of either at an exchange, so that all of them save at the same safe point.
"""

from __future__ import annotations

import math
from time import monotonic
from typing import Any, Callable

from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.protocols import SavesRun, WorksInBackground
from stepsignal.core.state import RunState
from stepsignal.process.shutdown import SHUTDOWN, Guard
from stepsignal.support.errors import attempt, logger, raise_first

#: The cause that the other ranks are told of in place of a signal's name.
_FAILED_SINK = "a failed sink"
#: A sink that is often stuck for a few seconds must not turn every step into a save.
_SECONDS_BETWEEN_PRECAUTIONS = 300


class Interruptions:
    def __init__(self, guard: Guard, state: RunState, dispatcher: Dispatcher) -> None:
        self._guard, self._state, self._dispatcher = guard, state, dispatcher
        self._policy = dispatcher.policy
        self._has_snapshots = any(isinstance(one, SavesRun) for one in dispatcher.callbacks)
        self._after_saves: list[Callable[[Any], object]] = []
        self._next_save = -math.inf

    @property
    def cause(self) -> str | None:
        """What this rank has to do at its next safe point, if anything."""
        if SHUTDOWN.requested and not SHUTDOWN.is_ready(self._guard):
            return SHUTDOWN.cause
        return None if self._policy.held is None else _FAILED_SINK

    def begin_training(self) -> None:
        self._guard.trains = True
        unheard = SHUTDOWN.unheard_signals(self._guard)
        if unheard:
            logger.warning(
                "%s will not save this run, because Python handles signals only in the main "
                "thread; open the tracker there, or pass handle_signals=False",
                " and ".join(unheard),
            )

    def note_first_step(self) -> None:
        self._policy.holds_sink_errors = self._has_snapshots
        SHUTDOWN.listen()

    def end_training(self) -> list[BaseException]:
        """Return a sink's error that is still held back, in a list."""
        self._guard.trains = self._policy.holds_sink_errors = False
        self._after_saves = []
        return self._policy.take_held()

    def await_signals(self, *numbers: Any) -> None:
        """For an adapter whose trainer has handlers that must run at a safe point."""
        self._guard.adapters_signals = numbers

    def look_again(self) -> None:
        """Have the tracker come to `at_safe_point` at its next safe point, if there is cause."""
        if self._after_saves:
            self._dispatcher.wait(_nothing)

    def take_on(self, cause: str | None) -> None:
        """The ranks have agreed on a cause, which this one may not have had itself."""
        if cause == _FAILED_SINK:
            self._dispatcher.wait(_nothing)  # so that the next safe point is looked at
        elif cause is not None:
            SHUTDOWN.take_on(cause)

    def after_saves(self, tracker: Any, function: Callable[[Any], object]) -> None:
        """Call a function with the tracker at the next safe point, once the saves there are done.

        It is called at once if the run has no snapshots, or does not train.
        """
        if not (self._has_snapshots and self._guard.trains):
            function(tracker)
        elif function not in self._after_saves:
            self._after_saves.append(function)
            tracker.at_safe_point(_nothing)

    def at_safe_point(self, tracker: Any) -> None:
        """The work that was waiting for this safe point has been done."""
        while self._after_saves:
            self._after_saves.pop(0)(tracker)
        team = tracker.internals.team
        cause = team.agreed_interruption if team.is_together else self.cause
        if cause == _FAILED_SINK:
            self.save(tracker)
            team.agreed_interruption = None
            raise_first(self._policy.take_held())
        elif cause is not None:
            self.obey(tracker, cause)

    def obey(self, tracker: Any, cause: str) -> None:
        """Save for a signal, and let it have its effect. Some other run may still hold it back."""
        team = tracker.internals.team
        self._state.interrupt(cause, may_train_on=not SHUTDOWN.kills(cause))
        try:
            self._save_for_signal(tracker)
        finally:
            self._state.end_interruption()
            team.agreed_interruption = None
        # A second signal that is waiting needs no second save, but in a group it needs agreement.
        while SHUTDOWN.release(self._guard, cause) and SHUTDOWN.cause and not team.is_together:
            cause = SHUTDOWN.cause

    def pass_on_unsaved(self, cause: str) -> None:
        """For an adapter whose trainer has a handler that saves by itself, even in a validation."""
        SHUTDOWN.release(self._guard, cause)

    def save(self, tracker: Any) -> None:
        """Save the snapshots that the end of training would."""
        with self._guard.lock, self._state.unscheduled_save():
            tracker.flush()
            self._dispatcher.fire_at_end(tracker, only=SavesRun)

    def save_before_long_wait(self, tracker: Any) -> None:
        """For a function of `after_saves`. In a group, the other ranks would not be saving."""
        is_alone = not tracker.internals.team.is_together
        is_at_safe_point = self._has_snapshots and self._guard.trains
        if (
            is_at_safe_point
            and is_alone
            and not SHUTDOWN.requested
            and monotonic() > self._next_save
        ):
            self._next_save = monotonic() + _SECONDS_BETWEEN_PRECAUTIONS
            self.save(tracker)

    def after_failed_fetch(self, tracker: Any) -> None:
        """Save and obey a waiting signal if drawing the next batch has failed, as by that signal.

        The model is still that of the last safe point. Other ranks may be anywhere in their step.
        """
        state, cause = self._state, self.cause
        if cause in (None, _FAILED_SINK) or not state.is_at_rest or self._dispatcher.running:
            return
        tracker.internals.leave_group()
        state.drop_micro_batches()
        self.obey(tracker, str(cause))

    def wait_for_background(self) -> None:
        for callback in self._dispatcher.callbacks:
            if isinstance(callback, WorksInBackground):
                callback.wait_until_idle()

    def _save_for_signal(self, tracker: Any) -> None:
        errors: list[BaseException] = []
        with self._guard.lock:
            attempt(errors, tracker.flush)
            if self._state.is_training and not self._state.repeats_its_end:
                with SHUTDOWN.saving():
                    attempt(errors, self._dispatcher.fire_at_end, tracker)
            attempt(errors, tracker.flush)
        for error in errors:
            if not isinstance(error, Exception):
                raise error
            logger.error("an error came while the run was saved for a signal", exc_info=error)


def _nothing() -> None:
    """Work for a safe point, which only makes the tracker look at that point."""
