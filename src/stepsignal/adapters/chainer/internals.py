"""The private names of Chainer that the adapter relies on."""

from __future__ import annotations

from typing import Any

import chainer
from chainer.training.extensions import ExponentialShift

from stepsignal.adapters.hooking import require_names

_TESTED = "7.8"


def check(trainer: Any) -> None:
    require_names(chainer, _TESTED, trainer, "_extensions")
    require_names(chainer, _TESTED, ExponentialShift("lr", 1.0), "_attr")


def extension_entries(trainer: Any) -> dict[str, Any]:
    """By name; each has ``extension`` and ``trigger``."""
    return dict(trainer._extensions)


def shifted_setting(extension: Any) -> str | None:
    return getattr(extension, "_attr", None)


def examples_per_epoch(iterator: Any) -> int:
    return getattr(iterator, "_epoch_size", None) or len(iterator.dataset)


def loss_scaling_names(optimizer: Any) -> tuple[str, ...]:
    """The attributes of a dynamic loss scale, which Chainer does not serialize."""
    names = ("_loss_scale", "_loss_scaling_isnan_ever")
    is_dynamic = getattr(optimizer, "_loss_scaling_is_dynamic", False)
    require_names(chainer, _TESTED, optimizer, *names * is_dynamic)
    return names * is_dynamic
