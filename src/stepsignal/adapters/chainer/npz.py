"""Copies the values that a trainer serializes into host buffers, and writes them as an ``.npz``."""

from __future__ import annotations

import zipfile
from typing import IO, Any, Mapping

import numpy as np

from stepsignal.adapters.chainer.weights import is_array, on_host
from stepsignal.staging.buffers import HostBuffers


def as_arrays(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values as arrays. Chainer's arrays stay on their device, without a copy.

    None is left out, since only pickle could read it back.
    """
    given = ((key, value) for key, value in values.items() if value is not None)
    arrays = {key: value if is_array(value) else on_host(value) for key, value in given}
    pickled = [key for key, array in arrays.items() if array.dtype == object]
    if pickled:
        raise TypeError(f"{pickled} are no plain arrays, and loading them could run code")
    return arrays


def copies_of(buffers: HostBuffers, *states: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return each state with its arrays copied. An array that occurs twice is copied once."""
    arrays = {id(array): array for state in states for array in state.values()}
    copies = dict(zip(arrays, buffers.take_like([*arrays.values()])))
    for identity, array in arrays.items():
        np.copyto(copies[identity], on_host(array))
    return [{key: copies[id(array)] for key, array in state.items()} for state in states]


def write_npz(file: str | IO[bytes], arrays: Mapping[str, Any]) -> None:
    """Write what ``numpy.savez`` would. That holds Python's lock to copy each array once more."""
    with zipfile.ZipFile(file, "w") as archive:
        for key, value in arrays.items():
            array = on_host(value)
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                if array.dtype.kind in "biufc" and array.flags.c_contiguous:
                    header = np.lib.format.header_data_from_array_1_0(array)
                    np.lib.format.write_array_header_1_0(member, header)
                    member.write(array.reshape(-1).view(np.uint8).data)
                else:
                    np.lib.format.write_array(member, array, allow_pickle=False)
