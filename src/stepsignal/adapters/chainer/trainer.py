"""Reads what a Chainer trainer knows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from chainer.serializers import NpzDeserializer
from chainer.training.extensions import Evaluator
from chainer.training.triggers import IntervalTrigger

from stepsignal.adapters.chainer.internals import examples_per_epoch, extension_entries


def total_steps(trainer: Any) -> int | None:
    try:
        period, unit = trainer.stop_trigger.get_training_length()
        if unit == "iteration":
            return math.ceil(float(period))
        iterator = trainer.updater.get_iterator("main")
        return math.ceil(float(period * examples_per_epoch(iterator) / iterator.batch_size))
    except (AttributeError, KeyError, TypeError):  # a trigger or an iterator of the user's own
        return None


def fast_forward(trainer: Any, step: int) -> None:
    """Move a trainer to where a resumed run is, when the controls know nothing of trainers."""
    trainer.updater.iteration = step
    iterator = trainer.updater.get_iterator("main")
    epoch, position = divmod(step * iterator.batch_size, examples_per_epoch(iterator))
    saved = {"epoch": np.array(epoch), "current_position": np.array(position)}
    NpzDeserializer(saved, strict=False).load(iterator)
    for entry in extension_entries(trainer).values():
        if isinstance(entry.trigger, IntervalTrigger):
            entry.trigger(trainer)  # or it would take the jump for an interval


def evaluator_names(trainer: Any) -> list[str]:
    """The first is the one whose results need no further prefix."""
    entries = extension_entries(trainer).items()
    names = [name for name, entry in entries if isinstance(entry.extension, Evaluator)]
    return names if names and "validation" not in names else ["validation", *names]


def split_observation(
    observation: dict[str, Any], evaluators: list[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the step's values and the evaluation's, without the prefix ``main/``."""
    values: dict[str, Any] = {}
    metrics: dict[str, Any] = {}
    for key, value in observation.items():
        source, _, rest = key.partition("/")
        if rest and source in evaluators:
            name = rest[len("main/") :] if rest.startswith("main/") else rest
            metrics[name if source == evaluators[0] else f"{source}/{name}"] = value
        else:
            values[rest if source == "main" and rest and rest not in observation else key] = value
    return values, metrics
