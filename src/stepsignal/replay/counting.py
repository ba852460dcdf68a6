"""Data that knows which step its first item is for, so that a resume need not skip any of it."""

from __future__ import annotations

from typing import Any, Callable, Iterator

_ITEMS_BETWEEN_CHECKS = 100_000


class KnowsItsSteps:
    """Data whose first item is meant for a certain step."""

    def first_step(self) -> int:
        raise NotImplementedError


class StepCount(KnowsItsSteps):
    """The data of `Tracker.steps` when it is given none: the current step, again and again.

    It calls ``check`` now and then, since a loop that never records would otherwise spin for ever.
    """

    def __init__(self, step: Callable[[], int], check: Callable[[], None]) -> None:
        self._step, self._check = step, check

    def first_step(self) -> int:
        return self._step()

    def __iter__(self) -> Iterator[Any]:
        while True:
            for _ in range(_ITEMS_BETWEEN_CHECKS):
                yield self._step()
            self._check()


def starts_at(data: Any, step: int, size_before: int | None) -> bool:
    """Return whether the data begins with this step's item, as ``range(tracker.step, n)`` does."""
    if type(data) is range:
        return data.start == step and len(data) != size_before
    sources = (data, getattr(data, "dataset", None), getattr(data, "batch_sampler", None))
    return any(isinstance(one, KnowsItsSteps) and one.first_step() == step for one in sources)
