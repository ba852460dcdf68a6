"""Tells whether a large tensor has certain values, on its own device and without a copy of it.

A **checksum** reads the whole tensor. It is the sum, modulo 2**64, of each element's bits times a
factor that depends on the element's position. Integer sums are exact in any order, so it is the
same on every device, and the checksums of a DTensor's shards add up to that of the whole tensor.

A **sample** has an element of every row and every column. It is cheap enough to compare at each
save, and shows the writes through ``.data`` that PyTorch does not count.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, Mapping, NamedTuple, Sequence

import torch

from stepsignal.adapters.torch import internals
from stepsignal.adapters.torch.shards import is_dtensor

_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MULTIPLIER = 0x2545F4914F6CDD1D
_MODULUS = 2**64
#: How many elements are widened to 64 bits at a time. A CPU is quickest if they fit in its cache.
_BLOCK_SIZE, _BLOCK_SIZE_ON_CPU = 2**22, 2**17
_SMALLEST_SAMPLE = 4096
_LARGEST_SAMPLE_OF_VECTOR = 2**16


class Reading(NamedTuple):
    """What is kept of this rank's part of a tensor."""

    checksum: int
    #: The type and shape of the whole tensor.
    kind: str
    samples: list[Any]
    layout: Any
    #: The tensor's identity, and PyTorch's count of the writes to it.
    version: tuple[int, int | None]


def can_read(value: Any) -> bool:
    """Return whether this is a tensor whose values can be read as plain, dense bits."""
    if not torch.is_tensor(value) or torch.nn.parameter.is_lazy(value):
        return False
    if is_dtensor(value):
        is_plain = not hasattr(value.to_local(), "__tensor_flatten__")
        is_partial = any(placement.is_partial() for placement in value.placements)
        if is_partial or not (is_plain and hasattr(value, "__create_chunk_list__")):
            return False
    return all(
        piece.layout is torch.strided
        and piece.element_size() in _INTEGERS_BY_SIZE
        and not (piece.is_meta or piece.is_quantized)
        for piece in _pieces(value)
    )


def read(tensors: Mapping[str, Any]) -> dict[str, Reading]:
    """Read the whole of each tensor, and wait once for each device."""
    checksums = _on_host({name: _checksum(tensor) for name, tensor in tensors.items()})
    return {
        name: Reading(
            checksums[name],
            _kind(tensor),
            [sample.clone() for sample in _samples(tensor)],
            _layout(tensor),
            _version(tensor),
        )
        for name, tensor in tensors.items()
    }


def find_unchanged(tensors: Mapping[str, Any], readings: dict[str, Reading]) -> set[str]:
    """Return the names of the tensors that still have the values of their readings.

    Only a tensor that has been moved, replaced or written to is read whole, and only if its sample
    shows no change. If its values are the same, its reading is renewed.
    """
    comparable = [name for name in tensors if _layout(tensors[name]) == readings[name].layout]
    differs = _on_host({name: _differs(tensors[name], readings[name]) for name in comparable})
    alike = {name: tensor for name, tensor in tensors.items() if not differs.get(name)}
    doubtful = {
        name: tensor
        for name, tensor in alike.items()
        if name not in differs or _version(tensor) != readings[name].version
    }
    unchanged = alike.keys() - doubtful.keys()
    for name, reading in read({k: one for k, one in doubtful.items() if can_read(one)}).items():
        if (reading.kind, reading.checksum) == (readings[name].kind, readings[name].checksum):
            readings[name] = reading
            unchanged.add(name)
    return unchanged


def is_only_rounded(tensor: Any, reading: Reading) -> bool:
    """Return whether the sample has changed, but by less than the precision of its type.

    Merging an adapter into a weight and taking it out again leaves such a change.
    """
    is_plain_float = tensor.is_floating_point() and _pieces(tensor)[0].dtype == tensor.dtype
    if not is_plain_float or _layout(tensor) != reading.layout:
        return False
    now, then = (one[0].view(tensor.dtype).float() for one in (_samples(tensor), reading.samples))
    return bool(0 < (now - then).norm() <= torch.finfo(tensor.dtype).eps * then.norm())


def summed_over_ranks(tensors: Mapping[str, Any], numbers: Mapping[str, int]) -> dict[str, int]:
    """Return the sum of the ranks' numbers for each DTensor. All ranks must call this together."""
    if not tensors:
        return {}
    device = next(iter(tensors.values())).device_mesh.device_type
    sums = torch.tensor([numbers[name] for name in tensors], dtype=torch.int64, device=device)
    torch.distributed.all_reduce(sums)
    return dict(zip(tensors, sums.tolist()))


def is_replica(dtensor: Any) -> bool:
    """Return whether an earlier rank has the same part of the DTensor as this one."""
    places = zip(dtensor.placements, dtensor.device_mesh.get_coordinate())
    return any(placement.is_replicate() and index for placement, index in places)


def fingerprint(tensor: Any, checksum: int) -> str:
    """Return the text that stands for a tensor in a snapshot."""
    return f"{_kind(tensor)} with checksum {checksum % _MODULUS:016x}"


def _kind(tensor: Any) -> str:
    return f"{str(tensor.dtype).rpartition('.')[2]} {list(tensor.shape)}"


def _pieces(tensor: Any) -> list[Any]:
    """Return the plain tensors that hold a tensor's values on this rank."""
    if is_dtensor(tensor):
        return [tensor.detach().to_local()]
    if hasattr(tensor, "__tensor_flatten__"):  # as torchao's quantized weights have
        names = tensor.__tensor_flatten__()[0]
        return [piece for name in names for piece in _pieces(getattr(tensor, name))]
    return [tensor.detach()]


def _bits(piece: Any) -> Any:
    return piece.view(_INTEGERS_BY_SIZE[piece.element_size()])


def _checksum(tensor: Any) -> Any:
    if is_dtensor(tensor):
        offsets = tensor.__create_chunk_list__()[0].offsets
        return _sum_of_block(_bits(_pieces(tensor)[0]), list(offsets))
    sums = [_sum_of_block(_bits(piece), [0] * piece.ndim) for piece in _pieces(tensor)]
    return sum(one.to(sums[0].device) * (2 * index + 1) for index, one in enumerate(sums))


def _sum_of_block(bits: Any, offsets: Sequence[int]) -> Any:
    """Return the checksum of the block that begins at these offsets in its tensor."""
    largest = _BLOCK_SIZE_ON_CPU if bits.is_cpu else _BLOCK_SIZE
    if bits.numel() > largest:
        axis = next(axis for axis, size in enumerate(bits.shape) if size > 1)
        length = max(1, largest * bits.shape[axis] // bits.numel())
        return sum(
            _sum_of_block(
                block, [*offsets[:axis], offsets[axis] + n * length, *offsets[axis + 1 :]]
            )
            for n, block in enumerate(bits.split(length, axis))
        )
    values = bits.long()
    if bits.element_size() == 8:
        values = _mixed(values)  # or two changes of sign would cancel out
    for axis in reversed(range(bits.ndim)):
        positions = values.new_ones(bits.shape[axis]).cumsum(0) + offsets[axis]
        factors = _mixed(_mixed(positions + (axis << 48))) | 1
        values = (values * factors).sum(-1)
    return values


def _mixed(values: Any) -> Any:
    """Return other integers, in a one-to-one way that is not linear."""
    product = values * _MULTIPLIER
    return product ^ ((product >> 32) & 0xFFFFFFFF)


def _samples(tensor: Any) -> list[Any]:
    """Return a view of the sampled bits of each piece."""
    samples = []
    for piece in _pieces(tensor):
        axes = sorted(range(piece.ndim), key=piece.stride, reverse=True)
        bits = _bits(piece).permute(
            axes
        )  # in the order of memory, so that reshaping copies nothing
        samples.append(bits.reshape(-1)[:: _step_of_sample(bits)])
    return samples


def _step_of_sample(bits: Any) -> int:
    """Return a step through the flattened tensor that meets every row and every column."""
    size: int = bits.numel()
    if size < 2 * _SMALLEST_SAMPLE:
        return 1
    columns: int = bits.shape[-1]
    if columns in (1, size):
        return 1 + size // _LARGEST_SAMPLE_OF_VECTOR
    step = min(columns, size // columns, size // _SMALLEST_SAMPLE)
    while math.gcd(step, columns) > 1:
        step -= 1
    return step


def _differs(tensor: Any, reading: Reading) -> Any:
    flags = [(now != then).any() for now, then in zip(_samples(tensor), reading.samples)]
    return (
        flags[0] if len(flags) == 1 else torch.stack([f.to(flags[0].device) for f in flags]).any()
    )


def _layout(tensor: Any) -> Any:
    return [(piece.device, piece.dtype, piece.shape, piece.stride()) for piece in _pieces(tensor)]


def _version(tensor: Any) -> tuple[int, int | None]:
    return id(tensor), internals.count_of_writes(tensor)


def _on_host(scalars: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scalar tensors as Python values, with one read of each device."""
    by_device: dict[Any, dict[str, Any]] = defaultdict(dict)
    for name, scalar in scalars.items():
        by_device[scalar.device][name] = scalar
    values: dict[str, Any] = {}
    for of_device in by_device.values():
        values.update(zip(of_device, torch.stack([*of_device.values()]).tolist()))
    return values
