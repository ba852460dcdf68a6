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
from stepsignal.adapters.lightning.packages import package_of
from stepsignal.adapters.private import refuse_actions
from stepsignal.adapters.torch.group import is_distributed
from stepsignal.adapters.torch.internals import default_store
from stepsignal.adapters.torch_trainers import warn_if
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

    def __init__(self, tracker: Tracker, trainer: Any) -> None:
        self._tracker, self._trainer = tracker, trainer
        self._rendezvous: _Rendezvous | None = None
        #: Until training begins, the signals that Lightning's handlers have been called for.
        self._early_signals: list[int] | None = []
        self._tries = 0
        #: The signal by which Slurm announces the time limit, if Lightning handles one.
        self.requeue_signal: signal.Signals | None = None
        lack = internals.lacking_in(trainer, internals.CLUSTER)
        cluster: Any = None if lack else internals.value_at(trainer, internals.CLUSTER)
        if getattr(cluster, "auto_requeue", False) and cluster.requeue_signal:
            self.requeue_signal = signal.Signals(cluster.requeue_signal)
        elif "SLURM_JOB_ID" in os.environ:
            warn_if(tracker, lack, "Slurm's notice does not wait for the end of a step")

    def intercept(self, undo: ExitStack) -> None:
        """Wrap Lightning's handlers. Call it before Lightning registers them."""
        tracker, trainer = self._tracker, self._trainer
        if trainer.world_size > 1:
            lack = internals.lacking_in(trainer, internals.HAS_SIGTERM)
            lack = lack or internals.wrap_at(undo, trainer, internals.ON_SIGTERM, self._on_sigterm)
            refuse_actions(tracker, lack, "save")
        if self.requeue_signal is not None:
            lack = internals.wrap_at(undo, trainer, internals.ON_REQUEUE, self._on_requeue)
            warn_if(tracker, lack, "Slurm's notice is held back only during training")
        Signals.of(tracker).hold_for_adapter(*filter(None, (signal.SIGTERM, self.requeue_signal)))

    def begin(self, undo: ExitStack) -> None:
        """Send again the signals that came before training, for the tracker to handle.

        Call it once training has begun on every rank.
        """
        processes = Ranks.of(self._tracker).processes
        undo.callback(Signals.of(self._tracker).hold_for_adapter)
        if processes.is_together and is_distributed():
            self._rendezvous = _Rendezvous(self._tracker, processes.broadcast(uuid.uuid4().hex))
        early, self._early_signals = self._early_signals or [], None
        for number in early:
            os.kill(os.getpid(), number)

    def _on_sigterm(self, original: Any, number: int, frame: Any) -> None:
        if self._early_signals is not None:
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

    def meet_in_validation(self) -> str | None:
        """Return the name of a pending signal, if all ranks have it and are in the validation.

        The requeue signal is passed on here, since Lightning's handler saves by itself.
        """
        cause = SHUTDOWN.cause
        if cause is not None and self._rendezvous is not None:
            # Ranks may have different numbers of validation batches, so some may never arrive.
            self._tries += 1
            name = f"{cause}/{self._tracker.step}"
            if self._tries > _TRIES or not self._rendezvous.all_arrive(name):
                return None
            self._tries = 0
        if self.requeue_signal is not None and cause == self.requeue_signal.name:
            Signals.of(self._tracker).pass_on_unsaved(cause)
        return cause


def exit_on_sigterm(trainer: Any) -> None:
    """Raise Lightning's exception if its SIGTERM handler has run.

    The handler runs after the run is saved, so any further training would be lost.
    """
    if trainer.received_sigterm:
        raise package_of(trainer).utilities.exceptions.SIGTERMException


class _Rendezvous:
    """A barrier with a timeout. It uses the distributed store, and no collective call."""

    def __init__(self, tracker: Tracker, token: str) -> None:
        self._prefix, self._size, self._store = f"stepsignal/{token}", tracker.group.size, None
        try:
            self._store = default_store()
        except RuntimeError as lack:
            warn_if(tracker, str(lack), "a signal in a validation waits for its end")

    def all_arrive(self, name: str) -> bool:
        """Wait briefly for the other ranks, and return True if all of them reach this barrier.

        The last rank to arrive, or the first to time out, decides the answer for all.
        """
        store = self._store
        if store is None:
            return False
        # Each attempt has a key for its outcome. Join the first attempt that is still undecided.
        keys = (f"{self._prefix}/{name}/{number}" for number in count())
        outcome_key = next(key for key in keys if not store.check([key]))
        is_last = store.add(f"{outcome_key}/ranks", 1) == self._size
        deadline = monotonic() + _WAIT_SECONDS
        while not (is_last or store.check([outcome_key])) and monotonic() < deadline:
            sleep(_POLL_SECONDS)
        return bool(store.compare_set(outcome_key, "", "all" if is_last else "some") == b"all")
