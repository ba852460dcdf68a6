"""The tap for a ``tf.distribute`` strategy with several replicas."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from stepsignal.adapters.keras.data import batches_per_call
from stepsignal.adapters.keras.taps import Execution
from stepsignal.adapters.keras.tensorflow_tap import TensorFlowTap


class ReplicasTap(TensorFlowTap):
    """A tap that averages the loss over this process's replicas, weighted by their batch sizes.

    It adds no collective, since the other workers may have no tap that would take part.
    """

    def __init__(self, *args: Any) -> None:
        self._of_thread = threading.local()  # each replica is traced in a thread of its own
        super().__init__(*args)

    @property
    def _seen(self) -> list[Any] | None:
        return getattr(self._of_thread, "seen", None)

    @_seen.setter
    def _seen(self, seen: list[Any] | None) -> None:
        self._of_thread.seen = seen

    def _prepare(self, building: ExitStack) -> None:
        self._is_loss_hidden = False
        devices = self._model.distribute_strategy.extended.worker_devices
        with ThreadPoolExecutor(1) as outside:  # a new thread is in no strategy's scope
            self._rings = list(outside.map(self._new_ring, devices))
        self._counted = 0

    def _new_ring(self, device: str) -> Any:
        """Return a variable on ``device`` with a row for each of the latest steps.

        A row holds the step's loss times its weight, that weight, and the step's number.
        """
        with tf.device(device):
            return tf.Variable(tf.zeros([self._size, 3], "float64"), trainable=False)

    def _loss_among(self, seen: list[Any], batch: Any) -> Any:
        """Return the replica's loss times its weight, and that weight; or None without a loss."""
        loss = super()._loss_among(seen, batch)
        if loss is None:
            return None
        sizes = [tf.cast(tf.reduce_sum(size), "float64") for _, size, _ in seen if size is not None]
        weight = tf.add_n(sizes) if sizes else tf.ones([], "float64")
        return tf.math.multiply_no_nan(tf.cast(loss, "float64"), weight), weight

    def _step(self, original: Any, *args: Any) -> Any:
        logs, weighted = self._call(original, *args)
        self._is_loss_hidden = weighted is None
        weighted = weighted and self._shared(weighted)
        replica = tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group)
        ring = self._rings[int(replica) % len(self._rings)]
        row = tf.stack([*(weighted or tf.unstack(ring[-1, :2])), ring[-1, 2] + 1])
        ring.assign(tf.concat([ring[1:], row[None]], 0))
        return logs

    def run(self, *args: Any) -> Execution:
        count = batches_per_call(self._model)
        logs = dict(self._execute(*args))
        if self._size > 1 and not self._library.is_keras_2:  # Keras has just waited for the device
            before, self._counted = self._counted, int(self._rings[0][-1, 2])
            count = self._counted - before
        if self._is_loss_hidden:
            return Execution(logs, logs, count, None)
        totals = tf.add_n(self._rings)[-count:]
        losses = tf.math.divide_no_nan(totals[:, 0], totals[:, 1])
        return Execution(logs, logs, count, losses if count > 1 else losses[0])

    def _shared(self, weighted: Any) -> Any:
        """Return the weighted loss and the weight to store. A subclass sums them over workers."""
        return weighted


class WorkersTap(ReplicasTap):
    """A tap that averages the loss over all workers' replicas. Every worker must have one."""

    def _shared(self, weighted: Any) -> Any:
        context = tf.distribute.get_replica_context()
        return tf.unstack(context.all_reduce("SUM", tf.stack(weighted)), 2)
