"""Makes a resumed trainer draw the batches that an uninterrupted one would have drawn."""

from __future__ import annotations

import math
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any, Iterator

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.lightning import internals
from stepsignal.adapters.lightning.controls import callbacks_of, is_averaging, train_loaders
from stepsignal.adapters.private import refuse_actions
from stepsignal.adapters.torch.random_state import devices_of, random_state, set_random_state
from stepsignal.adapters.torch_trainers import warn_of_stream
from stepsignal.core.progress import Progress
from stepsignal.replay.randomness import host_state, set_host_state
from stepsignal.replay.replay import Replay


class DataOrder:
    """The position in the training data, and the random state that decides the data's order."""

    def __init__(self, adapter: Adapter, trainer: Any, setup: ExitStack) -> None:
        self._adapter, self._trainer = adapter, trainer
        self._random_before_loaders: dict[str, Any] | None = None
        self._batches_to_skip = 0
        self._devices: list[Any] = []
        paths = internals.BEFORE_LOADERS, internals.START_PASS, internals.LAST_METRICS
        refuse_actions(adapter.tracker, internals.lacking_in(trainer, *paths), "save", "load")
        internals.wrap_at(setup, trainer, internals.BEFORE_LOADERS, self._before_loaders)

    def _before_loaders(self, original: Any) -> None:
        """Keep the random state with which Lightning is about to open the first epoch's loaders."""
        original()
        self._random_before_loaders = self.random_state()

    def follow(self, is_resumed: bool, batches_done: int) -> None:
        """Move the trainer to where a `Resume` has put the tracker. Call it as training begins."""
        tracker, trainer, undo = self._adapter.tracker, self._trainer, self._adapter.undo
        self._devices = devices_of(trainer.lightning_module.parameters())
        internals.wrap_at(undo, trainer, internals.START_PASS, self._start_pass)
        if not is_resumed:
            return
        size, self._batches_to_skip = trainer.num_training_batches, batches_done
        internals.move_loops(trainer, tracker.step, tracker.epoch, batches_done)
        for averaging in callbacks_of(trainer, "StochasticWeightAveraging"):
            wrap(undo, averaging, "on_train_epoch_start", _keep_swa_rates)
        for finetuning in callbacks_of(trainer, "BaseFinetuning") if batches_done else ():
            wrap(undo, finetuning, "on_train_epoch_start", partial(_unless_in_epoch, tracker.epoch))
        if Progress.of(tracker).must_end:
            return
        for loader in train_loaders(trainer):
            if isinstance(loader, Iterator) and size < math.inf:
                # An iterator keeps its position between epochs, so skip the earlier epochs too.
                before = self.random_state()
                earlier_batches = tracker.epoch * int(size)
                next(islice(loader, earlier_batches, earlier_batches), None)
                self.set_random_state(before)
            else:
                warn_of_stream(tracker, loader)

    def _start_pass(self, original: Any, fetcher: Any) -> None:
        """Open an epoch's data. After a resume, skip the batches that were already trained on."""
        trainer = self._trainer
        count, self._batches_to_skip = self._batches_to_skip, 0
        before_loaders, self._random_before_loaders = self._random_before_loaders, None
        if before_loaders is not None and trainer.current_epoch == 0:
            self._replay_first_order(before_loaders, fetcher, skipping=count > 0)
        self._adapter.before_pass(skipping=count > 0)
        original(fetcher)
        if count:
            internals.skip_batches(trainer, fetcher, count)
            self._adapter.after_skipping()
            internals.value_at(trainer, internals.FINISH_BATCH)(fetcher)  # a validation may be due

    def _replay_first_order(
        self, before_loaders: dict[str, Any], fetcher: Any, skipping: bool
    ) -> None:
        """Note the random state that drew the first epoch's order, or draw that order again.

        A loader with workers draws its order as soon as it is opened, which is before any `Resume`.
        If the script sets no seed, that order differs from the saved run's.
        """
        tracker = self._adapter.tracker
        loaders = train_loaders(self._trainer)
        has_workers = any(getattr(loader, "num_workers", 0) for loader in loaders)
        if not has_workers or any(getattr(loader, "generator", None) for loader in loaders):
            return
        current = self.random_state()
        self.set_random_state(before_loaders)
        Replay.of(tracker).before_epoch(tracker.controls, skipping)
        if skipping:
            fetcher.teardown()  # or persistent workers would not draw their seed
            iter(fetcher)
        self.set_random_state(current)

    def random_state(self) -> dict[str, Any]:
        return {**random_state(self._devices), **host_state()}

    def set_random_state(self, state: dict[str, Any]) -> None:
        set_random_state(state, self._devices)
        set_host_state(state)


def _unless_in_epoch(epoch: int, original: Any, trainer: Any, module: Any) -> None:
    """Run a hook for an epoch's start, but not for the epoch that had begun before the snapshot."""
    if trainer.current_epoch != epoch:
        original(trainer, module)


def _keep_swa_rates(original: Any, trainer: Any, module: Any) -> None:
    """Run ``StochasticWeightAveraging``'s hook for an epoch's start, keeping the learning rates.

    After a resume that hook makes its scheduler again, which would reset them.
    """
    groups = trainer.optimizers[0].param_groups
    saved = [dict(group) for group in groups] if is_averaging(trainer) else []
    original(trainer, module)
    for group, settings in zip(groups, saved):
        group.update(settings)
