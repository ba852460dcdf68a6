"""Helpers for testing callbacks and adapters."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepsignal.support.extras import require
from stepsignal.testing.device import DeviceFault, FakeArray, FakeDevice
from stepsignal.testing.job import Job

if TYPE_CHECKING:
    from stepsignal.testing.contract import AdapterContract

__all__ = ["AdapterContract", "DeviceFault", "FakeArray", "FakeDevice", "Job"]


def __getattr__(name: str) -> Any:
    """Only the contract needs pytest."""
    if name != "AdapterContract":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("pytest", extra="testing")
    import pytest

    pytest.register_assert_rewrite(f"{__name__}.contract", f"{__name__}.steering_contract")
    from stepsignal.testing.contract import AdapterContract

    globals()[name] = AdapterContract
    return AdapterContract
