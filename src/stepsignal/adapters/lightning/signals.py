"""Makes Lightning's own signal handlers run where it is safe: between steps, and on all ranks.

Those handlers save, and call the other ranks, from wherever the signal finds each rank. While the
tracker trains, it holds these signals back until a safe point that all ranks have agreed on. This
file covers the remaining cases: the time before training begins, and a validation, which may last
longer than the grace period after a signal.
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

_TRIES = 3
_WAIT_SECONDS = 1.0
_POLL_SECONDS = 0.02


class TrainerSignals:
    """Decides when Lightning's handlers for SIGTERM and for Slurm's requeue signal may run."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._trainer: Any = None
        self._rendezvous: _Rendezvous | None = None
        #: Until training begins, the signals that Lightning's handlers have been called for.
        self._early_signals: list[int] | None = None
        self._tries = 0
        #: The name of the signal by which Slurm announces the time limit, if Lightning handles one.
        self.requeue_signal: str | None = None

    def intercept(self, undo: ExitStack, trainer: Any) -> None:
        """Wrap Lightning's handlers. Call it before Lightning registers them."""
        self._trainer = trainer
        self._early_signals = []
        internals.wrap_signal_handlers(undo, trainer, self._on_sigterm, self._on_requeue)
        environment = internals.cluster_environment(trainer)
        numbers = [signal.SIGTERM]
        self.requeue_signal = None
        if getattr(environment, "auto_requeue", False) and environment.requeue_signal:
            requeue = signal.Signals(environment.requeue_signal)
            numbers.append(requeue)
            self.requeue_signal = requeue.name
        Signals.of(self._tracker).hold_for_adapter(*numbers)

    def begin(self, undo: ExitStack) -> None:
        """Send again the signals that came before training, for the tracker to handle.

        Call it once training has begun on every rank.
        """
        processes = Ranks.of(self._tracker).processes
        self._rendezvous = None
        self._tries = 0
        undo.callback(Signals.of(self._tracker).hold_for_adapter)
        if processes.is_together and is_distributed():
            self._rendezvous = _Rendezvous(
                processes.broadcast(uuid.uuid4().hex), self._trainer.world_size
            )
        early, self._early_signals = self._early_signals or [], None
        for number in early:
            os.kill(os.getpid(), number)

    def _on_sigterm(self, original: Any, number: int, frame: Any) -> None:
        if self._trainer.world_size == 1:
            original(number, frame)
        elif self._early_signals is not None:
            self._early_signals.append(number)
        elif self._rendezvous is None:
            original(number, frame)
        else:  # every rank already has the signal, so Lightning need not broadcast it
            internals.note_sigterm(self._trainer)

    def _on_requeue(self, original: Any, number: int, frame: Any) -> None:
        if self._early_signals is not None:
            self._early_signals.append(number)
        elif Progress.of(self._tracker).is_training:  # after training, nothing is left to requeue
            original(number, frame)

    def cause_in_validation(self) -> str | None:
        """Return the name of a pending signal, if all ranks have it and are in the validation.

        Call it before each batch of a validation.
        """
        cause = SHUTDOWN.cause if Progress.of(self._tracker).is_training else None
        if cause is None or self._rendezvous is None:
            return cause
        # Ranks may have different numbers of validation batches, so some may never arrive.
        self._tries += 1
        if self._tries <= _TRIES and self._rendezvous.all_arrive(f"{cause}/{self._tracker.step}"):
            self._tries = 0
            return cause
        return None


class _Rendezvous:
    """A barrier with a timeout. It uses the distributed store, and no collective call."""

    def __init__(self, token: str, size: int) -> None:
        default_store()  # if PyTorch has moved this, fail here and not when a signal comes
        self._prefix, self._size = f"stepsignal/{token}", size

    def all_arrive(self, name: str) -> bool:
        """Wait briefly for the other ranks, and return True if all of them reach this barrier.

        The last rank to arrive, or the first to time out, decides the answer for all.
        """
        store = default_store()
        # Each attempt has a key for its outcome. Join the first attempt that is still undecided.
        keys = (f"{self._prefix}/{name}/{number}" for number in count())
        outcome_key = next(key for key in keys if not store.check([key]))
        is_last = store.add(f"{outcome_key}/ranks", 1) == self._size
        deadline = monotonic() + _WAIT_SECONDS
        while not (is_last or store.check([outcome_key])) and monotonic() < deadline:
            sleep(_POLL_SECONDS)
        return bool(store.compare_set(outcome_key, "", "all" if is_last else "some") == b"all")
