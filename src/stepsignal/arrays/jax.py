"""JAX arrays. Dispatch is asynchronous even on the CPU, so all of them are held."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable, Sequence

import jax
import numpy as np

from stepsignal.arrays.pending import Pending, UnsupportedValueError

# Arrays are immutable, but the caller may donate this one's buffer to the next step.
_copy = jax.jit(jax.numpy.copy)


def holder_for(kind: type) -> Any:
    return hold if hasattr(kind, "aval") else None


def hold(array: Any) -> Pending:
    _refuse_traced(array)
    shape, nbytes = _measure(array.aval)
    if array.is_deleted():
        raise UnsupportedValueError("a deleted array; record it before its buffer is donated")
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise UnsupportedValueError("an array spread over several processes; reduce it first")
    copy = _copy(array)
    _refuse_traced(copy)  # a real array, but recorded from inside a traced function
    return Pending(copy, shape, nbytes, _fetch, _start)


@lru_cache(maxsize=1024)  # asking each array would take as long as copying it
def _measure(kind: Any) -> tuple[tuple[int, ...], int]:
    if jax.dtypes.issubdtype(kind.dtype, jax.dtypes.prng_key):
        raise UnsupportedValueError("a random key; record jax.random.key_data(key)")
    return kind.shape, kind.size * kind.dtype.itemsize


def _refuse_traced(array: Any) -> None:
    if isinstance(array, jax.core.Tracer):
        raise UnsupportedValueError(
            "a traced value; return it from the jitted function and record it outside"
        )


def _fetch(arrays: Sequence[Any]) -> list[Any]:
    # device_get starts every copy before it waits for the first.
    return [np.array(array) for array in jax.device_get(list(arrays))]


def _start(arrays: Sequence[Any]) -> Callable[[], list[Any]]:
    for array in arrays:
        array.copy_to_host_async()
    return lambda: [np.array(array) for array in arrays]
