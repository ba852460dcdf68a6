"""Writes Keras's ``.weights.h5`` file from arrays in host memory.

Keras walks through the model, and has each layer and optimizer (an *owner*) put its arrays into a
group of the file. That walk is slow, so it is made once, to learn the groups.

The worker does not call h5py. That library has one lock for all files, which would stall a loop
that reads its data from HDF5, and which a loader's forked process could inherit while it is held.
So h5py lays out a file without values, also once, and the worker writes plain bytes.
"""

from __future__ import annotations

import os
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from stepsignal.adapters.hooking import replace
from stepsignal.storage.lock import shed_inherited_lock

_OWNER = "stepsignal_owner"


class Group(NamedTuple):
    """The place in the file of what one owner saves."""

    path: str
    attributes: dict[str, Any]
    owner: Any


def save_weights(model: Any, path: str) -> None:
    """Let Keras write the model's file, and make sure that HDF5 can open it again.

    Keras forks a loader's workers from a thread, at the end of each epoch, when saves are common.
    """
    model.save_weights(path)
    if os.path.isfile(path):  # a model's own ``save_weights`` may choose other names
        shed_inherited_lock(path)


def find_groups(model: Any, owners: Sequence[Any]) -> list[Group] | None:
    """Return the groups of the model's file, or None if one belongs to none of these owners.

    Keras saves a file in which each owner has written its number instead of its arrays.
    """
    import h5py

    with TemporaryDirectory() as folder, ExitStack() as undo:
        for number, owner in enumerate(owners):
            if hasattr(owner, "save_own_variables"):
                replace(undo, owner, "save_own_variables", partial(_write_number, number))
        path = os.path.join(folder, "owners.weights.h5")
        save_weights(model, path)
        file = undo.enter_context(h5py.File(path, "r"))
        names: list[str] = []
        file.visit(names.append)
        groups = []
        for name in names:
            if os.path.basename(name) == _OWNER:
                group = file[name].parent
                groups.append(Group(group.name, dict(group.attrs), owners[file[name][()]]))
        known = {group.path for group in groups}
        is_whole = all(f"/{name}" in known for name in names if os.path.basename(name) == "vars")
    return groups if is_whole else None


def _write_number(number: int, store: Any) -> None:
    store[_OWNER] = np.array(number, np.int32)


class Outline:
    """All of the file except for the values, for arrays with these paths, shapes and dtypes."""

    def __init__(self, groups: Sequence[Group], arrays: Mapping[str, Any]) -> None:
        self._kinds = _kinds_of(arrays)
        #: The bytes before, between and after the values, each with its offset.
        self._fixed: list[tuple[int, Any]] = []
        with TemporaryDirectory() as folder:
            path = os.path.join(folder, "outline.h5")
            self._offsets = _lay_out(path, groups, arrays)
            with open(path, "rb") as file:
                for name in sorted(self._offsets, key=self._offsets.__getitem__):
                    self._fixed.append((file.tell(), file.read(self._offsets[name] - file.tell())))
                    file.seek(arrays[name].nbytes, os.SEEK_CUR)
                self._fixed.append((file.tell(), file.read()))

    def fits(self, arrays: Mapping[str, Any]) -> bool:
        return _kinds_of(arrays) == self._kinds

    def write(self, arrays: Mapping[str, Any], path: str) -> None:
        values = [
            (offset, arrays[name].reshape(-1).view(np.uint8))
            for name, offset in self._offsets.items()
        ]
        with open(path, "wb") as file:
            for _, data in sorted([*self._fixed, *values], key=lambda piece: piece[0]):
                file.write(data)


def _kinds_of(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}


def _lay_out(path: str, groups: Sequence[Group], arrays: Mapping[str, Any]) -> dict[str, int]:
    """Make a file with a hole for each array that is not empty, and return the holes' offsets."""
    import h5py

    unfilled = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    unfilled.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    unfilled.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    offsets = {}
    with h5py.File(path, "w") as file:
        for group in groups:
            file.require_group(group.path).attrs.update(group.attributes)
        for name, array in arrays.items():
            # ``create_dataset`` would ignore those settings for a scalar.
            parent, _, key = name.rpartition("/")
            kind = (
                h5py.h5t.py_create(array.dtype, logical=True),
                h5py.h5s.create_simple(array.shape),
            )
            dataset = h5py.h5d.create(file.require_group(parent).id, key.encode(), *kind, unfilled)
            if array.dtype.name == "bfloat16":  # HDF5 lacks that type, so Keras notes it
                file[name].attrs["dtype"] = "bfloat16"
            if array.size:
                offsets[name] = dataset.get_offset()
    return offsets
