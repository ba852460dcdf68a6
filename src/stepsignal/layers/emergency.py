"""Saves the run at a safe point, because a signal waits or because a sink has failed.

In both cases the model comes first: the run is saved as it would be at its end, and stays open.
Only then does the signal take effect, or is the sink's error raised. The ranks of a group learn of
either at an exchange, so that all of them save at the same safe point.
"""

from __future__ import annotations

import math
from functools import partial
from time import monotonic
from typing import Any, Callable

from stepsignal.core.callback import Callback
from stepsignal.core.calls import Call, CallQueue
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layer
from stepsignal.core.progress import Progress
from stepsignal.layers.data import DataPosition
from stepsignal.layers.drivers import Drivers
from stepsignal.layers.interruptions import Interruptions, Unscheduled
from stepsignal.layers.protocols import SavesRun
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.saves import Saves
from stepsignal.layers.signals import FAILED_SINK, Signals
from stepsignal.layers.waiting import WaitingWork, do_nothing
from stepsignal.process.output import say_on_stderr
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.support.errors import attempt, logger, raise_first

#: A sink that is often stuck for a few seconds must not turn every step into a save.
_SECONDS_BETWEEN_PRECAUTIONS = 300


class EmergencySaves(Layer):
    def __init__(
        self,
        progress: Progress,
        dispatcher: Dispatcher,
        resumes: Resumes,
        interruptions: Interruptions,
        drivers: Drivers,
        data: DataPosition,
        signals: Signals,
        waiting: WaitingWork,
        ranks: Ranks,
        saves: Saves,
    ) -> None:
        self._progress = progress
        self._dispatcher = dispatcher
        self._resumes = resumes
        self._interruptions = interruptions
        self._drivers = drivers
        self._data = data
        self._signals = signals
        self._waiting = waiting
        self._ranks = ranks
        self._saves = saves
        self._has_snapshots = any(isinstance(one, SavesRun) for one in dispatcher.callbacks)
        self._after_saves: list[Callable[[Any], object]] = []
        self._next_precaution = -math.inf

    def save_if_needed(self, tracker: Any) -> None:
        """At a safe point, after the work that has waited: save for a signal or a failed sink."""
        while self._after_saves:
            self._after_saves.pop(0)(tracker)
        cause = self._ranks.cause  # for a single process, that is simply its own
        if cause == FAILED_SINK:
            self._save_snapshots(tracker)
            self._ranks.forget_cause()
            raise_first(self._dispatcher.policy.take_held())
        elif cause is not None:
            self.obey_signal(tracker, cause)

    def put_off(self) -> None:
        """Leave all this to the next safe point, and see to it that that one is not passed by."""
        if self._after_saves:
            self._waiting.add(do_nothing)

    # For a signal

    def obey_signal(self, tracker: Any, signal: str) -> None:
        """Save for a signal, and let it take effect, unless another run still holds it back."""
        is_together = self._ranks.is_together
        self._interruptions.begin(signal, may_continue=not SHUTDOWN.kills(signal))
        try:
            self._save_for_signal(tracker)
        finally:
            self._interruptions.end()
            self._ranks.forget_cause()
        while True:
            has_taken_effect = SHUTDOWN.release(self._signals.guard, signal)  # it may kill us here
            # Another signal that waits needs no second save, but in a group it needs agreement.
            next_signal = SHUTDOWN.cause
            if not has_taken_effect or next_signal is None or is_together:
                return
            signal = next_signal

    def after_error_between_steps(self, tracker: Any) -> None:
        """Obey a waiting signal if the loop has failed between two steps.

        Mostly, drawing a batch has failed because the signal killed a loader's worker. The model is
        still that of the last safe point. Other ranks may be anywhere in their step.
        """
        cause = self._signals.cause
        if cause is None or cause == FAILED_SINK:
            return
        if self._drivers.is_idle and not self._dispatcher.running:
            self._ranks.leave()
            self._data.drop_micro_batches()
            self.obey_signal(tracker, cause)

    def log_if_signal_kills(self, error: Exception) -> None:
        """Log an error of a safe point's work, if the process will die before it can be raised."""
        signal = SHUTDOWN.cause
        if signal is not None and SHUTDOWN.kills(signal):
            logger.error("the work at a safe point failed while %s waited", signal, exc_info=error)

    def _save_for_signal(self, tracker: Any) -> None:
        errors: list[BaseException] = []
        with self._signals.guard.lock:
            attempt(errors, tracker.flush)
            if self._progress.is_training and not self._resumes.is_rerunning_finished:
                with SHUTDOWN.saving():
                    attempt(errors, self._fire_end_triggers, tracker, Callback)
            # An earlier save may still be under way. A second Ctrl-C does not wait for it.
            if all(isinstance(error, Exception) for error in errors):
                attempt(errors, partial(self._saves.settle, tracker, is_final=True))
            attempt(errors, tracker.flush)
        for error in errors:
            if not isinstance(error, Exception):
                raise error
            logger.error("an error came while the run was saved for a signal", exc_info=error)
        step = self._progress.step
        if not errors and step in self._saves.saved_steps[-1:] and self._ranks.rank == 0:
            say_on_stderr(f"\nstepsignal: saved step {step}.")

    # For a sink that has failed or is slow

    def after_saves(self, tracker: Any, function: Callable[[Any], object]) -> None:
        """Call a function with the tracker at the next safe point, once the saves there are done.

        It is called at once if the run has no snapshots, or does not train.
        """
        if not (self._has_snapshots and self._signals.guard.trains):
            function(tracker)
        elif function not in self._after_saves:
            self._after_saves.append(function)
            tracker.at_safe_point(do_nothing)  # only a safe point with work comes here

    def save_before_long_wait(self, tracker: Any) -> None:
        """Save as a precaution. Only a function of `after_saves` may call this."""
        is_at_safe_point = self._has_snapshots and self._signals.guard.trains
        # In a group the other ranks would not be saving, and a signal brings a save of its own.
        if not is_at_safe_point or self._ranks.is_together or SHUTDOWN.requested:
            return
        if monotonic() > self._next_precaution:
            self._next_precaution = monotonic() + _SECONDS_BETWEEN_PRECAUTIONS
            self._save_snapshots(tracker)

    def _save_snapshots(self, tracker: Any) -> None:
        """Save the snapshots that the end of training would."""
        with self._signals.guard.lock, self._interruptions.unscheduled(Unscheduled.SAVE):
            tracker.flush()
            self._fire_end_triggers(tracker, SavesRun)

    def _fire_end_triggers(self, tracker: Any, kind: type) -> None:
        """Fire the callbacks of one kind as training's end would, while the run stays open."""
        dispatcher = self._dispatcher
        errors: list[BaseException] = []
        wanted = {one for one in dispatcher.entered if isinstance(dispatcher.callbacks[one], kind)}
        checks = [check for check in dispatcher.listeners.checks["on_end"] if check.owners & wanted]
        fired = dispatcher.check_triggers(checks, (tracker,), errors) & wanted
        calls = [Call(owner, "on_trigger") for owner in sorted(fired)]
        dispatcher.run(CallQueue("at_end", calls), tracker, errors)
        attempt(errors, self._waiting.run, tracker)  # a `Snapshot` that is fired waits there
        raise_first(errors)

    # Hooks

    def first_step(self, tracker: Any) -> None:
        if self._has_snapshots:
            self._dispatcher.policy.hold_sink_errors()

    def training_ended(self, succeeded: bool) -> None:
        self._after_saves = []
        raise_first(self._dispatcher.policy.stop_holding())
