"""Reads a Chainer trainer's length and settings, and moves it to a resumed run's position."""

from __future__ import annotations

import math
from contextlib import suppress
from operator import attrgetter
from typing import Any, Callable, Iterable

import chainer
import numpy as np
from chainer.serializers import NpzDeserializer
from chainer.training.triggers import IntervalTrigger

from stepsignal.adapters.chainer.internals import examples_per_epoch, extension_entries

_MAX_ITERATIONS_TO_FIRST_UPDATE = 100


def _length(trainer: Any) -> tuple[float, str | None]:
    """Return the length of training and its unit, or infinity and None if that is unknown."""
    try:
        period, unit = trainer.stop_trigger.get_training_length()
        return float(period), unit
    except (AttributeError, TypeError):  # a trigger of the user's own
        return math.inf, None


def total_steps(trainer: Any) -> int | None:
    """Return the number of iterations that training will take, or None if it is unknown.

    A length in epochs can be converted as long as each iteration is one batch. Otherwise it can be
    converted only at the end of an epoch.
    """
    period, unit = _length(trainer)
    updater = trainer.updater
    if unit is None or math.isinf(period):
        return None
    if unit == "iteration":
        return math.ceil(period)
    epochs = getattr(updater, "epoch_detail", None) or 0
    try:
        iterator = updater.get_iterator("main")
        examples, size = examples_per_epoch(iterator), iterator.batch_size
        if abs(epochs * examples / size - updater.iteration) < 0.5:
            return math.ceil(float(period * examples / size))
    except (AttributeError, KeyError, TypeError):  # an iterator of the user's own
        pass
    is_at_epoch_end = (
        updater.iteration and epochs >= 1 and getattr(updater, "epoch", None) == epochs
    )
    return int(period * updater.iteration / epochs) if is_at_epoch_end else None


def has_finished(trainer: Any) -> bool:
    period, unit = _length(trainer)
    updater = trainer.updater
    return bool((updater.epoch_detail if unit == "epoch" else updater.iteration) >= period)


def update_counter(updater: Any) -> Callable[[], int]:
    """Return a function whose result changes with each update of the optimizers.

    The result stays the same in an iteration that only accumulates gradients. If the optimizers do
    not count their updates, it changes with every iteration.
    """
    counting = [
        optimizer
        for optimizer in updater.get_all_optimizers().values()
        if isinstance(optimizer, chainer.Optimizer) and list(optimizer.target.params())
    ]
    updates_of = attrgetter("t")

    def count() -> int:
        updates = sum(map(updates_of, counting))
        if updates or (counting and updater.iteration < _MAX_ITERATIONS_TO_FIRST_UPDATE):
            return int(updates)
        return -int(updater.iteration)  # these optimizers do not count their updates

    return count


def is_chainer_optimizer(optimizer: Any) -> bool:
    """Return True for one of Chainer's optimizers, or for a wrapper of one such as ChainerMN's."""
    return isinstance(optimizer, chainer.Optimizer) or hasattr(optimizer, "hyperparam")


def hyperparameters(optimizer: Any) -> dict[str, Any]:
    """Return an optimizer's hyperparameters under "", and each parameter's under its path."""
    found = {"": optimizer.hyperparam} if hasattr(optimizer, "hyperparam") else {}
    if not is_chainer_optimizer(optimizer):
        return found
    for path, parameter in optimizer.target.namedparams():
        if parameter.update_rule is not None:
            found[path] = parameter.update_rule.hyperparam
    return found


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


def numbers_of(owner: Any) -> dict[str, Any]:
    """Return the owner's own attributes that are numbers, by name."""
    items = vars(owner).items()
    return {k: v for k, v in items if isinstance(v, (int, float)) and not isinstance(v, bool)}


def fast_forward(trainer: Any, step: int) -> None:
    """Move the trainer to ``step``, after a snapshot that holds nothing of the trainer.

    It assumes that each step is one batch.
    """
    trainer.updater.iteration = step
    iterator = trainer.updater.get_iterator("main")
    epoch, position = divmod(step * iterator.batch_size, examples_per_epoch(iterator))
    saved = {"epoch": np.array(epoch), "current_position": np.array(position)}
    NpzDeserializer(saved, strict=False).load(iterator)
    catch_up_triggers(trainer, extension_entries(trainer).values())


def catch_up_triggers(trainer: Any, entries: Iterable[Any]) -> None:
    """Show interval triggers the trainer's new position, so that they do not fire for the jump."""
    for entry in entries:
        if isinstance(entry.trigger, IntervalTrigger):
            entry.trigger(trainer)


def run_later_extensions(trainer: Any, extension: Any) -> None:
    """Finish the iteration in which ``extension`` saved, by running the extensions after it."""
    entries = sorted(extension_entries(trainer).values(), key=lambda entry: -entry.priority)
    index = [entry.extension for entry in entries].index(extension)
    with trainer.reporter.scope(trainer.observation):
        for entry in entries[index + 1 :]:
            if entry.trigger(trainer):
                entry.extension(trainer)
