"""Unwraps what Accelerate's ``prepare`` returns, without importing Accelerate."""

from __future__ import annotations

from typing import Any


def _is_a(given: Any, name: str) -> bool:
    return any(
        kind.__name__ == name and kind.__module__.startswith("accelerate.")
        for kind in type(given).__mro__
    )


def unprepared(given: Any) -> Any:
    """Return the PyTorch optimizer or scheduler inside Accelerate's wrapper.

    A prepared loader that has no state to save gives None. Any other object is returned as it is.
    """
    if _is_a(given, "AcceleratedOptimizer"):
        return unprepared(given.optimizer)
    if _is_a(given, "AcceleratedScheduler"):
        return unprepared(given.scheduler)
    return (
        None if _is_a(given, "DataLoaderAdapter") and not given.use_stateful_dataloader else given
    )


def scaler_of(optimizer: Any) -> Any:
    return optimizer.scaler if _is_a(optimizer, "AcceleratedOptimizer") else None
