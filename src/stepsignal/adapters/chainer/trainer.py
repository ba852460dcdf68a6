"""Reads what a Chainer trainer knows, and moves it to where a resumed run is."""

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

_LONGEST_FIRST_UPDATE = 100  # iterations


def _length(trainer: Any) -> tuple[float, str | None]:
    try:
        period, unit = trainer.stop_trigger.get_training_length()
        return float(period), unit
    except (AttributeError, TypeError):  # a trigger of the user's own
        return math.inf, None


def total_steps(trainer: Any) -> int | None:
    """In epochs it is known while an iteration is one batch, and otherwise at an epoch's end."""
    (period, unit), updater = _length(trainer), trainer.updater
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
    is_known = updater.iteration and epochs >= 1 and getattr(updater, "epoch", None) == epochs
    return int(period * updater.iteration / epochs) if is_known else None


def has_finished(trainer: Any) -> bool:
    (period, unit), updater = _length(trainer), trainer.updater
    return bool((updater.epoch_detail if unit == "epoch" else updater.iteration) >= period)


def update_counter(updater: Any) -> Callable[[], int]:
    """Its count stands still in an iteration that only gathers gradients, if that can be told."""
    counting = [
        one
        for one in updater.get_all_optimizers().values()
        if isinstance(one, chainer.Optimizer) and list(one.target.params())
    ]
    updates_of = attrgetter("t")

    def count() -> int:
        updates = sum(map(updates_of, counting))
        if updates or (counting and updater.iteration < _LONGEST_FIRST_UPDATE):
            return int(updates)
        return -int(updater.iteration)  # these optimizers do not count

    return count


def is_chainers(optimizer: Any) -> bool:
    """Or a wrapper of one, as ChainerMN's are."""
    return isinstance(optimizer, chainer.Optimizer) or hasattr(optimizer, "hyperparam")


def hyperparameters(optimizer: Any) -> dict[str, Any]:
    """The optimizer's under "", and each parameter's own overrides under its path."""
    found = {"": optimizer.hyperparam} if hasattr(optimizer, "hyperparam") else {}
    for path, parameter in optimizer.target.namedparams() if is_chainers(optimizer) else ():
        if parameter.update_rule is not None:
            found[path] = parameter.update_rule.hyperparam
    return found


def arguments_of(updater: Any) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, optimizer in updater.get_all_optimizers().items():
        own = getattr(optimizer, "hyperparam", None)
        settings = getattr(optimizer, "defaults", {}) if own is None else own.get_dict()
        arguments[name] = {"optimizer": type(optimizer).__name__, **settings}
    with suppress(AttributeError, KeyError):  # an updater need not have an iterator
        arguments["batch_size"] = updater.get_iterator("main").batch_size
    return arguments


def numbers_of(owner: Any) -> dict[str, Any]:
    items = vars(owner).items()
    return {k: v for k, v in items if isinstance(v, (int, float)) and not isinstance(v, bool)}


def fast_forward(trainer: Any, step: int) -> None:
    """For a snapshot that holds nothing of the trainer. It takes a step to be one batch."""
    trainer.updater.iteration = step
    iterator = trainer.updater.get_iterator("main")
    epoch, position = divmod(step * iterator.batch_size, examples_per_epoch(iterator))
    saved = {"epoch": np.array(epoch), "current_position": np.array(position)}
    NpzDeserializer(saved, strict=False).load(iterator)
    catch_up(trainer, extension_entries(trainer).values())


def catch_up(trainer: Any, entries: Iterable[Any]) -> None:
    """Or their triggers would take the trainer's jump for an interval."""
    for entry in entries:
        if isinstance(entry.trigger, IntervalTrigger):
            entry.trigger(trainer)


def run_later_extensions(trainer: Any, extension: Any) -> None:
    """Finish the iteration in which that extension saved the trainer."""
    entries = sorted(extension_entries(trainer).values(), key=lambda entry: -entry.priority)
    place = [entry.extension for entry in entries].index(extension)
    with trainer.reporter.scope(trainer.observation):
        for entry in entries[place + 1 :]:
            if entry.trigger(trainer):
                entry.extension(trainer)
