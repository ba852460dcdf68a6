"""Batches chosen for the step that will train on them."""

from __future__ import annotations

import warnings
from collections.abc import Sized
from itertools import count, islice
from typing import Any, Callable, Iterable, Iterator

from stepsignal.replay.counting import KnowsItsSteps
from stepsignal.support import checks

#: The most examples in a row that may be rejected if they have no length, and so perhaps no end.
MOST_REJECTIONS = 1_000_000


class Curriculum(KnowsItsSteps):
    """An iterable of batches whose examples are chosen by the step.

    For each ``s`` in ``steps``, it yields ``batch_size`` examples that pass ``keep(example, s)``.
    ``s`` is the number of steps completed when that batch is trained on. A range that starts
    later gives the same batches, by calling ``keep`` for the steps before it too.

    Because of those calls, the examples should be cheap, as indices are. Under PyTorch, use it as a
    loader's ``batch_sampler``. Under MindSpore, give it to ``GeneratorDataset`` with a ``collate``.
    Under Chainer, use ``SerialIterator(curriculum, 1, shuffle=False)`` and a converter that takes
    ``batch[0]``.

    It is an error if ``keep`` rejects a whole pass, or 1,000,000 in a row of examples that have no
    length.

    Args:
        examples: The examples, which are cycled through in order.
        collate: Turns each list into what is yielded, such as a tuple of columns.
    """

    def __init__(
        self,
        examples: Iterable[Any],
        keep: Callable[[Any, int], object],
        *,
        batch_size: int,
        steps: range,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        checks.function("keep", keep)
        if collate is not None:
            checks.function("collate", collate)
        checks.instance("steps", steps, range)
        if steps.start < 0 or steps.step < 0:
            raise ValueError(f"steps must rise from 0 or later, got {steps!r}")
        if not (hasattr(examples, "__iter__") or hasattr(examples, "__getitem__")):
            raise TypeError(f"examples must be iterable, got {examples!r}")
        if isinstance(examples, Sized) and not len(examples):
            raise ValueError("examples is empty")
        self.batch_size = checks.whole_number("batch_size", batch_size, 1)
        self.steps = steps
        self._examples, self._keep, self._collate = examples, keep, collate
        self._reader: tuple[int, Iterator[Any]] | None = None  # the next index, and its batches

    def __len__(self) -> int:
        return len(self.steps)

    def first_step(self) -> int:
        return self.steps.start

    def __iter__(self) -> Iterator[Any]:
        steps = self.steps
        wanted = islice(self._batches(), steps.start, steps[-1] + 1, steps.step) if steps else ()
        return iter(wanted) if self._collate is None else map(self._collate, wanted)

    def __getitem__(self, index: int) -> Any:
        """Return a batch by its index, for Chainer's iterators. Only rising order is cheap."""
        index = range(len(self))[index]
        position, batches = self._reader or (0, iter(self))
        self._reader = None  # in case reading raises, and leaves the iterator unusable
        if index < position:
            if index:
                warnings.warn("a Curriculum is read out of order; pass shuffle=False", stacklevel=2)
            position, batches = 0, iter(self)
        batch = next(islice(batches, index - position, None))
        self._reader = index + 1, batches
        return batch

    def __getattribute__(self, name: str) -> Any:
        if name == "__getitem__":  # MindSpore shuffles any source that admits to having it
            raise AttributeError(name)
        return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}

    def _batches(self) -> Iterator[list[Any]]:
        cursor = self._open()
        for step in count():
            batch: list[Any] = []
            while len(batch) < self.batch_size:
                if not self._take_one(cursor, step, batch):
                    cursor = self._start_again(step, batch)
            yield batch

    def _open(self) -> Iterator[Any]:
        examples: Any = self._examples
        if hasattr(examples, "__len__") and not hasattr(examples, "__iter__"):
            # Read it by its length, because such a dataset need not raise IndexError at its end.
            return (examples[index] for index in range(len(examples)))
        return iter(self._examples)

    def _take_one(self, cursor: Iterator[Any], step: int, batch: list[Any]) -> bool:
        """Append the next example that ``keep`` accepts. Return False if the examples run out."""
        keep = self._keep
        for rejections, example in enumerate(cursor, 1):
            if keep(example, step):
                batch.append(example)
                return True
            if rejections == MOST_REJECTIONS and not isinstance(self._examples, Sized):
                raise ValueError(f"at step {step}, keep rejected {rejections} examples in a row")
        return False

    def _start_again(self, step: int, batch: list[Any]) -> Iterator[Any]:
        """Begin a new pass over the examples, append one to the batch, and return the iterator."""
        cursor = self._open()
        if cursor is self._examples:
            raise ValueError(
                f"at step {step}, the examples ran out: an iterator cannot start again; pass a list"
            )
        if not self._take_one(cursor, step, batch):
            raise ValueError(f"at step {step}, keep rejected every example, or there are none")
        return cursor
