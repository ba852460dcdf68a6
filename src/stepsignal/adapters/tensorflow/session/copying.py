"""Fetches what a ``Saver`` would save, and writes that checkpoint later from host memory."""

from __future__ import annotations

from functools import partial
from typing import Any, Iterator, Mapping

import numpy as np
import tensorflow as tf

from stepsignal.adapters.replaying import non_finite_among
from stepsignal.adapters.tensorflow.graph import v1
from stepsignal.staging.buffers import HostBuffers
from stepsignal.staging.controls import Staged

_MOST_PARTS, _LEAST_PART_BYTES = 12, 2**24


class Copier:
    """Copies the inputs of one saver's ``SaveV2`` op, which are its names, slices and tensors.

    Args:
        trained: The variables to be checked for NaN, keyed by the op of each one's handle.
    """

    def __init__(self, graph: Any, saver: Any, trained: Mapping[Any, Any]) -> None:
        done = graph.get_tensor_by_name(saver.saver_def.save_tensor_name).op
        saves = [op for op in done.control_inputs if op.type == "SaveV2"]
        self._inputs = list(saves[0].inputs)[1:] if len(saves) == 1 else []
        indices = {_source_of(tensor, trained): n for n, tensor in enumerate(self._inputs)}
        #: By each trained variable's name, the index of its value, or None if that is not fetched.
        self._trained = {op.name: indices.get(op) for op in trained}
        self._writer: _Writer | None = None

    def copy(self, session: Any, buffers: HostBuffers) -> Staged | None:
        """Return None if something cannot be fetched, or has a size that is not known beforehand.

        That is so for a saveable iterator and for a mutable table.
        """
        if not (self._inputs and all(map(_is_fetchable, self._inputs))):
            return None
        # A session cannot fetch into given memory. But it reads the buffers, which are aligned,
        # without a copy, whereas it would copy the arrays that it has fetched itself once more.
        values: list[Any] = buffers.take(list(map(_size_of, self._inputs)))
        for index, value in fetch_in_parts(session, dict(enumerate(self._inputs))):
            is_text = self._inputs[index].dtype.base_dtype == tf.string
            if is_text or value.nbytes != values[index].size:  # an assignment may change a shape
                values[index] = value
            else:
                values[index] = np.ndarray(value.shape, value.dtype, values[index])
                np.copyto(values[index], value)
        if self._writer is None:
            self._writer = _Writer([tensor.dtype.base_dtype for tensor in self._inputs])
        can_check = None not in self._trained.values()
        check = partial(_find_non_finite, values, self._trained) if can_check else None
        return Staged(partial(self._writer.write, values), check)


def _source_of(tensor: Any, variables: Mapping[Any, Any]) -> Any:
    """Return the op of the variable's handle, if the tensor is a plain read of one of these."""
    op = tensor.op
    while op not in variables and op.type in ("Identity", "ReadVariableOp"):
        op = op.inputs[0].op
    return op


def _is_fetchable(tensor: Any) -> bool:
    return bool(tensor.dtype.base_dtype.is_numpy_compatible and tensor.shape.is_fully_defined())


def _size_of(tensor: Any) -> int:
    """Return the bytes of a tensor or a variable, or 0 if its shape is unknown."""
    return int((tensor.shape.num_elements() or 0) * tensor.dtype.base_dtype.size)


def _find_non_finite(values: list[Any], indices: Mapping[str, Any]) -> dict[str, float]:
    return non_finite_among((name, values[index]) for name, index in indices.items())


def fetch_in_parts(session: Any, tensors: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each tensor's key and value, with only a part of a large model in memory at once.

    The parts are few, because a session optimizes its graph once for each set of fetches.
    """
    limit = max(_LEAST_PART_BYTES, sum(map(_size_of, tensors.values())) / _MOST_PARTS)
    part, size = {}, 0
    for key, tensor in tensors.items():
        part[key], size = tensor, size + _size_of(tensor)
        if size >= limit:
            yield from session.run(part).items()
            part, size = {}, 0
    yield from session.run(part).items()


class _Writer:
    """A graph of its own with one ``SaveV2`` op, so that the worker never runs the model's."""

    def __init__(self, dtypes: list[Any]) -> None:
        with tf.Graph().as_default() as self._graph:
            self._inputs = [v1.placeholder(dtype) for dtype in (tf.string, *dtypes)]
            prefix, names, slices, *tensors = self._inputs
            self._save = tf.raw_ops.SaveV2(
                prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=tensors
            )

    def write(self, values: list[Any], path: str) -> None:
        # In the shared pool, the write would take a thread from the training step.
        config = v1.ConfigProto(device_count={"GPU": 0}, use_per_session_threads=True)
        config.inter_op_parallelism_threads = 1
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        session = v1.Session(graph=self._graph, config=config)
        try:
            session.run(self._save, dict(zip(self._inputs, [path, *values])))
        finally:
            session.close()
