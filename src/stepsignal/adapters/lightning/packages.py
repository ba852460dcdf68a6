"""Finds Lightning, which comes as ``lightning.pytorch`` and as ``pytorch_lightning``.

The two packages have distinct classes.
"""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from stepsignal.support.extras import require


def _installed() -> list[ModuleType]:
    """Return the packages that can be imported. Raise an error if neither can."""
    found, errors = [], []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            found.append(importlib.import_module(name))
        except Exception as error:  # a broken package must not keep the other from working
            if getattr(error, "name", None) != name.partition(".")[0]:
                errors.append(error)
    if not found and errors:
        raise errors[0]
    if not found:
        require("lightning", extra="lightning")
    return found


_PACKAGES = _installed()

#: Each package's trainer takes only that package's callbacks, so this derives from both.
Callback: Any = type("Callback", tuple(package.Callback for package in _PACKAGES), {})


def package_of(trainer: Any) -> Any:
    return next(package for package in _PACKAGES if isinstance(trainer, package.Trainer))
