"""Passes over the batches that a resumed epoch has trained on."""

from __future__ import annotations

from itertools import islice
from typing import Any

from mindspore.dataset.engine.iterators import ITERATORS_LIST


def skip_batches(dataset: Any, count: int) -> None:
    """``Model`` has made its iterator before any callback runs, and shows it to none."""
    for reference in reversed(ITERATORS_LIST):
        iterator = reference()
        if getattr(iterator, "_Iterator__ori_dataset", None) is dataset:
            next(islice(iterator, count, count), None)
            return
    raise RuntimeError("cannot resume inside an epoch with this dataset; snapshot at epochs' ends")
