"""Sees through what Accelerate's ``prepare`` returns. Accelerate is not imported for it."""

from __future__ import annotations

from typing import Any


def _is_a(one: Any, name: str) -> bool:
    return any(
        kind.__name__ == name and kind.__module__.startswith("accelerate.")
        for kind in type(one).__mro__
    )


def unprepared(one: Any) -> Any:
    """PyTorch's own optimizer or scheduler; None for a loader that has no state to save."""
    if _is_a(one, "AcceleratedOptimizer"):
        return unprepared(one.optimizer)
    if _is_a(one, "AcceleratedScheduler"):
        return unprepared(one.scheduler)
    return None if _is_a(one, "DataLoaderAdapter") and not one.use_stateful_dataloader else one


def scaler_of(optimizer: Any) -> Any:
    return optimizer.scaler if _is_a(optimizer, "AcceleratedOptimizer") else None
