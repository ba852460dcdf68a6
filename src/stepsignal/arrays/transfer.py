"""Brings held values to the host, with one call for each library."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any, Callable, Iterable, Sequence

from stepsignal.arrays.numpy import to_host_value
from stepsignal.arrays.pending import Deferred, Fetch, Fetched, Pending, Started


class Transfer:
    """The copy to the host of every array that some columns of held values depend on."""

    def __init__(self, columns: Iterable[Iterable[Any]]) -> None:
        # A step's stack stands for all its items, of which there may be hundreds.
        wholes: dict[Deferred, None] = {}
        for column in columns:
            try:
                wholes.update(dict.fromkeys(map(attrgetter("whole"), column)))
            except AttributeError:
                wholes.update((held, None) for held in column if isinstance(held, Deferred))
        by_library: dict[Fetch, dict[Pending, None]] = defaultdict(dict)
        for whole in wholes:
            for source in whole.sources():
                by_library[source.fetch][source] = None
        self._batches = list(map(list, by_library.values()))
        self.has_arrays = bool(self._batches)
        self._started: dict[int, Started] = {}

    def start(self) -> None:
        """Begin the copies without waiting for them, for the libraries that can."""
        for index, batch in enumerate(self._batches):
            start = batch[0].start
            if start is not None:
                with suppress(Exception):  # `finish` meets the fault again, and reports it
                    self._started[index] = start([pending.array for pending in batch])

    def is_running(self) -> bool:
        """Return True if a copy that `start` began is known to be unfinished. This never waits."""
        with suppress(Exception):  # `finish` meets the fault again, and reports it
            return any(is_done and not is_done() for _, is_done in self._started.values())
        return False

    def finish(self) -> tuple[Fetched, Exception | None]:
        """Return all that can be read, and the device's error if it has failed."""
        fetched, fault = Fetched(), None
        for index, batch in enumerate(self._batches):
            finish, _ = self._started.get(index, (None, None))
            error = _read_into(fetched, batch, finish)
            if error is not None:
                fault = fault or error
                for pending in batch:  # the steps before the fault may still be readable
                    _read_into(fetched, [pending], None)
        return fetched, fault


def _read_into(
    fetched: Fetched, batch: Sequence[Pending], finish: Callable[[], list[Any]] | None
) -> Exception | None:
    """Add the batch's arrays to ``fetched``. Return the error if they cannot be read."""
    finish = finish or partial(batch[0].fetch, [pending.array for pending in batch])
    try:
        fetched.update(zip(batch, map(to_host_value, finish())))
    except Exception as error:
        return error
    return None
