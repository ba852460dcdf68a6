"""Holds MindSpore's tensors and parameters."""

from __future__ import annotations

from typing import Any

import mindspore as ms

from stepsignal.arrays import numpy as numpy_arrays
from stepsignal.arrays.pending import Pending

_fetch = numpy_arrays.fetch_in_turn(lambda tensor: tensor.asnumpy())


def holder_for(kind: type) -> Any:
    return hold if issubclass(kind, ms.Tensor) else None


def hold(tensor: Any) -> Any:
    on_host = tensor.device == "CPU"
    if on_host and not tensor.ndim and tensor.dtype != ms.string:
        return tensor.item()
    if tensor.dtype == ms.bfloat16:  # NumPy cannot be relied on to have it
        tensor = tensor.float()
    if on_host:
        return numpy_arrays.hold(tensor.asnumpy())  # a copy, as asnumpy() shares memory
    return hold_on_device(tensor)


def hold_on_device(tensor: Any) -> Pending:
    # Tensor.clone has a kernel only on Ascend, and the other ways to copy are marked for removal.
    is_bool = tensor.dtype == ms.bool_
    copy = ms.ops.logical_or(tensor, tensor) if is_bool else ms.ops.mul(tensor, 1)
    return Pending(copy, tensor.shape, tensor.nbytes, _fetch)
