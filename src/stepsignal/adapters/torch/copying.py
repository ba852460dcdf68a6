"""Copies a nested state of tensors into host buffers, so that a worker can write it later."""

from __future__ import annotations

import io
import pickle
from typing import Any, Hashable, Mapping

import torch

from stepsignal.adapters.torch import states
from stepsignal.arrays import torch_transfers
from stepsignal.staging.buffers import HostBuffers

#: A tensor of one of these types is only its values, so it can be copied into any buffer.
PLAIN_TYPES = {torch.Tensor}


class NotCopyableError(Exception):
    """The state has something that a copy in host memory could not stand for."""


class HostCopy:
    """A state as it was when this was made.

    The state is pickled at once without its tensors, as ``torch.save`` would pickle it. So it does
    not matter how the tensors are nested or wrapped, or what else the loop changes afterwards.

    Args:
        trained: The tensors that `find_non_finite` is to check, by name and nested.
    """

    def __init__(self, state: Any, trained: Mapping[str, Any] | None, buffers: HostBuffers) -> None:
        skeleton = io.BytesIO()
        pickler = _Pickler(skeleton)
        pickler.dump(state)
        self._skeleton = skeleton.getvalue()
        self._tensors = _copies_of(pickler.tensors, buffers)
        self._trained_copies: dict[str, Any] = {}
        uncopied = {}
        for name, part in (trained or {}).items():
            for path, leaf in states.leaves(part, name):
                local = states.local_values(leaf)
                index = pickler.indices.get(_identity(local)) if _is_plain(local) else None
                if index is None:
                    uncopied[path] = leaf
                else:
                    self._trained_copies[path] = self._tensors[index]
        self._found_at_once = None if trained is None else states.find_non_finite(uncopied)

    def state(self) -> Any:
        """Return the state, with its tensors in host memory."""
        return _Unpickler(io.BytesIO(self._skeleton), self._tensors).load()

    def find_non_finite(self) -> dict[str, float] | None:
        if self._found_at_once is None:
            return None
        return {**states.find_non_finite(self._trained_copies), **self._found_at_once}


class _Pickler(pickle.Pickler):
    """Pickles a number in place of each tensor. Tied weights get the same number."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)  # the protocol of torch.save
        self.tensors: list[Any] = []
        self.indices: dict[Hashable, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if _is_plain(value):
            if value.device.type in ("xla", "lazy"):
                raise NotCopyableError("a lazy device has no memory of its own to copy")
            index = self.indices.setdefault(_identity(value), len(self.tensors))
            if index == len(self.tensors):
                self.tensors.append(value)
            return index
        if torch.is_storage(value):  # that of a quantized tensor, or of some subclasses
            raise NotCopyableError("a tensor is not made of plain ones")
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: list[Any]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, index: int) -> Any:
        return self._tensors[index]


def _is_plain(value: Any) -> bool:
    if type(value) not in PLAIN_TYPES:
        return False
    is_special = value.is_meta or value.is_quantized or value.is_nested
    return value.layout is torch.strided and not is_special


def _identity(tensor: Any) -> Hashable:
    """Return a key that is the same for all tensors which show the same memory in the same way."""
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr() or id(tensor), layout


def _copies_of(tensors: list[Any], buffers: HostBuffers) -> list[Any]:
    """Return a copy of each tensor in the buffers, and wait until all are complete."""
    sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
    devices = [*dict.fromkeys(tensor.device for tensor in tensors)]
    blocks = buffers.take(sizes, torch_transfers.allocator_for(devices))
    with torch.inference_mode(False), torch.no_grad():
        copies = [_tensor_in(block, like) for block, like in zip(blocks, tensors)]
        torch_transfers.copy_to_host(copies, tensors)
    for copy, tensor in zip(copies, tensors):
        if type(tensor) is torch.Tensor:
            vars(copy).update(vars(tensor))  # torch.save keeps a tensor's attributes
        if tensor.requires_grad:
            copy.requires_grad_()
    return copies


def _tensor_in(block: Any, like: Any) -> Any:
    """Return a tensor in that memory. It has a storage of its own, as torch.save needs."""
    if not block.size:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    flat = torch.frombuffer(block, dtype=like.dtype)
    if like.is_contiguous():
        return flat.view(like.shape)
    # A fused optimizer needs its state in the order of its weights, such as with channels last.
    return flat.as_strided(like.shape, torch.empty_like(like, device="meta").stride())
