"""Keeps the ranks of a group in agreement: on their rows, their stop, and when they save.

The ranks *exchange* a message at each collective flush. It carries the rows, any rank's stop or
signal, and whether any is still writing a snapshot. If windows are far apart, they exchange a
*heartbeat* without rows in between, so that all hear of a signal within about a second.
"""

from __future__ import annotations

from typing import Any

from stepsignal.core.layer import Layer, Opener, Peers
from stepsignal.core.progress import Phase, Progress, Warner
from stepsignal.groups.process_group import HEARTBEAT, ProcessGroup, SingleProcess
from stepsignal.groups.sync_interval import SyncInterval
from stepsignal.layers.identity import RunIdentity
from stepsignal.layers.protocols import Work
from stepsignal.layers.signals import FAILED_SINK, Signals
from stepsignal.layers.waiting import WaitingWork, do_nothing
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.rows.closed import ClosedWindow
from stepsignal.rows.schedule import Schedule
from stepsignal.support.stops import Stop, foremost


class Ranks(Layer, Peers):
    def __init__(
        self,
        progress: Progress,
        schedule: Schedule,
        identity: RunIdentity,
        signals: Signals,
        waiting: WaitingWork,
    ) -> None:
        self._progress = progress
        self._schedule = schedule
        self._identity = identity
        self._signals = signals
        self._waiting = waiting
        #: How many ranks the latest training had.
        self.size = 1
        #: It is a `ProcessGroup` while several ranks train, and until one of them has an error.
        self.processes = SingleProcess()
        #: The signal or failed sink that all ranks have heard of. They save at one safe point.
        self._agreed_cause: str | None = None
        #: This rank's stop, which takes effect on all ranks once it has been exchanged.
        self._own_stop: Stop | None = None
        #: The save that is under way, or else the uploads, if any.
        self._save: Work | None = None
        self._was_any_worker_busy = False

    @property
    def rank(self) -> int:
        return self.processes.rank

    def request_stop(self, stop: Stop) -> None:
        if self.is_together:
            self._own_stop = foremost([self._own_stop, stop])
        else:
            self._progress.stop(stop)

    @property
    def cause(self) -> str | None:
        """Why the run must be saved at this safe point. In a group, all ranks must know of it."""
        return self._agreed_cause if self.is_together else self._signals.cause

    def forget_cause(self) -> None:
        self._agreed_cause = None

    def follow_save(self, save: Work | None) -> None:
        """Tell the other ranks at each exchange whether that save is busy. None ends this."""
        self._save, self._was_any_worker_busy = save, save is not None

    @property
    def is_any_worker_busy(self) -> bool:
        """Whether a snapshot is being written. In a group, this is as of the last exchange."""
        return self._was_any_worker_busy if self.is_together else self._is_own_worker_busy()

    def _is_own_worker_busy(self) -> bool:
        return self._save is not None and self._save.is_busy()

    def leave(self) -> None:
        """Continue as a single process. Ranks that still wait for this one get an error."""
        processes = self.processes
        self._use(SingleProcess(processes.rank))
        processes.leave()

    def _use(self, processes: SingleProcess) -> None:
        self.processes, self.is_together = processes, isinstance(processes, ProcessGroup)
        self._agreed_cause = self._own_stop = None

    # The core's `Peers`

    @property
    def has_sinks(self) -> bool:
        return self.rank == 0

    def clock(self) -> float:
        return self.processes.clock()

    def merge(self, call: str, windows: list[ClosedWindow]) -> None:
        progress, processes = self._progress, self.processes
        assert isinstance(processes, ProcessGroup)
        try:
            agreed = processes.exchange_rows(
                (call, progress.step),
                progress.steps_of_this_training,
                windows,
                # A stop waits for its window, so that its step does not depend on the clock.
                stop=None if call == HEARTBEAT else self._own_stop,
                run_id=self._identity.run_id,
                cause=self._signals.cause,
                is_writing=self._is_own_worker_busy(),
            )
            self._note_workers(agreed.is_writing)
        except BaseException:
            self.leave()
            raise
        self._identity.adopt(agreed.run_id)
        self._agreed_cause = agreed.cause
        if agreed.cause == FAILED_SINK:
            self._waiting.add(do_nothing)  # this rank's next safe point must not be passed by
        elif agreed.cause is not None:
            SHUTDOWN.hold_for_other_rank(agreed.cause)
        if agreed.stop is not None:
            progress.stop(agreed.stop)

    def _note_workers(self, is_any_busy: bool) -> None:
        """After an exchange, have rank 0 commit a sharded snapshot if all its parts are written.

        That does not wait for a safe point, which in some loops is a whole epoch away.
        """
        self._was_any_worker_busy = is_any_busy
        if self._save is not None and self._save.awaits_parts and not is_any_busy:
            self._save.join_parts()
            self._was_any_worker_busy = True

    # Hooks

    def run_opening(self, tracker: Any, phase_name: str, opener: Opener) -> None:
        self._use(SingleProcess(tracker.group.rank))

    def phase_entered(self, tracker: Any, phase: Phase, opener: Opener) -> None:
        if not phase.trains:
            return
        self.size = tracker.group.size
        if self.size > 1:
            rules, warn = self._progress.rules, Warner.of(tracker).warn_once
            interval = SyncInterval(self._schedule.every)
            self._use(ProcessGroup(tracker.group, self.rank, rules, warn, interval))

    def after_step_end(self, tracker: Any, phase: Phase, steps: int) -> None:
        if self.is_together and phase.trains:
            if self._steps_to_heartbeat() <= 0:
                self._signals.run(self.merge, HEARTBEAT, [])
            self._schedule.slow_path_by(phase.recorded + self._steps_to_heartbeat())

    def _steps_to_heartbeat(self) -> float:
        return self.processes.heartbeat_at - self._progress.steps_of_this_training

    def training_closing(self, error: BaseException | None) -> None:
        if error is not None:
            self.leave()  # the other ranks may be anywhere, so there can be no last exchange

    def training_ended(self, succeeded: bool) -> None:
        self.leave()
