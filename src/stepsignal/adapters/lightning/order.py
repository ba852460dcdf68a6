"""Has a resumed trainer draw the batches that it would have drawn."""

from __future__ import annotations

import math
from itertools import islice
from typing import Any, Iterator

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.lightning import internals
from stepsignal.adapters.torch.random_state import devices_of, random_state, set_random_state
from stepsignal.adapters.torch_trainers import warn_of_stream
from stepsignal.core.progress import Progress
from stepsignal.replay.randomness import host_state, set_host_state
from stepsignal.replay.replay import Replay


class Order:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._random_at_first: dict[str, Any] | None = None
        self._to_skip = 0
        self._devices: list[Any] = []

    def note_first(self, original: Any) -> None:
        original()
        self._random_at_first = self.random_state()

    def follow(self, trainer: Any, resumed: bool) -> None:
        """Training has begun. Move the trainer to where a `Resume` has put the tracker."""
        tracker, size = self._adapter.tracker, trainer.num_training_batches
        self._to_skip = self._adapter.batches_done(int(size) if size < math.inf else None)
        self._devices = devices_of(trainer.lightning_module.parameters())
        if not resumed:
            return
        internals.move_loops(trainer, tracker.step, tracker.epoch, self._to_skip)
        if Progress.of(tracker).must_end:
            return
        for loader in internals.train_loaders(trainer):
            if isinstance(loader, Iterator) and size < math.inf:  # it goes on from epoch to epoch
                before, earlier = self.random_state(), tracker.epoch * int(size)
                next(islice(loader, earlier, earlier), None)
                self.set_random_state(before)
            else:
                warn_of_stream(tracker, loader)

    def start_pass(self, original: Any, fetcher: Any) -> None:
        trainer = self._adapter.tracker.native
        count, self._to_skip = self._to_skip, 0
        at_first, self._random_at_first = self._random_at_first, None
        if at_first is not None and trainer.current_epoch == 0:
            self._mind_first(at_first, fetcher, skipping=count > 0)
        self._adapter.before_pass(skipping=count > 0)
        original(fetcher)
        if count:
            internals.skip_batches(trainer, fetcher, count)
            self._adapter.after_skipping()
            internals.finish_batch(trainer, fetcher)  # a validation that was due

    def _mind_first(self, then: dict[str, Any], fetcher: Any, skipping: bool) -> None:
        """Loaders with workers have drawn it already, so an unseeded script has another now."""
        tracker = self._adapter.tracker
        loaders = internals.train_loaders(tracker.native)
        has_workers = any(getattr(one, "num_workers", 0) for one in loaders)
        if not has_workers or any(getattr(one, "generator", None) for one in loaders):
            return
        now = self.random_state()
        self.set_random_state(then)
        Replay.of(tracker).before_epoch(tracker.controls, skipping)
        if skipping:
            fetcher.teardown()  # or persistent workers would not draw their seed
            iter(fetcher)
        self.set_random_state(now)

    def random_state(self) -> dict[str, Any]:
        return {**random_state(self._devices), **host_state()}

    def set_random_state(self, state: dict[str, Any]) -> None:
        set_random_state(state, self._devices)
        set_host_state(state)
