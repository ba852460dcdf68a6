"""The names of optimizer settings, and the errors for one that cannot decay."""

from __future__ import annotations

from typing import Any, Mapping

#: The names that `Decay` takes for what some frameworks spell out, and the reverse.
SHORT_NAMES = {"learning_rate": "lr", "epsilon": "eps"}
LONG_NAMES = {short: long for long, short in SHORT_NAMES.items()}
#: What a loop may change by hand, so that a rollback leaves it alone.
SCHEDULED = ("lr", "eps", "weight_decay", "betas")


def unknown_setting(name: str, known: Any) -> ValueError:
    return ValueError(f"the optimizer has no setting {name!r}; it has {sorted(known)}")


def constant_setting(name: str, remedy: str) -> ValueError:
    return ValueError(f"{name!r} is compiled into a constant, so it cannot decay; {remedy}")


def chosen_optimizers(name: str, optimizers: Mapping[str, Any]) -> tuple[list[Any], str]:
    """Those that a name such as "lr" or "critic.lr" means, and the setting's own name."""
    owner, _, setting = name.rpartition(".")
    if owner and owner not in optimizers:
        raise ValueError(
            f"{name!r} names the optimizer {owner!r}, but the controls know {sorted(optimizers)}"
        )
    return [optimizers[owner]] if owner else list(optimizers.values()), setting
