"""The errors for an optimizer setting that cannot decay."""

from __future__ import annotations

from typing import Any


def unknown_setting(name: str, known: Any) -> ValueError:
    return ValueError(f"the optimizer has no setting {name!r} to decay; it has {sorted(known)}")


def constant_setting(name: str, remedy: str) -> ValueError:
    return ValueError(f"{name!r} is compiled into a constant, so it cannot decay; {remedy}")
