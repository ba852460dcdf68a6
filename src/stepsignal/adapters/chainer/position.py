"""Reads a Chainer trainer's length, position and settings."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, Callable

import chainer
from chainer.training.triggers import IntervalTrigger

_MAX_ITERATIONS_TO_FIRST_UPDATE = 100


def length_of(trainer: Any) -> tuple[float, str | None]:
    """Return the length of training and its unit, or infinity and None if that is unknown."""
    try:
        period, unit = trainer.stop_trigger.get_training_length()
        return float(period), unit
    except (AttributeError, TypeError):  # a trigger of the user's own
        return math.inf, None


def total_steps(trainer: Any, if_unknown: int | None) -> int | None:
    """Return the number of iterations that training will take.

    A length in epochs can be converted as long as each iteration is one batch. Otherwise it can be
    converted only at the end of an epoch.
    """
    (period, unit), updater = length_of(trainer), trainer.updater
    if unit is None or math.isinf(period):
        return if_unknown
    if unit == "iteration":
        return math.ceil(period)
    epochs = getattr(updater, "epoch_detail", None) or 0
    with suppress(AttributeError, KeyError, TypeError):  # an iterator of the user's own
        iterator = updater.get_iterator("main")
        # An order sampler may make an epoch longer or shorter than the data.
        drawn = getattr(iterator, "current_position", 0)
        examples = round(drawn / (epochs % 1)) if drawn and epochs % 1 else len(iterator.dataset)
        if abs(epochs * examples / iterator.batch_size - updater.iteration) < 0.5:
            return math.ceil(float(period * examples / iterator.batch_size))
    is_at_epoch_end = updater.iteration and 1 <= epochs == getattr(updater, "epoch", None)
    return int(period * updater.iteration / epochs) if is_at_epoch_end else if_unknown


def update_watcher(updater: Any) -> Callable[[], bool]:
    """Return a function that says whether an optimizer has stepped since it was last called.

    It always says so if the optimizers do not count their updates.
    """
    optimizers, seen = updater.get_all_optimizers().values(), -1
    counting = [o for o in optimizers if isinstance(o, chainer.Optimizer) and [*o.target.params()]]

    def has_updated() -> bool:
        nonlocal seen
        before, seen = seen, sum([optimizer.t for optimizer in counting])
        can_tell = seen or (counting and updater.iteration < _MAX_ITERATIONS_TO_FIRST_UPDATE)
        return seen != before or not can_tell

    return has_updated


def arguments_of(updater: Any) -> dict[str, Any]:
    """Return the optimizers' classes and settings, and the batch size, for the run's config."""
    arguments: dict[str, Any] = {}
    for name, optimizer in updater.get_all_optimizers().items():
        own = getattr(optimizer, "hyperparam", None)
        settings = getattr(optimizer, "defaults", {}) if own is None else own.get_dict()
        arguments[name] = {"optimizer": type(optimizer).__name__, **settings}
    with suppress(AttributeError, KeyError):  # an updater need not have an iterator
        arguments["batch_size"] = updater.get_iterator("main").batch_size
    return arguments


def catch_up(trainer: Any, part: Any) -> None:
    """Show the part's interval triggers the trainer's new position, lest they fire for the jump."""
    for one in (part, *getattr(part, "__dict__", {}).values()):
        if isinstance(one, IntervalTrigger):
            one(trainer)
