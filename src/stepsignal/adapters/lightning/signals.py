"""Has Lightning's own signal handlers run where it is safe: between steps, and on all ranks.

They save, and call the other ranks, from wherever a signal finds each. While the tracker trains,
it holds these signals back until a safe point that all ranks have agreed on. This file covers the
rest: the time before training begins, and a validation, which may outlast a signal's notice.
"""

from __future__ import annotations

import os
import signal
import uuid
from contextlib import ExitStack
from itertools import count
from time import monotonic, sleep
from typing import Any

from stepsignal.adapters.lightning import internals
from stepsignal.adapters.torch.group import is_distributed
from stepsignal.adapters.torch.internals import default_store
from stepsignal.core.progress import Progress
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.signals import Signals
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.tracker import Tracker

_TRIES, _WAIT_SECONDS, _POLL_SECONDS = 3, 1.0, 0.02


class TrainersSignals:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._trainer: Any = None
        self._meeting: _Meeting | None = None
        #: Until training begins, the signals that Lightning's handlers have been called for.
        self._early: list[int] | None = None
        self._tries = 0
        #: The name of the signal by which Slurm announces the time limit, if Lightning handles one.
        self.requeue_signal: str | None = None

    def intercept(self, undo: ExitStack, trainer: Any) -> None:
        """Call it before Lightning registers its handlers."""
        self._trainer, self._early = trainer, []
        internals.wrap_signal_handlers(undo, trainer, self._on_sigterm, self._on_requeue)
        environment = internals.cluster_environment(trainer)
        requeues = getattr(environment, "auto_requeue", False) and environment.requeue_signal
        numbers = [signal.SIGTERM, *([signal.Signals(requeues)] if requeues else [])]
        self.requeue_signal = numbers[1].name if requeues else None
        Signals.of(self._tracker).hold_for_adapter(*numbers)

    def begin(self, undo: ExitStack) -> None:
        """Training has begun on every rank, and the tracker hears the signals from now on."""
        processes, self._meeting, self._tries = Ranks.of(self._tracker).processes, None, 0
        undo.callback(Signals.of(self._tracker).hold_for_adapter)
        if processes.is_together and is_distributed():
            self._meeting = _Meeting(
                processes.broadcast(uuid.uuid4().hex), self._trainer.world_size
            )
        early, self._early = self._early or [], None
        for number in early:
            os.kill(os.getpid(), number)

    def _on_sigterm(self, original: Any, number: int, frame: Any) -> None:
        if self._trainer.world_size == 1:
            original(number, frame)
        elif self._early is not None:
            self._early.append(number)
        elif self._meeting is None:
            original(number, frame)
        else:  # all ranks have the signal now, so none need be told
            internals.note_sigterm(self._trainer)

    def _on_requeue(self, original: Any, number: int, frame: Any) -> None:
        if self._early is not None:
            self._early.append(number)
        elif Progress.of(self._tracker).is_training:  # or else there is nothing left to requeue
            original(number, frame)

    def cause_in_validation(self) -> str | None:
        """Before a validation's batch: return the signal, if all ranks have it and are here."""
        cause = SHUTDOWN.cause if Progress.of(self._tracker).is_training else None
        if cause is None or self._meeting is None:
            return cause
        # Ranks may differ in their validation's batches, so each must be seen to come.
        self._tries += 1
        has_met = self._tries <= _TRIES and self._meeting.all_come(f"{cause}/{self._tracker.step}")
        self._tries *= not has_met
        return cause if has_met else None


class _Meeting:
    def __init__(self, token: str, size: int) -> None:
        default_store()  # if it has moved, that shows now, and not when a signal comes
        self._prefix, self._size = f"stepsignal/{token}", size

    def all_come(self, place: str) -> bool:
        """The last to come, or the first to tire of waiting, decides for all."""
        store, keys = default_store(), (f"{self._prefix}/{place}/{number}" for number in count())
        verdict = next(key for key in keys if not store.check([key]))
        is_last = store.add(f"{verdict}/ranks", 1) == self._size
        deadline = monotonic() + _WAIT_SECONDS
        while not (is_last or store.check([verdict])) and monotonic() < deadline:
            sleep(_POLL_SECONDS)
        return bool(store.compare_set(verdict, "", "all" if is_last else "some") == b"all")
