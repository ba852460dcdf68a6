"""Holds PyTorch tensors. Those on the CPU are read at once, and others in one copy per device."""

from __future__ import annotations

from collections import defaultdict
from operator import attrgetter
from typing import Any, Iterable, Iterator, Sequence

import numpy as np
import torch

from stepsignal.arrays import torch_devices
from stepsignal.arrays.numpy import to_host_value
from stepsignal.arrays.pending import (
    Pending,
    Stacked,
    Started,
    UnsupportedValueError,
    items_of,
    size_of,
)

_NUMPY_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
)
_NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name) for name in _NUMPY_NAMES.split() if hasattr(torch, name)
}
_TRACED = "a traced tensor, which has no value yet; return it from the traced function first"
CAPTURED = (
    "being captured in a graph, whose replays run no Python; capture it outside the hook, and "
    "after each replay call tracker.record(loss=...) with the graph's output"
)
_TRACED_TYPES = ("FakeTensor", "FunctionalTensor")
# These two private functions only make an error clearer, so a release may lack them.
_native = getattr(torch, "_C", None)
_is_jit_tracing = getattr(_native, "_is_tracing", getattr(torch.jit, "is_tracing", lambda: False))
_is_transformed = getattr(
    getattr(_native, "_functorch", None), "is_functorch_wrapped_tensor", lambda tensor: False
)
_is_on_cpu, _device_and_dtype = attrgetter("is_cpu"), attrgetter("device", "dtype")
_dim, _tolist = torch.Tensor.dim, torch.Tensor.tolist


def holder_for(kind: type) -> Any:
    if not issubclass(kind, torch.Tensor):
        return None
    if kind.__name__ == "DTensor":
        # Unless the tensor is replicated, this starts a collective. The host does not wait for it.
        return lambda tensor: _hold_copy(tensor.detach().full_tensor())
    return _refuse_traced if kind.__name__ in _TRACED_TYPES else hold


def _refuse_traced(tensor: Any) -> None:
    raise UnsupportedValueError(_TRACED)


def hold(tensor: Any) -> Any:
    if _is_jit_tracing():
        _refuse_traced(tensor)
    if tensor.is_cpu and not tensor.ndim:
        try:
            return _tolist(tensor)  # for a scalar, this is the same as item()
        except RuntimeError:
            pass  # an unusual tensor, which the general path reads or refuses
    return _hold_copy(tensor)


def read_numbers(tensors: Iterable[Any]) -> list[Any] | None:
    """Return the values of scalars, or None if any is something else."""
    if _is_jit_tracing():
        return None
    try:
        numbers = [*map(_tolist, tensors)]
        sum(numbers)  # the quickest way to check that every tensor was a scalar
    except (RuntimeError, TypeError):
        return None
    return numbers


def hold_batch(tensors: list[Any], expects_numbers: bool) -> tuple[Any, int] | None:
    """Hold several tensors. The scalars of one device and dtype are copied by one operation."""
    if _is_jit_tracing():
        return None
    try:
        if expects_numbers or (all(map(_is_on_cpu, tensors)) and not any(map(_dim, tensors))):
            numbers = read_numbers(tensors)
            return None if numbers is None else (numbers, 0)
        return _hold_by_group(tensors)
    except (RuntimeError, TypeError):
        return None  # `hold` meets a bad tensor again, at a point where its name is known


def _hold_by_group(tensors: list[Any]) -> tuple[Any, int]:
    """Stack the scalars that share an accelerator and a dtype, and hold the others one by one."""
    held, nbytes, groups = list(tensors), 0, defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[index if _dim(tensor) or tensor.is_cpu else _device_and_dtype(tensor)].append(index)
    for indices in groups.values():
        if len(indices) == 1:
            whole = held[indices[0]] = hold(tensors[indices[0]])
        else:
            with torch.no_grad():
                whole = _hold_copy(torch.stack([tensors[i] for i in indices]), is_private=True)
            if len(indices) == len(tensors):
                return Stacked(whole), whole.nbytes
            for index, item in zip(indices, items_of(whole)):
                held[index] = item
        nbytes += size_of(whole)
    return held, nbytes


def _hold_copy(tensor: Any, is_private: bool = False) -> Any:
    """Hold a dense tensor. If ``is_private``, nobody else has it, so it need not be copied."""
    if _is_transformed(tensor):
        _refuse_traced(tensor)
    if tensor.is_meta:
        raise UnsupportedValueError("a tensor on the meta device; record one that has data")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UnsupportedValueError("a sparse, nested or quantized tensor; record a dense one")
    dtype = tensor.dtype
    if dtype not in _NUMPY_DTYPES:
        dtype = torch.complex64 if dtype.is_complex else torch.float32
    # A bare detach() would see later in-place changes and keep the whole storage alive.
    copy = tensor.to(dtype) if is_private else tensor.detach().to(dtype, copy=True)
    if copy.is_cpu:
        return to_host_value(copy.numpy())
    device = copy.device
    if torch_devices.is_capturing(device):
        raise UnsupportedValueError(f"a tensor that is {CAPTURED}")
    stream = torch_devices.current_stream(device)
    return Pending((copy, stream), copy.shape, copy.numel() * copy.element_size(), _fetch, _start)


def _fetch(held: Sequence[Any]) -> list[Any]:
    finish, _ = _start(held, is_blocking=True)
    return finish()


def _start(held: Sequence[Any], is_blocking: bool = False) -> Started:
    """Pack the tensors, and start their transfer unless a blocking copy is to follow at once."""
    for device, stream in {(tensor.device, stream) for tensor, stream in held}:
        torch_devices.follow(device, stream)
        torch_devices.warn_if_lazy(device.type)
    groups = defaultdict(list)
    for tensor, _ in held:
        device = tensor.device
        # A device that cannot view tensors as bytes needs one transfer for each dtype.
        groups[device, torch_devices.can_view_bytes(device) or tensor.dtype].append(tensor)
    transfers = [_Transfer(tensors, is_blocking) for tensors in groups.values()]

    def finish() -> list[Any]:
        arrays = {key: array for transfer in transfers for key, array in transfer.finish()}
        return [arrays[id(tensor)] for tensor, _ in held]

    return finish, lambda: all(one.is_done() for one in transfers if one.is_done)


class _Transfer:
    """A copy of one device's tensors to the host, as raw bytes: a common dtype would round some."""

    def __init__(self, tensors: Sequence[Any], is_blocking: bool) -> None:
        by_dtype = defaultdict(list)
        for tensor in tensors:
            by_dtype[tensor.dtype].append(tensor)
        self._tensors = [tensor for group in by_dtype.values() for tensor in group]
        packed = [
            torch.cat([tensor.reshape(-1) for tensor in group]) for group in by_dtype.values()
        ]
        whole, *others = [part for part in packed if part.numel()] or packed[:1]
        if others:
            whole = torch.cat([part.view(torch.uint8) for part in (whole, *others)])
        self._on_host = whole.cpu if is_blocking else torch_devices.start_copy(whole)
        self.is_done = None if is_blocking else torch_devices.watch_queued_work(whole.device)

    def finish(self) -> Iterator[tuple[int, Any]]:
        """Wait for the copy, and yield each tensor's ``id`` with its NumPy array."""
        data, offset = self._on_host().numpy().view(np.uint8), 0
        for tensor in self._tensors:
            size = tensor.numel() * tensor.element_size()
            flat = np.frombuffer(data[offset : offset + size], _NUMPY_DTYPES[tensor.dtype])
            yield id(tensor), flat.reshape(tuple(tensor.shape)).copy()
            offset += size
