"""The names of optimizer settings, and the errors for one that cannot decay."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Any, Mapping

#: The names that `Decay` takes for what some frameworks spell out, and the reverse.
SHORT_NAMES = {"learning_rate": "lr", "epsilon": "eps"}
LONG_NAMES = {short: long for long, short in SHORT_NAMES.items()}
#: The settings that a loop may schedule by hand. A rollback leaves them as they are.
SCHEDULED = ("lr", "eps", "weight_decay", "betas")
#: The keys of a Keras config that are not settings.
_LABELS = ("name", "jit_compile", "is_legacy_optimizer")


def unknown_setting(name: str, known: Any) -> ValueError:
    return ValueError(f"the optimizer has no setting {name!r}; it has {sorted(known)}")


def constant_setting(name: str, remedy: str) -> ValueError:
    return ValueError(f"{name!r} is compiled into a constant, so it cannot decay; {remedy}")


def chosen_optimizers(name: str, optimizers: Mapping[str, Any]) -> tuple[list[Any], str]:
    """Return the optimizers that "lr" or "critic.lr" refers to, and the setting's name."""
    owner, _, setting = name.rpartition(".")
    if owner and owner not in optimizers:
        raise ValueError(
            f"{name!r} names the optimizer {owner!r}, but the controls know {sorted(optimizers)}"
        )
    return [optimizers[owner]] if owner else list(optimizers.values()), setting


def kind_of_state(optimizer: Any) -> str:
    """Return a name that optimizers share if one can use the other's running state."""
    return type(optimizer).__name__.replace("AdamW", "Adam")


def plain_settings(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that are numbers, text or lists of them, named ``<prefix>.<name>``.

    A mapping among them, such as a schedule's config, is flattened in the same way.
    """
    found = {}
    for key, value in values.items():
        name = f"{prefix}.{SHORT_NAMES.get(key, key)}"
        if isinstance(value, Mapping) and not isinstance(value, Counter):
            found.update(plain_settings(name, value))
        else:
            with suppress(TypeError):
                found[name] = _plain(value)
    return found


def settings_in_config(name: str, optimizer: Any) -> dict[str, Any]:
    """Return the settings of a Keras optimizer, including those of its schedule."""
    found = {f"{name}.class": type(optimizer).__name__}
    with suppress(Exception):  # a schedule of the user's need not have a config
        config = {key: value for key, value in optimizer.get_config().items() if key not in _LABELS}
        schedule = config.get("learning_rate")
        if isinstance(schedule, Mapping):
            arguments = {
                key: value for key, value in schedule["config"].items() if key not in _LABELS
            }
            config["learning_rate"] = {"class": schedule["class_name"], **arguments}
        found.update(plain_settings(name, config))
    return found


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple, Counter)):  # a Counter holds a scheduler's milestones
        return [_plain(item) for item in value]
    if getattr(value, "shape", None) in ((), (1,)):
        return value.item() if hasattr(value, "item") else float(value)
    raise TypeError("no plain value")
