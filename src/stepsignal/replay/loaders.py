"""Moves data to the item, and to the epoch, at which a resumed pass must continue.

`Loaders` does that for any iterable. A framework's own loaders may need more, or offer a quicker
way; their adapter then has a subclass, which is used once that framework has been imported.
"""

from __future__ import annotations

import sys
from importlib import import_module
from itertools import islice
from typing import Any, Callable, Iterable, Iterator


class Loaders:
    #: The attributes, from the data itself on, that may lead to something with ``set_epoch``.
    part_paths: tuple[str, ...] = (
        "",
        "sampler",
        "batch_sampler",
        "batch_sampler.sampler",
        "dataset",
    )
    #: The attributes in which such a part may keep its epoch.
    epoch_names: tuple[str, ...] = ("epoch", "_epoch")

    def parts_with_epochs(self, data: Any) -> dict[str, Any]:
        """Return the parts of the data that have ``set_epoch``, by their paths."""
        found = {}
        for path in self.part_paths:
            part = data
            for name in filter(None, path.split(".")):
                part = getattr(part, name, None)
            if callable(getattr(part, "set_epoch", None)):
                found[path] = part
        return found

    def epoch_of(self, part: Any) -> int | None:
        values = (getattr(part, name, None) for name in self.epoch_names)
        return next((value for value in values if type(value) is int), None)

    def seed_of(self, part: Any) -> int | None:
        """Return a part's seed, if a restarted script might give it another one."""
        return None

    def set_seed(self, part: Any, seed: int) -> None:
        """Take back what `seed_of` returned."""

    def resume_in_later_epoch(self, data: Any) -> None:
        """Do to the data what its first pass would have done. A resumed run has left that out."""

    def items_after(
        self, data: Iterable[Any], count: int, is_fast: bool, is_in_later_epoch: bool
    ) -> Iterator[Any]:
        """Return the items after the first ``count``. With ``is_fast``, try not to load those."""
        return after(data, count)

    def note_random_state(self, data: Any) -> Callable[[], None]:
        """Return a function that takes back whatever the data has drawn from here on, if it can."""
        return lambda: None

    def whole_pass(self, data: Iterable[Any]) -> Iterator[Any]:
        """Yield a whole pass of data that keeps its own position.

        If it was saved on the last item of a pass, it first gives the empty rest of that pass.
        """
        take_back_draws = self.note_random_state(data)
        items = iter(data)
        first = list(islice(items, 1))
        if first:
            yield from first
            yield from items
        else:
            take_back_draws()
            yield from data


def loaders_in_use() -> Loaders:
    """Return what knows the loaders that this process may have. This imports no framework."""
    if "torch" in sys.modules:
        loaders: Loaders = import_module("stepsignal.adapters.torch_loaders").TorchLoaders()
        return loaders
    return Loaders()


def after(data: Iterable[Any], count: int) -> Iterator[Any]:
    """Return an iterator over the data, from which ``count`` items have been drawn."""
    items = iter(data)
    next(islice(items, count, count), None)
    return items
