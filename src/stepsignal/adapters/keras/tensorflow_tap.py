"""The taps for Keras 2, and for Keras 3 on TensorFlow."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

import tensorflow as tf

from stepsignal.adapters.keras.library import Library, batches_per_call
from stepsignal.adapters.keras.taps import LOSS, Execution, Tap


class TensorFlowTap(Tap):
    """The tap for one step on one replica, whose loss leaves among its logs."""

    def _tapped(self, original: Any) -> Any:
        """Return the step with the tap around it.

        The losses cannot leave a user's ``tf.function``, so a ``tf.function`` of ours replaces it.
        """
        if hasattr(original, "python_function"):
            return tf.function(super()._tapped(original.python_function), reduce_retracing=True)
        return super()._tapped(original)

    def _noted(self, values: Any, weight: Any) -> Any:
        return values, weight, tf.compat.v1.get_default_graph()

    def _loss_among(self, seen: list[Any], batch: Any) -> Any:
        """Return the mean of the step's losses if each covers only a part of the batch.

        Otherwise return the first, since later ones are at other weights, as under SAM.
        """
        if any(graph is not tf.compat.v1.get_default_graph() for _, _, graph in seen):
            return None  # a loss inside a traced loop or branch cannot be used outside it
        losses = [tf.reduce_mean(_widened(values)) for values, _, _ in seen]
        sizes = [size for _, size, _ in seen if size is not None]
        inputs = [part for part in tf.nest.flatten(batch) if isinstance(part, tf.Tensor)]
        if len(seen) == 1 or len(sizes) < len(seen) or not inputs:
            return losses[0]
        sizes = [tf.cast(tf.reduce_sum(size), losses[0].dtype) for size in sizes]
        mean = tf.add_n([loss * size for loss, size in zip(losses, sizes)]) / tf.add_n(sizes)
        return tf.where(sizes[0] < tf.cast(tf.shape(inputs[0])[0], mean.dtype), mean, losses[0])

    def run(self, *args: Any) -> Execution:
        logs = dict(self._execute(*args))
        return Execution(logs, logs, 1, logs.pop(LOSS, None))


def _widened(values: Any) -> Any:
    tensor = tf.convert_to_tensor(values)
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


class RingTap(TensorFlowTap):
    """The tap for several steps in a call, or several replicas. Keras gives the logs of only one.

    The losses pass through a variable on each device, and are weighted by their batch sizes.
    """

    def _prepare(self, building: ExitStack) -> None:
        self._thread = threading.local()  # each replica is traced in a thread of its own
        self._is_loss_hidden, self._counted, devices = False, 0, [None]
        with suppress(RuntimeError):  # the default strategy names no devices
            devices = self._model.distribute_strategy.extended.worker_devices
        with ThreadPoolExecutor(1) as outside:  # a new thread is in no strategy's scope
            self._rings = list(outside.map(self._new_ring, devices))
        self._read = tf.function(self._latest_losses, autograph=False)

    def _new_ring(self, device: str | None) -> Any:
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
            before, self._counted = self._counted, int(self._rings[0].numpy()[-1, 2])
            count = self._counted - before
        return Execution(logs, logs, count, None if self._is_loss_hidden else self._read(count))

    def _latest_losses(self, count: int) -> Any:
        totals = tf.add_n(self._rings)[-count:]
        losses = tf.math.divide_no_nan(totals[:, 0], totals[:, 1])
        return losses if count > 1 else losses[0]

    def _shared(self, weighted: Any) -> Any:
        """Return the weighted loss and the weight to store. A subclass sums them over workers."""
        return weighted


class WorkersTap(RingTap):
    """A tap that averages the loss over all workers' replicas. Every worker must have one."""

    def _shared(self, weighted: Any) -> Any:
        context = tf.distribute.get_replica_context()
        return tf.unstack(context.all_reduce("SUM", tf.stack(weighted)), 2)


def tap_for(library: Library, model: Any, is_on_all_workers: bool) -> type[Tap]:
    """Return the class of tap for this model, or raise if its losses cannot be tracked."""
    if library.is_keras_2 and model.autotune_steps_per_execution:
        raise ValueError("steps_per_execution='auto' cannot be tracked; give it a number")
    strategy = model.distribute_strategy
    names = {base.__name__ for base in type(strategy).__mro__}
    if strategy.num_replicas_in_sync > 1:
        if names & {"MirroredStrategy", "CollectiveAllReduceStrategy"}:
            return WorkersTap if is_on_all_workers else RingTap
        if strategy.extended.worker_devices[1:]:
            raise ValueError(
                f"{type(strategy).__name__} runs several replicas in this process, whose losses "
                "cannot be tracked; use MirroredStrategy, one device, or your own loop"
            )
    return RingTap if batches_per_call(model) > 1 else TensorFlowTap
