"""Follows the one snapshot that may be under way in the background.

The training thread looks at the worker at each safe point. Once the worker is done, that is where
its error is raised, or else the callbacks get ``on_snapshot``. Whatever needs the snapshots to be
whole calls `Saves.settle`, which waits for that.

The ranks of a group must all do this at the same point. So they go by the last exchange, in which
each has said whether its worker was busy.
"""

from __future__ import annotations

from functools import partial
from types import MethodType
from typing import Any

from stepsignal.core.calls import Call
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layer
from stepsignal.core.progress import Phase, Progress
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.protocols import PendingSave
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.signals import Signals
from stepsignal.layers.waiting import WaitingWork
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.rows.schedule import Schedule
from stepsignal.support.errors import attempt, raise_first


class Saves(Layer):
    def __init__(
        self,
        progress: Progress,
        dispatcher: Dispatcher,
        schedule: Schedule,
        interruptions: Interruptions,
        signals: Signals,
        waiting: WaitingWork,
        ranks: Ranks,
    ) -> None:
        self._progress = progress
        self._dispatcher = dispatcher
        self._schedule = schedule
        self._interruptions = interruptions
        self._signals = signals
        self._waiting = waiting
        self._ranks = ranks
        self._pending: PendingSave | None = None
        #: The errors of a write that came to light as training ended. The last save comes first.
        self._late_errors: list[BaseException] = []

    def begin(self, tracker: Any, save: PendingSave, in_background: bool) -> None:
        """Carry a save out, either now or in the background. No other may be under way."""
        if in_background:
            self._signals.run(self._start, tracker, save)  # so that no Ctrl-C orphans the worker
        else:
            self._pending = save
            save.start(in_background=False)
            self.settle(tracker)

    def _start(self, tracker: Any, save: PendingSave) -> None:
        self._pending = save
        self._ranks.watch_worker(save.is_busy)
        save.start(in_background=True)
        self._look_at_next_safe_point(tracker)

    def _look_at_next_safe_point(self, tracker: Any) -> None:
        # Methods that are bound alike are equal, so this waits once however often it is added.
        self._waiting.add(MethodType(self._look, tracker))
        self._schedule.slow_path_at_next_step()

    def _look(self, tracker: Any) -> None:
        """At a safe point, finish the save if that needs no wait."""
        save, ranks = self._pending, self._ranks
        if save is None or self._progress.is_closing:
            return
        # An error must not come before the save for a signal or for a failed sink.
        if save.awaits_parts or ranks.is_any_worker_busy or ranks.cause is not None:
            self._look_at_next_safe_point(tracker)
        else:
            self.settle(tracker)

    def settle(self, tracker: Any) -> None:
        """Wait until no save is under way, and raise its error. All ranks must call this."""
        with self._signals.guard.lock:
            while self._pending is not None:  # ``on_snapshot`` may begin another
                save = self._pending
                with SHUTDOWN.saving():  # a signal's time limit does not cut the write off
                    if save.awaits_parts:
                        save.join_parts(self._ranks.processes)
                    save.wait()
                self._pending = None
                self._ranks.watch_worker(None)
                path = save.finish(self._ranks.processes)
                if path is not None and not self._interruptions.is_mid_step:
                    self._announce(tracker, path)

    def _announce(self, tracker: Any, path: str) -> None:
        dispatcher = self._dispatcher
        calls = [
            Call(owner, stage, partial(dispatcher.callbacks[owner].on_snapshot, tracker, path))
            for owner, stage, *_ in dispatcher.listeners.calls["on_snapshot"]
        ]
        dispatcher.run_calls("on_snapshot", calls, tracker)

    def wait_for_worker(self, only_for_score: bool = False) -> None:
        """Wait for this process's own worker, and leave its result to `settle`."""
        save = self._pending
        if save is not None and (save.has_score or not only_for_score):
            with SHUTDOWN.saving():
                save.wait()

    # Hooks

    def after_step_end(self, tracker: Any, phase: Phase, steps: int) -> None:
        """Have rank 0 commit a sharded snapshot once all parts are written.

        This does not wait for a safe point, which in some loops is a whole epoch away.
        """
        save, ranks = self._pending, self._ranks
        if save is not None and save.awaits_parts and phase.trains and not ranks.is_any_worker_busy:
            self._signals.run(save.join_parts, ranks.processes)
            ranks.watch_worker(save.is_busy)

    def training_finishing(self, tracker: Any) -> None:
        attempt(self._late_errors, self.settle, tracker)
        if not all(isinstance(error, Exception) for error in self._late_errors):
            self._raise_late_errors()

    def training_succeeded(self, tracker: Any) -> None:
        self.settle(tracker)  # inside ``with tracker:``, this is all that a trainer's end brings

    def phase_ending(self, tracker: Any, phase: Phase, error: BaseException | None) -> None:
        """Wait for the worker even after an error, unless a second Ctrl-C has asked for haste."""
        if not phase.trains:
            return
        if not (SHUTDOWN.is_hurried and isinstance(error, (KeyboardInterrupt, SystemExit))):
            attempt(self._late_errors, self.settle, tracker)
        self._pending = None
        self._ranks.watch_worker(None)
        self._raise_late_errors()

    def _raise_late_errors(self) -> None:
        errors, self._late_errors = self._late_errors, []
        raise_first(errors)
