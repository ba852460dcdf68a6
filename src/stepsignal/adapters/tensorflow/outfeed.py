"""Gets the values of every step out of an on-device loop, through ring-buffer variables."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import numpy as np
import tensorflow as tf

from stepsignal.adapters.tensorflow.graph import follows_skippable_update, v1
from stepsignal.rows.names import flatten
from stepsignal.support import checks
from stepsignal.tracker import Tracker


class Ring(NamedTuple):
    """A ring-buffer variable for each name, and a variable that counts the writes."""

    capacity: int
    written: Any  # counts all writes, so that several readers can each keep their own cursor
    buffers: dict[str, Any]
    #: A buffer of the global step at each write, if a loss scaler may skip the update before it.
    steps: Any

    def slots(self, first: int, count: int) -> Any:
        """Return the places of the writes from number ``first`` on that are not overwritten."""
        return np.arange(first + max(0, count - self.capacity), first + count) % self.capacity

    def record(self, tracker: Tracker, fetched: dict[str, Any], slots: Any, count: int) -> None:
        """Record ``count`` steps, of which the last have their values in ``slots``."""
        if count > len(slots):
            tracker.record_loop(count - len(slots))
        tracker.record_loop(len(slots), each={name: kept[slots] for name, kept in fetched.items()})

    def check_fit(self, count: int) -> None:
        if count > self.capacity:
            raise ValueError(
                f"one call ran {count} steps, but Outfeed({self.capacity}) kept the values of "
                f"only the last {self.capacity}; give it a capacity of at least {count}"
            )


def rings_in(graph: Any, outfeed: object) -> list[Ring]:
    """Return the list that holds the outfeed's ring in this graph, or is empty if it has none.

    The graph owns the list, so each graph has its own ring, which is freed with the graph.
    """
    rings: list[Ring] = graph.get_collection_ref(outfeed)
    return rings


class Outfeed:
    """Keeps the values of up to ``capacity`` steps per device call.

    Call `write` once in each step of the loop, after the update, with the same names and fixed
    shapes. In a session, give the outfeed to `TrackerHook` as its tensors. In a ``tf.function``
    loop, call `record` after each call, in a ``finally`` block. More steps in one call than the
    capacity are an error.

    Unlike a ``TensorArray``, it keeps the steps of a loop that its input cuts short. Unlike a
    queue, it compiles under XLA. Its variables stay out of checkpoints.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = checks.whole_number("capacity", capacity, 1)
        self._eager_ring: list[Ring] = []
        self._eagerly_read = 0  # the number of writes that `record` has seen

    def write(self, values: Mapping[str, Any]) -> Any:
        """Return an op that keeps one step's values. In a graph, make the loop depend on it."""
        tensors = {name: tf.convert_to_tensor(value) for name, value in flatten(values).items()}
        for name, tensor in tensors.items():
            if not tensor.shape.is_fully_defined():
                raise ValueError(
                    f"{name!r} needs a fixed shape, got {tensor.shape}; reduce or pad it"
                )
        with tf.init_scope():
            global_step = None if tf.executing_eagerly() else v1.train.get_global_step()
        step = None if global_step is None else global_step.read_value()
        may_skip = step is not None and follows_skippable_update(step)
        with tf.init_scope():
            ring = self._ring() or self._make_ring(tensors, may_skip)
        kept = {name: (buffer.dtype, buffer.shape[1:]) for name, buffer in ring.buffers.items()}
        given = {name: (tensor.dtype.base_dtype, tensor.shape) for name, tensor in tensors.items()}
        if kept != given:
            raise ValueError(f"this outfeed holds {kept}, and every write must; got {given}")

        with tf.control_dependencies(list(tensors.values())):  # an unfinished step writes nothing
            slot = tf.reshape(ring.written.read_value() % self.capacity, [1])
        pairs = [(ring.buffers[name], tensor) for name, tensor in tensors.items()]
        if ring.steps is not None:
            pairs.append((ring.steps, tf.cast(step, tf.int64)))
        scatter = tf.raw_ops.ResourceScatterUpdate
        writes = [scatter(resource=to.handle, indices=slot, updates=new[None]) for to, new in pairs]
        with tf.control_dependencies([slot, *writes]):
            return ring.written.assign_add(1, read_value=False)

    def record(self, tracker: Tracker) -> int:
        """After an eager call, record the newly written steps, and return their number.

        This waits for the device, which alone knows how many there were.
        """
        if not tf.executing_eagerly():
            raise RuntimeError("call record() outside tf.function; in a session, use TrackerHook")
        ring = self._ring()
        if ring is None:
            return 0
        first, self._eagerly_read = self._eagerly_read, int(ring.written.numpy())
        count = self._eagerly_read - first
        if count:
            buffers = {name: buffer.numpy() for name, buffer in ring.buffers.items()}
            ring.record(tracker, buffers, ring.slots(first, count), count)
            ring.check_fit(count)
        return count

    def _rings(self) -> list[Ring]:
        """Return the list that holds the ring, if any, of eager execution or the current graph."""
        graph = v1.get_default_graph()
        return self._eager_ring if tf.executing_eagerly() else rings_in(graph, self)

    def _ring(self) -> Ring | None:
        return next(iter(self._rings()), None)

    def _make_ring(self, tensors: dict[str, Any], may_skip: bool) -> Ring:
        buffers = {
            name: _local_variable([self.capacity, *tensor.shape.as_list()], tensor.dtype.base_dtype)
            for name, tensor in tensors.items()
        }
        steps = _local_variable([self.capacity], tf.int64) if may_skip else None
        self._rings().append(Ring(self.capacity, _local_variable([], tf.int64), buffers, steps))
        return self._rings()[0]


def _local_variable(shape: list[int], dtype: Any) -> Any:
    """Return a local variable of zeros. A session initializes it, and no checkpoint holds it."""
    return v1.Variable(
        tf.zeros(shape, dtype),
        trainable=False,
        collections=[v1.GraphKeys.LOCAL_VARIABLES],
        use_resource=True,
        name="stepsignal_outfeed",
    )
