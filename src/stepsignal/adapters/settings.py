"""The names of optimizer settings, and the errors for one that cannot decay."""

from __future__ import annotations

from typing import Any

#: The names that `Decay` takes for what some frameworks spell out, and the reverse.
SHORT_NAMES = {"learning_rate": "lr", "epsilon": "eps"}
LONG_NAMES = {short: long for long, short in SHORT_NAMES.items()}


def unknown_setting(name: str, known: Any) -> ValueError:
    return ValueError(f"the optimizer has no setting {name!r} to decay; it has {sorted(known)}")


def constant_setting(name: str, remedy: str) -> ValueError:
    return ValueError(f"{name!r} is compiled into a constant, so it cannot decay; {remedy}")
