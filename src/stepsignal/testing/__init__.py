"""Helpers for testing callbacks and adapters."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from stepsignal.support.extras import require
from stepsignal.testing.device import DeviceFault, FakeArray, FakeDevice
from stepsignal.testing.job import RECIPES, Job

if TYPE_CHECKING:
    from stepsignal.testing.contract import AdapterContract
    from stepsignal.testing.controls_contract import ControlsContract

_CONTRACTS = {"AdapterContract": "contract", "ControlsContract": "controls_contract"}
__all__ = [
    "RECIPES",
    "AdapterContract",
    "ControlsContract",
    "DeviceFault",
    "FakeArray",
    "FakeDevice",
    "Job",
]


def __getattr__(name: str) -> Any:
    """Import a contract at its first use, because only the contracts need pytest."""
    if name not in _CONTRACTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("pytest", extra="testing")
    import pytest

    module = f"{__name__}.{_CONTRACTS[name]}"
    parts = (
        f"{__name__}.{part}_contract"
        for part in ("steering", "stopping", "recipe", "monitors", "scores")
    )
    not_imported = [part for part in (module, *parts) if part not in sys.modules]
    pytest.register_assert_rewrite(*not_imported)
    globals()[name] = getattr(import_module(module), name)
    return globals()[name]
