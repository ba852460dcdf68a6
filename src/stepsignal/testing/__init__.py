"""Helpers for testing callbacks and adapters."""

from stepsignal.testing.device import DeviceFault, FakeArray, FakeDevice

__all__ = ["DeviceFault", "FakeArray", "FakeDevice"]
