"""What is known of the data loaders of PyTorch and Accelerate.

`Tracker.steps` uses it for any loop, also one without the PyTorch adapter. So this file is beside
that adapter, and does not import it.
"""

from __future__ import annotations

import copy
import gc
import sys
from itertools import islice
from typing import Any, Callable, Iterable, Iterator

from stepsignal.replay.loaders import Loaders, after

_MODULE_OF_LOADERS = "torch.utils.data.dataloader"
_WRAPPERS = (enumerate, zip, map, islice, tuple)
_PLAIN_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


class TorchLoaders(Loaders):
    part_paths = (
        "",
        "sampler",
        "batch_sampler",
        "batch_sampler.sampler",
        "batch_sampler.batch_sampler.sampler",  # Accelerate's, on several processes
        "dataset",
    )
    epoch_names = ("iteration", *Loaders.epoch_names)  # the first is Accelerate's

    def seed_of(self, part: Any) -> int | None:
        """Return the seed of Accelerate's sampler. It is the process's, which may be random."""
        seed = getattr(part, "initial_seed", None)
        return seed if type(seed) is int else None

    def set_seed(self, part: Any, seed: int) -> None:
        part.initial_seed = seed

    def resume_in_later_epoch(self, data: Any) -> None:
        if _has_persistent_workers(data):
            _start_workers(data)

    def items_after(
        self, data: Iterable[Any], count: int, is_fast: bool, is_in_later_epoch: bool
    ) -> Iterator[Any]:
        if not (is_fast and count and _is_plain_loader(data)):
            return after(data, count)
        is_persistent = _has_persistent_workers(data)
        items = _after_without_loading(data, count, is_persistent and is_in_later_epoch)
        if is_persistent and not is_in_later_epoch:
            _start_workers(data)  # the items come from a copy, and the next pass needs these
        return items

    def note_random_state(self, data: Any) -> Callable[[], None]:
        if type(data).__module__ == _MODULE_OF_LOADERS and hasattr(data, "sampler"):
            return _note_generators(data)
        return super().note_random_state(data)


def _is_plain_loader(data: Any) -> bool:
    """Return whether it iterates as PyTorch's own loader does, over a dataset that has indices."""
    method = getattr(type(data), "__iter__", None)
    if getattr(method, "__module__", "") != _MODULE_OF_LOADERS:
        return False
    return all(kind.__name__ != "IterableDataset" for kind in type(data.dataset).__mro__)


def _has_persistent_workers(data: Any) -> bool:
    return _is_plain_loader(data) and getattr(data, "persistent_workers", False)


def _start_workers(loader: Any) -> None:
    """Start persistent workers, and undo the draw of their seed, which only a first pass makes."""
    take_back_draws = _note_generators(loader)
    iter(loader)
    take_back_draws()


def _note_generators(loader: Any) -> Callable[[], None]:
    """Return a function that puts back the state of each generator that the loader may use."""
    torch = sys.modules["torch"]
    own = [getattr(owner, "generator", None) for owner in (loader, loader.sampler)]
    states = [
        (generator, generator.get_state())
        for generator in (torch.default_generator, *own)
        if isinstance(generator, torch.Generator)
    ]

    def put_back() -> None:
        for generator, state in states:
            generator.set_state(state)

    return put_back


def _after_without_loading(loader: Any, count: int, sampler_draws_first: bool) -> Iterator[Any]:
    """Return the later batches, from a copy of the loader whose sampler leaves the first out.

    The sampler draws first if persistent workers are running already, since they draw no seed.
    """
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    indices = _LaterIndices(getattr(loader, name), count, sampler_draws_first)
    clone = copy.copy(loader)
    # This goes through vars, because a DataLoader refuses a new sampler.
    vars(clone).update({name: indices, "persistent_workers": False})
    items: Iterator[Any] = iter(clone)
    indices.skip()
    return items


class _LaterIndices:
    """Asks the sampler for its indices when the loader would, since both draw random numbers."""

    def __init__(self, sampler: Any, count: int, skips_at_once: bool) -> None:
        self._sampler, self._count, self._skips_at_once = sampler, count, skips_at_once
        self._indices: Iterator[Any] | None = None

    def __len__(self) -> int:
        return max(0, len(self._sampler) - self._count)

    def __iter__(self) -> Iterator[Any]:
        if self._indices is None or not self._skips_at_once:
            self._indices, self._to_skip = iter(self._sampler), self._count
        if self._skips_at_once:
            self.skip()
        return self

    def __next__(self) -> Any:
        return next(self.skip())

    def skip(self) -> Iterator[Any]:
        """Draw the indices that are to be left out, if that is not done, and return the others."""
        assert self._indices is not None
        count, self._to_skip = self._to_skip, 0
        return after(self._indices, count)


def wraps_plain_data(data: Any) -> bool:
    """Return whether it is something like ``enumerate`` over a list or PyTorch's own loader."""
    if isinstance(data, _WRAPPERS):
        return all(map(wraps_plain_data, _wrapped_by(data)))
    return type(data).__module__ == _MODULE_OF_LOADERS or type(data) in _PLAIN_ITERATORS


def sources_of(data: Any) -> Iterator[Any]:
    """Yield the data, and whatever it draws from in this process.

    A loader's workers draw from copies of its dataset, so the dataset itself does not move.
    """
    yield data
    inner: list[Any]
    if isinstance(data, _WRAPPERS):
        inner = _wrapped_by(data)
    elif isinstance(data, Iterator) and _inherits_from(data, _MODULE_OF_LOADERS):
        inner = _datasets_in_process(data)
    elif getattr(data, "num_workers", 0):
        inner = []
    else:  # these names are tqdm's and a loader's
        inner = [getattr(data, name, None) for name in ("iterable", "dataset")]
    for source in inner:
        if source is not None and source is not data:
            yield from sources_of(source)


def _inherits_from(given: Any, module: str) -> bool:
    return any(kind.__module__ == module for kind in type(given).__mro__)


def _datasets_in_process(iterator: Any) -> list[Any]:
    """Return the dataset of a loader's iterator, unless it has workers. Their names are private."""
    held = list(vars(iterator).values())
    listed = (item for one in held if type(one) is list for item in one[:1])
    if any(_inherits_from(item, "multiprocessing.process") for item in listed):
        return []
    return [one for one in held if _inherits_from(one, "torch.utils.data.dataset")]


def _wrapped_by(wrapper: Any) -> list[Any]:
    """Return what a built-in such as ``zip`` iterates over, which only the collector can tell."""
    return [one for one in gc.get_referents(wrapper) if isinstance(one, (Iterator, tuple))]
