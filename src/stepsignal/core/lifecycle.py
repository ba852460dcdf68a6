"""Opens and closes phases and epochs, so that whatever began also ends."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stepsignal.core.boundary import Boundary
from stepsignal.core.delivery import Delivery
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.failures import attempt, logger, raise_first
from stepsignal.core.interrupts import uninterrupted
from stepsignal.core.phase import Phase
from stepsignal.core.shutdown import SHUTDOWN, OpenRun

if TYPE_CHECKING:
    from stepsignal.core.tracker import Tracker


class Lifecycle:
    def __init__(
        self, tracker: Tracker, dispatcher: Dispatcher, delivery: Delivery, handle_signals: bool
    ) -> None:
        self.current: Phase | None = None
        self.training = Phase("train")  # outlives a run, because a closed tracker counts on
        self.run = OpenRun(self._close_all, handle_signals)
        self.boundary = Boundary(self.training)
        self._stack: list[Phase] = []
        self._tracker = tracker
        self._dispatcher = dispatcher
        self._delivery = delivery

    def require(self, call: str) -> Phase:
        if self.current is None:
            raise RuntimeError(f"{call}() was called outside a run; put it inside `with tracker:`")
        return self.current

    @property
    def depth(self) -> int:
        """How many `begin` calls are still to be ended."""
        return sum(phase.depth for phase in self._stack)

    def unwind(self, depth: int, error: BaseException | None) -> None:
        """End a ``with`` block's phase, and any that has been left open inside it."""
        errors: list[BaseException] = []
        for _ in range(self.depth - depth):
            attempt(errors, self.end, error)
        raise_first(errors)

    def begin(self, name: str) -> None:
        if self.current is not None and self.current.name == name:
            self.current.depth += 1
            return
        phase = self.training if name == "train" else Phase(name)
        if phase in self._stack:
            raise RuntimeError(f"cannot begin 'train' inside its own {self._stack[-1].name!r}")
        if self.current is None:
            self._open_run()
        else:
            self._delivery.flush(self.current, shared=False)
        phase.start_pass(phase.unfinished_batch)
        phase.depth, phase.in_epoch, phase.between_passes = 1, False, False
        phase.step_begun_at = phase.planned_epochs = None
        self._stack.append(phase)
        self.current = phase
        try:
            if phase.trains:
                self._tracker._team.join()
            self._delivery.reschedule(phase)
            self._dispatcher.stage("on_begin", self._tracker, () if phase.trains else None)
            if not phase.trains:
                self.begin_epoch(phase)
        except BaseException as error:
            self._end_phase(error, whole=False)
            raise

    def end(self, error: BaseException | None) -> None:
        with self._delivery.lock:
            if self.current is None:
                return
            if self.current.depth == 1:
                self._end_phase(error, whole=error is None)
            else:
                self.current.depth -= 1
                errors: list[BaseException] = []
                attempt(errors, self._flush, self.current, False)
                raise_first(errors, unless=error)

    def begin_epoch(self, phase: Phase) -> None:
        if phase.in_epoch:
            if not phase.trains:
                return  # `begin` has begun it
            phase.start_pass(0)  # the previous one was cut short
        phase.in_epoch = True
        self._dispatcher.stage("on_epoch_begin", self._tracker)

    def end_epoch(self, phase: Phase) -> None:
        if phase.trains:
            self.boundary.reach()
        self._flush(phase)
        phase.in_epoch = False
        phase.start_pass(0)
        self._tracker.epoch += phase.trains
        self._delivery.reschedule(phase)
        self._dispatcher.stage("on_epoch_end", self._tracker, () if phase.trains else None)
        if self._tracker._team.together:
            self._flush(phase)  # so that a stop from this stage comes before the next epoch

    def _flush(self, phase: Phase, shared: bool = True) -> None:
        self._delivery.flush(phase, shared=shared and bool(phase.trains))

    def _open_run(self) -> None:
        self._tracker.stop_reason, self._tracker._diverged = None, False
        self._tracker._team.rank = self._tracker._team.group.rank
        SHUTDOWN.add(self.run)
        try:
            self._dispatcher.enter(with_sinks=self._tracker._team.rank == 0)
        except BaseException as error:
            errors: list[BaseException] = []
            self._close_run(errors, error)
            raise_first(errors, unless=error)
            raise

    @uninterrupted
    def _end_phase(self, error: BaseException | None, whole: bool) -> None:
        """``whole`` is false when the loop did not get to finish what it was doing."""
        phase = self._stack[-1]
        errors: list[BaseException] = []
        team = self._tracker._team
        if phase.trains and error is not None:
            self.boundary.abandon()
            attempt(errors, team.leave)
        elif phase.trains:
            attempt(errors, self.boundary.reach)
        attempt(errors, self._flush, phase)
        if whole and not errors and phase.in_epoch and (phase.pass_complete or not phase.trains):
            attempt(errors, self.end_epoch, phase)
        ask = () if phase.trains and error is None and not errors else None
        attempt(errors, self._dispatcher.stage, "on_end", self._tracker, ask)
        if phase.trains:
            attempt(errors, team.leave)
        attempt(errors, self._flush, phase)
        self._stack.pop()
        self.current = self._stack[-1] if self._stack else None
        if self.current is None:
            self._close_run(errors, error or next(iter(errors), None))
        else:
            self._delivery.reschedule(self.current)
        raise_first(errors, unless=error)

    def _close_run(self, errors: list[BaseException], error: BaseException | None) -> None:
        attempt(errors, self._dispatcher.exit, error)
        SHUTDOWN.remove(self.run)

    def obey_sigterm(self) -> None:
        team = self._tracker._team
        if team.together and team.rank:  # rank 0 may need this rank to end one more step
            self._tracker.request_stop("SIGTERM")
        else:
            SHUTDOWN.finish(at_boundary=self.run)

    def _close_all(self, error: BaseException | None) -> None:
        with self._delivery.lock:
            errors: list[BaseException] = []
            attempt(errors, self._tracker._team.leave)
            self._tracker.request_stop("SIGTERM" if error is None else str(error))
            if str(error) == "SIGTERM" and self.training in self._stack:
                if self.training.between_passes:  # say, in a long validation: the model is at rest
                    error = None
                else:
                    logger.warning("SIGTERM: no step ended in time, so AtEnd does not fire")
            while self._stack:
                attempt(errors, self._end_phase, error, False)
            raise_first(errors)
