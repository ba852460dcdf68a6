"""Copies what Keras would save into host memory, so that a worker can write it later."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any, Callable, Dict, NamedTuple, Sequence

import numpy as np

from stepsignal.adapters.hooking import replace
from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.keras.optimizers.collection import Optimizers
from stepsignal.adapters.keras.weights_file import Group, Outline, find_groups
from stepsignal.staging.buffers import HostBuffers


class Copy(NamedTuple):
    #: Writes what ``model.save_weights`` would have written at a path.
    write: Callable[[str], object]
    #: The copy of each variable, by the variable's id.
    variables: dict[int, Any]


class Copier:
    """Copies one model. It keeps what it has learned about the model's file for the next copy."""

    def __init__(self, library: Library, model: Any, optimizers: Optimizers) -> None:
        self._library, self._model, self._optimizers = library, model, optimizers
        #: The model's parts when its groups were found.
        self._parts: list[Any] = []
        self._groups: list[Group] | None = None
        self._outline: Outline | None = None

    def copy(self, others: Sequence[Any], buffers: HostBuffers) -> Copy | None:
        """Copy what the model's file holds and the ``others``, which are variables.

        Return None if only the model's own ``save_weights`` can write that file.
        """
        library, model = self._library, self._model
        if _function_of(model.save_weights) is not library.keras.Model.save_weights:
            return None
        known = [*model.weights, *self._optimizers.variables()]
        buffers.check_room(sum(_size_of(*_kind_of(variable)) for variable in known))
        groups = self._current_groups()
        saved = None if groups is None else self._saved_by(groups, known)
        if groups is None or saved is None:
            return None
        variables = {id(one): one for one in (*saved.values(), *others) if _is_variable(one)}
        if any(_kind_of(one)[1].kind in "OU" for one in (*saved.values(), *others)):
            return None  # HDF5 does not keep text in one piece
        copies = dict(zip(variables, _copies_of(library, [*variables.values()], buffers)))
        arrays = {name: copies.get(id(value), value) for name, value in saved.items()}
        if self._outline is None or not self._outline.fits(arrays):
            self._outline = Outline(groups, arrays)
        return Copy(partial(self._outline.write, arrays), copies)

    def _current_groups(self) -> list[Group] | None:
        metrics = self._library.metrics_of(self._model)
        owners = [*internals.layers_of(self._model), *metrics, *self._optimizers.with_parts()]
        # Keras 2 saves the loss's metric only once the model lists it, which is after a step.
        parts = [*owners, *self._model.metrics]
        if list(map(id, parts)) != list(map(id, self._parts)):
            self._groups = find_groups(self._model, owners)
            self._parts, self._outline = parts, None
        return self._groups

    def _saved_by(self, groups: Sequence[Group], known: Sequence[Any]) -> dict[str, Any] | None:
        """Return what the owners save, by its path in the file: variables, and copies of the rest.

        Keras's base classes may store ``variable.numpy()``, which is a copy in new memory. While
        they save, that call gives the variable itself, so that its only copy is in the buffers.
        """
        keras = self._library.keras
        bases = keras.layers.Layer.save_own_variables, keras.optimizers.Optimizer.save_own_variables
        stores = {group.path: _Store(self._library) for group in groups}
        custom = []
        with ExitStack() as undo:
            for variable in known:
                if len(variable.shape):  # a callback in another thread may be reading the rate
                    replace(undo, variable, "numpy", partial(_itself, variable))
            for group in groups:
                if _function_of(group.owner.save_own_variables) in bases:
                    group.owner.save_own_variables(stores[group.path])
                else:
                    custom.append(group)
        try:
            for group in custom:
                group.owner.save_own_variables(stores[group.path])
        except (AttributeError, TypeError, ValueError):  # it may need Keras's own kind of store
            return None
        return {f"{path}/{key}": stores[path][key] for path in stores for key in stores[path]}


class _Store(Dict[str, Any]):
    """Takes what one owner saves. A value that the owner has computed leaves the device at once."""

    def __init__(self, library: Library) -> None:
        super().__init__()
        self._library = library

    def __setitem__(self, key: str, value: Any) -> None:
        if not _is_variable(value):
            is_on_host = isinstance(value, (np.ndarray, np.generic))
            value = np.array(value) if is_on_host else self._library.to_numpy(value)
        super().__setitem__(key, value)


def _function_of(method: Any) -> Any:
    return getattr(method, "__func__", None)


def _itself(variable: Any) -> Any:
    return variable


def _is_variable(value: Any) -> bool:
    return hasattr(value, "assign")


def _kind_of(value: Any) -> tuple[tuple[int, ...], Any]:
    """Return the shape and the NumPy dtype of an array, or of the values of a variable."""
    dtype = _native(value).dtype
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).partition(".")[2]
    return tuple(value.shape), np.dtype(getattr(dtype, "as_numpy_dtype", dtype))


def _size_of(shape: tuple[int, ...], dtype: Any) -> int:
    return int(np.prod(shape)) * int(dtype.itemsize)


def _native(value: Any) -> Any:
    """Return the backend's own array or variable, which a variable of Keras 3 wraps."""
    is_wrapped = _is_variable(value) and not hasattr(type(value), "read_value")
    return value.value if is_wrapped else value


def _copies_of(library: Library, variables: list[Any], buffers: HostBuffers) -> list[Any]:
    """Return a NumPy copy of each variable in the buffers, and wait until all are complete."""
    kinds = list(map(_kind_of, variables))
    sizes = [_size_of(*kind) for kind in kinds]
    sources = [_native(variable) for variable in variables]
    if library.backend == "torch":
        blocks = _copy_torch_tensors(sources, sizes, buffers)
        return [np.ndarray(*kind, block) for kind, block in zip(kinds, blocks)]
    copies = [np.ndarray(*kind, block) for kind, block in zip(kinds, buffers.take(sizes))]
    for copy, source in zip(copies, sources):
        # On the CPU, NumPy sees the memory of either backend's array without a copy of its own.
        np.copyto(copy, np.asarray(source if library.backend == "jax" else source.read_value()))
    return copies


def _copy_torch_tensors(tensors: list[Any], sizes: list[int], buffers: HostBuffers) -> list[Any]:
    """Return a block of the buffers for each tensor, with that tensor's bytes."""
    import torch

    from stepsignal.adapters.torch.states import local_values
    from stepsignal.arrays import torch_transfers

    devices = [*dict.fromkeys(tensor.device for tensor in tensors)]
    blocks = buffers.take(sizes, torch_transfers.allocator_for(devices))
    sources = [local_values(tensor) for tensor in tensors if tensor.numel()]
    targets = [
        torch.frombuffer(block, dtype=source.dtype).view(source.shape)
        for block, source in zip(filter(len, blocks), sources)
    ]
    torch_transfers.copy_to_host(targets, sources)
    return blocks
