"""What is done to an open run from outside its loop, just before a signal takes effect.

If the signal will end the process, the run is closed, so that sinks write their last rows. If it
goes on to a handler, the rows are only delivered. The interpreter's exit closes runs too. This may
run in another thread, and in the middle of a step, so it never begins a save. It does wait for
one that is under way.
"""

from __future__ import annotations

from contextlib import contextmanager
from functools import partial
from typing import Any, Iterator

from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layer, Opener
from stepsignal.core.phases import Phases
from stepsignal.core.progress import Phase, Progress
from stepsignal.core.windows import Windows
from stepsignal.layers.interruptions import Interruptions, Unscheduled
from stepsignal.layers.protocols import WorksInBackground
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.saves import Saves
from stepsignal.layers.signals import Signals
from stepsignal.process.guard import RunHandle, Terminated
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.support.errors import attempt, logger, raise_first


class ForcedEnd(Layer):
    def __init__(
        self,
        progress: Progress,
        dispatcher: Dispatcher,
        interruptions: Interruptions,
        signals: Signals,
        ranks: Ranks,
        saves: Saves,
    ) -> None:
        self._progress = progress
        self._dispatcher = dispatcher
        self._interruptions = interruptions
        self._signals = signals
        self._ranks = ranks
        self._saves = saves

    def _deliver(self, tracker: Any) -> None:
        with self._outside_the_loop(str(SHUTDOWN.cause)):
            Windows.of(tracker).flush(tracker)
            for callback in self._dispatcher.callbacks:
                if isinstance(callback, WorksInBackground):
                    callback.wait_until_idle()
            self._saves.wait_for_worker()

    def _close(self, tracker: Any, cause: str) -> None:
        with self._outside_the_loop(cause):
            errors: list[BaseException] = []
            attempt(errors, self._ranks.leave)
            for _ in range(self._progress.depth):
                attempt(errors, Phases.of(tracker).end, tracker, Terminated(cause))
            raise_first(errors)

    @contextmanager
    def _outside_the_loop(self, cause: str) -> Iterator[None]:
        interruptions = self._interruptions
        with self._signals.guard.lock, interruptions.unscheduled(Unscheduled.MID_STEP):
            interruptions.begin(cause)
            try:
                yield
            finally:
                if self._progress.current is not None:
                    interruptions.end()

    # Hooks

    def run_opening(self, tracker: Any, phase_name: str, opener: Opener) -> None:
        close, deliver = partial(self._close, tracker), partial(self._deliver, tracker)
        SHUTDOWN.add(
            self._signals.guard, RunHandle(close, deliver, self._dispatcher.running_sink_call)
        )

    def phase_ending(self, tracker: Any, phase: Phase, error: BaseException | None) -> None:
        """Log the error that ends the run, since a waiting signal may leave no time to show it."""
        signal = SHUTDOWN.cause if SHUTDOWN.requested else None
        if error is None or signal is None or self._progress.depth > 1:
            return
        self._interruptions.begin(signal)
        if isinstance(error, Exception):
            logger.error("the run failed while %s waited for a safe point", signal, exc_info=error)

    def run_closed(self, errors: list[BaseException], error: BaseException | None) -> None:
        if SHUTDOWN.requested:  # the signal takes effect next, so the errors are only logged
            raise_first(errors, unless=error or Terminated(SHUTDOWN.cause))
        SHUTDOWN.remove(self._signals.guard)
