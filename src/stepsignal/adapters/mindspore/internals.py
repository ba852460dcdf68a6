"""The private names of MindSpore that the adapter relies on."""

from __future__ import annotations

import sys
from itertools import islice
from typing import Any

import mindspore
from mindspore.dataset.engine import iterators
from mindspore.train import callback

from stepsignal.adapters.hooking import require_names
from stepsignal.support.callers import find_caller

_TESTED = "2.10"


def check() -> None:
    require_names(mindspore, _TESTED, callback, "_CallbackManager")
    require_names(mindspore, _TESTED, iterators, "ITERATORS_LIST")


def callback_manager() -> Any:
    """The object that is calling each callback in turn."""
    return find_caller(callback._CallbackManager)


def skip_batches(dataset: Any, count: int) -> None:
    """``Model`` has made its iterator before any callback runs, and shows it to none."""
    for reference in reversed(iterators.ITERATORS_LIST):
        iterator = reference()
        if getattr(iterator, "_Iterator__ori_dataset", None) is dataset:
            next(islice(iterator, count, count), None)
            return
    raise RuntimeError("cannot resume inside an epoch with this dataset; snapshot at epochs' ends")


def has_seeded_ops() -> bool:
    """Whether a random op other than an initializer has taken a seed, and counts on from it."""
    seeds = sys.modules[mindspore.set_seed.__module__]  # a function hides the module's name
    require_names(mindspore, _TESTED, seeds, "_KERNEL_SEED")
    counts = seeds._KERNEL_SEED.items()
    return any(kernel != "init" and now != first for (kernel, first), now in counts)
