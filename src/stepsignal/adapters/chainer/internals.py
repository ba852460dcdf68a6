"""The private names of Chainer that the adapter relies on."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from typing import Any, Callable

import chainer
from chainer.training.extensions import ExponentialShift, snapshot
from chainer.training.triggers import EarlyStoppingTrigger

from stepsignal.adapters.hooking import replace
from stepsignal.adapters.private import require_names

_TESTED = "7.0 and 7.8"
SNAPSHOT_METHOD = "_make_snapshot"


def check(trainer: Any) -> None:
    """Raise an error if this version of Chainer lacks a private name that is used here."""
    require_names(chainer, _TESTED, trainer, "_extensions")
    require_names(chainer, _TESTED, ExponentialShift("lr", 1.0), "_attr", "_optimizer")
    require_names(chainer, _TESTED, chainer.UpdateRule(), "_state", "_fp32_param")
    require_names(chainer, _TESTED, chainer.Parameter(), "_loss_scale")
    require_names(chainer, _TESTED, snapshot(), SNAPSHOT_METHOD)
    if isinstance(trainer.stop_trigger, EarlyStoppingTrigger):
        require_names(chainer, _TESTED, trainer.stop_trigger, "_interval_trigger", "_summary")


def extension_entries(trainer: Any) -> dict[str, Any]:
    """Return the trainer's entries by name. Each has an ``extension`` and a ``trigger``."""
    return dict(trainer._extensions)


def hide_extensions(undo: ExitStack, trainer: Any, is_hidden: Callable[[str], bool]) -> list[Any]:
    """Take some extensions out of the trainer until ``undo`` closes, and return their entries."""
    entries = extension_entries(trainer)
    hidden = [entries.pop(name) for name in [*entries] if is_hidden(name)]
    replace(undo, trainer, "_extensions", entries)
    return hidden


def serialize_patience(trigger: Any, serializer: Any) -> None:
    """Save or load the state of an ``EarlyStoppingTrigger``, which Chainer does not serialize."""
    if isinstance(trigger, EarlyStoppingTrigger) and not hasattr(trigger, "serialize"):
        trigger.count = serializer("count", trigger.count)
        trigger.best = serializer("best", float(trigger.best))
        trigger._interval_trigger.serialize(serializer["interval"])
        trigger._summary.serialize(serializer["summary"])


def shifted_setting(extension: Any, main: Any) -> tuple[Any, str | None]:
    """Return the optimizer and the setting that a ``...Shift`` extension changes.

    For any other extension, the setting is None.
    """
    return getattr(extension, "_optimizer", None) or main, getattr(extension, "_attr", None)


def is_shift(extension: Any) -> bool:
    is_built_in = type(extension).__module__.startswith("chainer.training.extensions")
    return is_built_in and hasattr(extension, "_attr") and hasattr(extension, "_t")


def arguments_of_shift(shift: Any) -> dict[str, Any]:
    """Return a shift's arguments, except for ``init``, which is the optimizer's own setting."""
    names = inspect.signature(type(shift).__init__).parameters.keys() - {"init"}
    return {name: vars(shift)[f"_{name}"] for name in sorted(names) if f"_{name}" in vars(shift)}


def shift_again(shift: Any, trainer: Any) -> None:
    """Make a shift recompute its current value from the arguments that the script gave it."""
    if shift._t:
        shift._t -= 1
        shift(trainer)


def forget_state(rule: Any) -> None:
    rule._state = None


def forget_master_copy(parameter: Any) -> None:
    """Drop the copy that ``use_fp32_update`` keeps, which would overwrite the loaded weights."""
    if parameter.update_rule is not None:
        parameter.update_rule._fp32_param = None


def loss_scale(parameter: Any) -> float:
    return parameter._loss_scale or 1.0


def skips_update(optimizer: Any) -> bool:
    return bool(loss_scaling_names(optimizer)) and not optimizer.is_safe_to_update()


def iterators(updater: Any) -> dict[str, Any]:
    """Return the iterators of a ``StandardUpdater`` by name. Other updaters give none."""
    return dict(getattr(updater, "_iterators", {}))


def skip_first_broadcast(updater: Any) -> None:
    """Keep ChainerMN from spending an optimizer's first update on sending rank 0's weights."""
    for optimizer in multi_node_optimizers(updater):
        optimizer.is_changed(optimizer.target)


def multi_node_optimizers(updater: Any) -> list[Any]:
    """Return the updater's ChainerMN optimizers, each of which has a ``communicator``."""
    optimizers = updater.get_all_optimizers().values()
    return [
        optimizer
        for optimizer in optimizers
        if "target_params" in getattr(optimizer, "__dict__", ())
    ]


def examples_per_epoch(iterator: Any) -> int:
    return getattr(iterator, "_epoch_size", None) or len(iterator.dataset)


def loss_scaling_names(optimizer: Any) -> tuple[str, ...]:
    """Return the attributes that hold a dynamic loss scale, which Chainer does not serialize."""
    if not getattr(optimizer, "_loss_scaling_is_dynamic", False):
        return ()
    names = ("_loss_scale", "_loss_scaling_isnan_ever")
    require_names(chainer, _TESTED, optimizer, *names)
    return names


def skips_overflows(optimizer: Any) -> bool:
    """Return True if the loss scale is dynamic. A fixed scale never skips an update."""
    return bool(getattr(optimizer, "_loss_scaling_is_dynamic", False))
