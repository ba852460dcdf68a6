"""What data loaders offer for going on in the middle. No framework is imported for it."""

from __future__ import annotations

import copy
import gc
import sys
from itertools import islice
from typing import Any, Callable, Iterable, Iterator

import numpy as np

_PARTS = (
    "",
    "sampler",
    "batch_sampler",
    "batch_sampler.sampler",
    "batch_sampler.batch_sampler.sampler",  # Accelerate's, on several processes
    "dataset",
)
_PLAIN_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_EPOCH_NAMES = ("iteration", "epoch", "_epoch")  # Accelerate's, PyTorch's, and Hugging Face's

_INDICES = 16


class KnowsItsSteps:
    """Data whose first item is meant for a certain step."""

    def first_step(self) -> int:
        raise NotImplementedError


class StepCount(KnowsItsSteps):
    """The step, again and again. It calls ``check`` once a loop may have forgotten to move it."""

    def __init__(self, step: Callable[[], int], check: Callable[[], None]) -> None:
        self._step, self._check = step, check

    def first_step(self) -> int:
        return self._step()

    def __iter__(self) -> Iterator[Any]:
        while True:
            for _ in range(100_000):
                yield self._step()
            self._check()


def starts_at(data: Any, step: int, size_before: int | None) -> bool:
    """Whether the data begins with this step's item, as ``range(tracker.step, n)`` does."""
    if type(data) is range:
        return data.start == step and len(data) != size_before
    sources = (data, getattr(data, "dataset", None), getattr(data, "batch_sampler", None))
    return any(isinstance(one, KnowsItsSteps) and one.first_step() == step for one in sources)


def after(data: Iterable[Any], count: int) -> Iterator[Any]:
    items = iter(data)
    next(islice(items, count, count), None)
    return items


def whole_pass(loader: Iterable[Any]) -> Iterator[Any]:
    """Of a loader that keeps its position, and may have been saved on a pass's last item."""
    is_pytorchs = type(loader).__module__ == "torch.utils.data.dataloader"
    states = _generator_states(loader) if is_pytorchs and hasattr(loader, "sampler") else []
    items = iter(loader)
    first = list(islice(items, 1))
    for generator, state in () if first else states:  # the empty pass has drawn a seed
        generator.set_state(state)
    yield from first
    yield from items if first else loader


def is_plain_data_loader(data: Any) -> bool:
    """PyTorch's, over a dataset that is read by index."""
    method = getattr(type(data), "__iter__", None)
    if getattr(method, "__module__", "") != "torch.utils.data.dataloader":
        return False
    return all(kind.__name__ != "IterableDataset" for kind in type(data.dataset).__mro__)


def is_shuffled_out_of_reach(data: Any) -> bool:
    """Whether TensorFlow or MindSpore draws its order, from a state that nothing can save."""
    library = type(data).__module__.partition(".")[0]
    if library == "mindspore":
        return bool(getattr(getattr(data, "dataset", data), "is_shuffled", bool)())
    parts = [data] if library == "tensorflow" else []
    for part in parts:
        parts += getattr(part, "_inputs", list)()
    return any("Shuffle" in type(part).__name__ for part in parts)


def wraps_plain_data(data: Any) -> bool:
    """Whether it is something like ``enumerate`` over a list or PyTorch's own loader."""
    if isinstance(data, (enumerate, zip, map, islice, tuple)):
        inner = (one for one in gc.get_referents(data) if isinstance(one, (Iterator, tuple)))
        return all(map(wraps_plain_data, inner))
    kind = type(data)
    return kind.__module__ == "torch.utils.data.dataloader" or kind in _PLAIN_ITERATORS


def sources_of(data: Any) -> Iterator[Any]:
    """Yield the data, and whatever it draws from in this process.

    A loader's workers draw from copies of its dataset, so the dataset itself does not move.
    """
    yield data
    inner: list[Any]
    if isinstance(data, (enumerate, zip, map, islice, tuple)):
        inner = [one for one in gc.get_referents(data) if isinstance(one, (Iterator, tuple))]
    elif getattr(data, "num_workers", 0) or getattr(data, "_num_workers", 0):
        inner = []
    else:  # tqdm's, a loader's, and that of a loader's iterator
        inner = [getattr(data, name, None) for name in ("iterable", "dataset", "_dataset")]
    for one in inner:
        if one is not None and one is not data:
            yield from sources_of(one)


def sliced_iterator(data: Any) -> Any:
    """What an ``islice`` draws from, also inside an ``enumerate``; or None."""
    inner = (one for one in gc.get_referents(data) if isinstance(one, Iterator))
    if isinstance(data, enumerate):
        return sliced_iterator(next(inner))
    return next(inner, None) if isinstance(data, islice) else None


def start_workers(loader: Any) -> None:
    """Persistent workers draw their seed in a run's first pass, so a resumed one hides that."""
    states = _generator_states(loader)
    iter(loader)
    for generator, state in states:
        generator.set_state(state)


def _generator_states(loader: Any) -> list[tuple[Any, Any]]:
    """Return each generator that PyTorch's loader may draw from, with its state."""
    torch = sys.modules["torch"]
    owners = [loader, loader.sampler]
    generators = [torch.default_generator, *(getattr(one, "generator", None) for one in owners)]
    return [(one, one.get_state()) for one in generators if isinstance(one, torch.Generator)]


def after_without_loading(loader: Any, count: int, is_reused: bool) -> Iterator[Any]:
    """``is_reused`` if its persistent workers would not draw a seed before the sampler does."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    rest, clone = _LaterIndices(getattr(loader, name), count, is_reused), copy.copy(loader)
    # Through vars, because a DataLoader refuses a new sampler.
    vars(clone).update({name: rest, "persistent_workers": False})
    items: Iterator[Any] = iter(clone)
    rest.skip()
    return items


class _LaterIndices:
    """Asks the sampler for its indices when the loader would, since both draw random numbers."""

    def __init__(self, sampler: Any, count: int, at_once: bool) -> None:
        self._sampler, self._count, self._at_once = sampler, count, at_once
        self._indices: Iterator[Any] | None = None

    def __len__(self) -> int:
        return max(0, len(self._sampler) - self._count)

    def __iter__(self) -> Iterator[Any]:
        if self._indices is None or not self._at_once:
            self._indices, self._to_skip = iter(self._sampler), self._count
        if self._at_once:
            self.skip()
        return self

    def __next__(self) -> Any:
        return next(self.skip())

    def skip(self) -> Iterator[Any]:
        assert self._indices is not None
        count, self._to_skip = self._to_skip, 0
        return after(self._indices, count)


def parts_with_epochs(data: Any) -> dict[str, Any]:
    found = {}
    for path in _PARTS:
        part = data
        for name in filter(None, path.split(".")):
            part = getattr(part, name, None)
        if callable(getattr(part, "set_epoch", None)):
            found[path] = part
    return found


def epoch_of(part: Any) -> int | None:
    values = (getattr(part, name, None) for name in _EPOCH_NAMES)
    return next((value for value in values if type(value) is int), None)


def seeds_of(parts: dict[str, Any]) -> dict[str, int]:
    """Accelerate's seedable sampler takes the seed that the process has, which may be random."""
    seeds = {path: getattr(part, "initial_seed", None) for path, part in parts.items()}
    return {path: seed for path, seed in seeds.items() if type(seed) is int}


def first_indices(data: Any) -> list[int]:
    """Of what looks like a permutation, whole or in batches, on the host."""
    batches = 1
    if isinstance(data, (list, tuple)) and data and hasattr(data[0], "__len__"):
        batches, data = len(data), data[0]
    is_on_host = isinstance(data, np.ndarray) or getattr(data, "is_cpu", False) is True
    if not (isinstance(data, (list, tuple)) or (is_on_host and data.ndim == 1)):
        return []
    items = data[:_INDICES].tolist() if is_on_host else data[:_INDICES]
    size = batches * len(data)
    are_indices = all(isinstance(one, (int, np.integer)) and 0 <= one < size for one in items)
    return list(map(int, items)) if are_indices and len(set(items)) == len(items) else []
