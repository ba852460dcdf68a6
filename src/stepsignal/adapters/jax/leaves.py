"""Takes the leaves of a state apart into shards, and brings those to host memory.

On the CPU, NumPy's view of an array is the array's own memory, and the next step cannot reuse a
donated array while such a view exists. So the shards are copied into our buffers. From an
accelerator they go into JAX's pool of pinned memory, since JAX cannot fill a buffer of ours.
"""

from __future__ import annotations

import itertools
from contextlib import suppress
from typing import Any, Iterable

import jax
import numpy as np

from stepsignal.adapters.jax.trees import is_key, is_spread
from stepsignal.adapters.replaying import non_finite_among
from stepsignal.staging.buffers import HostBuffers

_LIBRARIES = {"jax": jax.Array, "array": np.ndarray, "scalar": np.generic, "python": object}


class Leaf:
    """One leaf of a state, with the shards of it that this process writes.

    Each shard is written once, by the process that has its first replica. Process 0 writes all
    leaves that are not spread over processes.
    """

    def __init__(self, where: Any, value: Any) -> None:
        self.where = where
        self.library = next(name for name, kind in _LIBRARIES.items() if isinstance(value, kind))
        array = jax.random.key_data(value) if is_key(value) else value
        if isinstance(array, jax.Array):
            own = [shard for shard in array.addressable_shards if shard.replica_id == 0]
            self.shard_shape: tuple[int, ...] = array.sharding.shard_shape(array.shape)
            indexes, shards = [shard.index for shard in own], [shard.data for shard in own]
        else:
            array = np.asarray(array)
            self.shard_shape, indexes, shards = array.shape, [...], [array]
        self.shape, self.size, self.dtype = array.shape, array.size, array.dtype
        self.is_split = tuple(self.shard_shape) != self.shape
        is_own = is_spread(array) or jax.process_index() == 0
        #: Where each shard lies in the whole array, and the shards.
        self.indexes: list[Any] = indexes if is_own else []
        self.shards: list[Any] = shards if is_own else []


def size_of(leaves: Iterable[Leaf]) -> int:
    """Return the bytes of all shards that this process writes."""
    return sum(shard.nbytes for leaf in leaves for shard in leaf.shards)


def copy_shards(leaves: list[Leaf], buffers: HostBuffers) -> None:
    """Replace each shard by a copy in host memory, which no later step can change or donate."""
    buffers.check_room(size_of(leaves))
    shards = [shard for leaf in leaves for shard in leaf.shards]
    copies = _pinned(shards)
    others = [place for place in range(len(shards)) if place not in copies]
    for place, buffer in zip(others, buffers.take_like([shards[place] for place in others])):
        np.copyto(buffer, on_host(shards[place]))
        copies[place] = buffer
    places = itertools.count()
    for leaf in leaves:
        leaf.shards = [copies[next(places)] for _ in leaf.shards]


def on_host(shard: Any) -> Any:
    """Return a shard as a NumPy array, which may share its memory.

    The way through pinned memory keeps JAX from caching a host copy for as long as the shard lives.
    """
    return np.asarray(_pinned([shard]).get(0, shard))


def _pinned(shards: list[Any]) -> dict[int, Any]:
    """Return a pinned copy of each shard that is on an accelerator, by its place in the list."""
    chosen = {place: shard for place, shard in enumerate(shards) if _is_on_accelerator(shard)}
    if chosen and getattr(jax.config, "jax_enable_memories", True):  # it is off in JAX 0.4.31
        with suppress(RuntimeError, ValueError):  # the pool is full, or the device has none
            targets = {
                place: jax.sharding.SingleDeviceSharding(
                    *shard.devices(), memory_kind="pinned_host"
                )
                for place, shard in chosen.items()
            }
            return dict(jax.block_until_ready(jax.device_put(chosen, targets)))
    return {}


def _is_on_accelerator(shard: Any) -> bool:
    if not isinstance(shard, jax.Array) or shard.sharding.memory_kind != "device":
        return False
    return _is_accelerator(*shard.devices())


def _is_accelerator(device: Any) -> bool:
    return bool(device.platform != "cpu")


def local_shards(value: Any) -> list[Any]:
    """Return arrays that together have all that this process holds of a leaf."""
    if not isinstance(value, jax.Array):
        return [value]
    shards = value.addressable_shards
    return [shard.data for shard in shards if is_spread(value) or shard.replica_id == 0]


def find_non_finite(leaves: Iterable[tuple[Any, list[Any]]]) -> dict[str, float]:
    """Return NaN or an infinity, by name, for each leaf that holds one.

    Each leaf is given as its path and its shards.
    """
    found = {}
    for where, shards in leaves:
        values = non_finite_among((str(place), on_host(one)) for place, one in enumerate(shards))
        if values:
            found[jax.tree_util.keystr(where)] = list(values.values())
    return non_finite_among(found.items())
