"""Tells whether the workers hold different parts of a network or its optimizer."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import nn
from mindspore.parallel.auto_parallel import AutoParallel

_SLICING_MODES = (ms.ParallelMode.SEMI_AUTO_PARALLEL, ms.ParallelMode.AUTO_PARALLEL)


def why_sharded(cells: list[Any], parameters: list[Any]) -> str | None:
    """Return the reason why the workers may hold different slices, or None.

    It judges by the settings, since MindSpore slices only when it compiles the first step.
    """
    for parameter in parameters:
        if parameter.layerwise_parallel:
            return f"the parameter {parameter.name!r} is layerwise_parallel"
    for cell in cells:
        if isinstance(cell, nn.Optimizer) and cell.use_parallel:
            return "enable_parallel_optimizer spreads the optimizer's state over the workers"
        if isinstance(cell, AutoParallel) and _has_several_devices():
            return "AutoParallel may slice the network"
    mode = ms.get_auto_parallel_context("parallel_mode")
    if mode in _SLICING_MODES and _has_several_devices():
        return f"the parallel mode {mode!r} may slice the network"
    return None


def _has_several_devices() -> bool:
    is_up = ms.communication.GlobalComm.INITED
    workers = ms.communication.get_group_size() if is_up else 1
    return bool(max(workers, ms.get_auto_parallel_context("device_num")) > 1)
