"""Writes MindSpore's ``.ckpt`` file, from the tensors themselves or from a copy of them.

``mindspore.save_checkpoint`` would stall training from another thread. It copies each tensor three
times while it holds Python's lock, and ``ModelCheckpoint`` waits for its mutex. The same bytes are
written here, straight from the arrays. The file is a sequence of protocol buffers:

    Checkpoint {1: Value {1: name, 2: Tensor {1: each dimension, 2: type, 3: content}}}
"""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping, NamedTuple

import numpy as np

from stepsignal.staging.buffers import HostBuffers

#: A larger tensor takes several values with the same name, which the loader joins.
_MAX_CONTENT_BYTES = 512 * 1024 * 1024


class Entry(NamedTuple):
    """One tensor of a checkpoint, in host memory."""

    name: str
    shape: tuple[int, ...]
    #: MindSpore's name for the type, such as "Float32".
    dtype: str
    #: A flat NumPy array of bytes.
    content: Any

    def floats(self) -> Any:
        """Return the values as a flat array, which is empty if they cannot be NaN or infinite."""
        if self.dtype == "BFloat16":  # it is the upper half of a float32
            return np.left_shift(self.content.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        is_float = self.dtype.startswith(("Float", "Complex"))
        return self.content.view(self.dtype.lower()) if is_float else np.empty(0)


def entries_of(tensors: Mapping[str, Any]) -> Iterator[Entry]:
    """Bring one tensor after another to the host. An entry may share its tensor's memory."""
    for name, tensor in tensors.items():
        yield Entry(name, tuple(tensor.shape), str(tensor.dtype), _content_of(tensor))


def _content_of(tensor: Any) -> Any:
    try:
        return np.ascontiguousarray(tensor.asnumpy()).reshape(-1).view(np.uint8)
    except (RuntimeError, TypeError):
        if str(tensor.dtype) != "BFloat16":
            raise
        # NumPy cannot hold this type if it is older than the one that MindSpore was built with.
        return np.frombuffer(tensor.get_bytes(), np.uint8)


def copies_of(tensors: Mapping[str, Any], buffers: HostBuffers) -> list[Entry]:
    """Return entries whose content is a copy in the buffers."""
    blocks = buffers.take([tensor.nbytes for tensor in tensors.values()])
    copies = []
    for entry, block in zip(entries_of(tensors), blocks):
        np.copyto(block, entry.content)
        copies.append(entry._replace(content=block))
    return copies


def write_checkpoint(path: str, entries: Iterable[Entry]) -> None:
    with open(path, "wb") as file:
        for entry in entries:
            for start in range(0, entry.content.size, _MAX_CONTENT_BYTES):
                content = entry.content[start : start + _MAX_CONTENT_BYTES]
                file.write(_header(entry, content.size))
                file.write(content)


def _header(entry: Entry, size: int) -> bytes:
    """Return all of a ``Checkpoint`` that comes before its ``size`` bytes of content."""
    dimensions = b"".join(_varint(1 << 3) + _varint(length) for length in entry.shape)
    tensor = dimensions + _field(2, entry.dtype.encode()) + _field(3, b"", size)
    return _field(1, _field(1, entry.name.encode()) + _field(2, tensor, size), size)


def _field(number: int, start: bytes, following: int = 0) -> bytes:
    """Encode a field of variable length, whose last ``following`` bytes the caller writes."""
    return _varint(number << 3 | 2) + _varint(len(start) + following) + start


def _varint(number: int) -> bytes:
    """Encode a number in groups of seven bits, the lowest first. The eighth says that more come."""
    higher, lowest = divmod(number, 128)
    return bytes([lowest + 128]) + _varint(higher) if higher else bytes([lowest])
