"""The private names of Chainer that the adapter relies on. Recording can do without all of them."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from typing import Any

import chainer
from chainer.training.extensions import ExponentialShift, snapshot

from stepsignal.adapters.base import Adapter, leave_untimed
from stepsignal.adapters.hooking import replace
from stepsignal.adapters.private import lacking, warn_of_lack
from stepsignal.rows.timing import Stopwatch

_TESTED = "6.0 and 7.8"


def _lacking(owner: Any, *names: str) -> str | None:
    return lacking(chainer, _TESTED, owner, *names)


def why_unable(trainer: Any, operation: str) -> str | None:
    """Return a sentence about a name that this operation of the controls needs and lacks."""
    if operation == "get":
        return None
    scaled, updater = chainer.optimizers.SGD(), trainer.updater
    scaled.loss_scaling()
    rule, shift = chainer.UpdateRule(), ExponentialShift("lr", 1.0)
    saving, loading = ("save", "load", "roll_back"), ("load", "load_weights", "roll_back")
    needs: list[tuple[Any, ...]] = [
        (("save", "load", "scale"), shift, "_attr", "_optimizer"),
        (("save", "load"), shift, "_t", "_rate"),
        (("load",), shift, "_last_value"),
        ((*saving, "gradient_norms"), scaled, "_loss_scaling_is_dynamic", "_loss_scale"),
        (saving, scaled, "_loss_scaling_isnan_ever"),
        (("gradient_norms",), chainer.Parameter(), "_loss_scale"),
        (loading, rule, "_fp32_param"),
        (("roll_back",), rule, "_state"),
        *((("load",), optimizer, "is_changed") for optimizer in _multi_node_optimizers(updater)),
    ]
    if isinstance(updater, chainer.training.StandardUpdater):
        needs.append((("save", "load"), updater, "_iterators"))
    lacks = [_lacking(*need) for operations, *need in needs if operation in operations]
    if operation in (*saving, "scale"):
        lacks.append(_lack_of_entries(trainer))
    return next(filter(None, lacks), None)


def _lack_of_entries(trainer: Any) -> str | None:
    entries = getattr(trainer, "_extensions", {}).values()
    lacks = (_lacking(entry, "extension", "trigger", "priority") for entry in entries)
    return _lacking(trainer, "_extensions") or next(lacks, None)


def extension_entries(trainer: Any) -> dict[str, Any]:
    """Return the trainer's entries by name, or none if `why_unable` finds them changed."""
    return {} if _lack_of_entries(trainer) else dict(trainer._extensions)


def extensions_to_record(adapter: Adapter, trainer: Any) -> dict[str, Any]:
    """Return the extensions by name, and keep the time of Chainer's snapshots out of the speed."""
    tracker, lack = adapter.tracker, _lack_of_entries(trainer)
    if lack is not None:
        warn_of_lack(tracker, lack, "only the results of the evaluator 'validation' are reported")
    lack = _lacking(snapshot(), "_make_snapshot") if Stopwatch.find(tracker) else None
    if lack is not None:
        warn_of_lack(tracker, lack, "the speed includes the time of Chainer's snapshots")
    extensions = {name: entry.extension for name, entry in extension_entries(trainer).items()}
    for extension in extensions.values():
        if hasattr(extension, "_make_snapshot"):
            leave_untimed(adapter, extension, "_make_snapshot")
    return extensions


def extensions_and_triggers(trainer: Any) -> dict[str, Any]:
    """Return the extensions and their triggers, by their keys in a snapshot."""
    found = {}
    for name, entry in extension_entries(trainer).items():
        found[f"extensions/{name}"] = entry.extension
        found[f"extension_triggers/{name}"] = entry.trigger
    return found


def hide_extensions(undo: ExitStack, trainer: Any) -> None:
    replace(undo, trainer, "_extensions", {})


def load_patience(trigger: Any, deserializer: Any) -> None:
    """Load an ``EarlyStoppingTrigger`` as release 0.2 saved it."""
    lack = _lacking(trigger, "_interval_trigger", "_summary")
    if lack is not None:
        raise ValueError(f"Resume cannot work: {lack}")
    trigger.count, trigger.best = deserializer("count", 0), deserializer("best", 0.0)
    trigger._interval_trigger.serialize(deserializer["interval"])
    trigger._summary.serialize(deserializer["summary"])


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


def forget_value_of_shift(part: Any) -> None:
    """Let a shift load any number. One that began with an int, such as 0, would refuse a float."""
    if is_shift(part) and hasattr(part, "_last_value"):
        part._last_value = None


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


def loss_scaling_names(optimizer: Any) -> tuple[str, ...]:
    """Return the attributes that hold a dynamic loss scale. A fixed one never skips an update."""
    is_dynamic = getattr(optimizer, "_loss_scaling_is_dynamic", False)
    return ("_loss_scale", "_loss_scaling_isnan_ever") if is_dynamic else ()


def iterators(updater: Any) -> dict[str, Any]:
    """Return the iterators of a ``StandardUpdater`` by name. Other updaters give none."""
    return dict(getattr(updater, "_iterators", {}))


def skip_first_broadcast(updater: Any) -> None:
    """Keep ChainerMN from spending an optimizer's first update on sending rank 0's weights."""
    for optimizer in _multi_node_optimizers(updater):
        optimizer.is_changed(optimizer.target)


def multi_node_ranks(updater: Any) -> list[tuple[int, int]]:
    """Return the rank and the size of each communicator that a ChainerMN optimizer holds."""
    parts = (part for one in _multi_node_optimizers(updater) for part in vars(one).values())
    return [(part.rank, part.size) for part in parts if hasattr(part, "intra_rank")]


def _multi_node_optimizers(updater: Any) -> list[Any]:
    optimizers = updater.get_all_optimizers().values()
    return [one for one in optimizers if type(one).__module__.startswith("chainermn.")]
