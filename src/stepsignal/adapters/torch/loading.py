"""Reads a snapshot's files so that none of them can name a function to be called."""

from __future__ import annotations

import pickle
from pathlib import Path, PurePosixPath
from typing import IO, Any

import torch

from stepsignal.adapters.torch.internals import NAMES_IN_INDEX
from stepsignal.storage.snapshots.downloads import fetch_on_demand

_ZIP = b"PK\x03\x04"
#: The public names, by module, that a sharded snapshot's index may use, besides dtypes and a path.
_IN_INDEX = {
    "torch": "Size",
    "torch.distributed.checkpoint.metadata": (
        "Metadata MetadataIndex StorageMeta TensorStorageMetadata ChunkStorageMetadata "
        "TensorProperties"
    ),
}


def _unsafe(path: object) -> ValueError:
    return ValueError(
        f"{path} holds more than tensors and plain data, and loading it could run code"
    )


def load_tensors(file: IO[bytes], name: str) -> Any:
    """Load a file of tensors and plain data, and refuse one that could run code.

    Only the zip format is accepted, because before PyTorch 2.6 ``weights_only`` does not guard the
    older formats (CVE-2025-32434).
    """
    if file.read(len(_ZIP)) != _ZIP:
        raise ValueError(f"{name} is not in the format in which snapshots are written")
    file.seek(0)
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise _unsafe(name) from error


def reader_of_shards(folder: str) -> Any:
    """Return a reader for ``torch.distributed.checkpoint`` whose index cannot run code.

    PyTorch's own reader would unpickle any index.
    """
    from torch.distributed.checkpoint import FileSystemReader

    path = Path(folder, ".metadata")
    with path.open("rb") as file:
        try:
            index = _IndexUnpickler(file).load()
        except pickle.UnpicklingError as error:
            raise _unsafe(path) from error
    reader = FileSystemReader(folder)
    read_data = reader.read_data

    def fetch_and_read(plan: Any, planner: Any) -> Any:
        for item in plan.items:
            fetch_on_demand(str(Path(folder, index.storage_data[item.storage_index].relative_path)))
        return read_data(plan, planner)

    reader.read_metadata = lambda *args, **kwargs: index
    reader.read_data = fetch_and_read
    return reader


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":
            return PurePosixPath  # it only says where the snapshot was written
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in (*_IN_INDEX.get(module, "").split(), NAMES_IN_INDEX.get(module)):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}")
