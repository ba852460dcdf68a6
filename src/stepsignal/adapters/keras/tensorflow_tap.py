"""The tap for Keras 2, and for Keras 3 on TensorFlow."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from stepsignal.adapters.keras.data import batches_per_call
from stepsignal.adapters.keras.taps import LOSS, Execution, Tap


class TensorFlowTap(Tap):
    """A tap that passes the losses through variables if a call runs several steps.

    Keras's loop on TensorFlow returns only the last step's logs.
    """

    def _prepare(self, building: ExitStack) -> None:
        self._is_loss_hidden = False
        if self._size > 1:
            with self._library.scope_of(self._model):
                mean = tf.VariableAggregation.MEAN
                self._ring = tf.Variable(tf.zeros([self._size], "float64"), False, aggregation=mean)
                self._count = tf.Variable(0.0, False, aggregation=mean)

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

    def _step(self, original: Any, *args: Any) -> Any:
        if self._size == 1:
            return super()._step(original, *args)
        logs, loss = self._call(original, *args)
        self._is_loss_hidden = loss is None
        if not self._library.is_keras_2:
            self._count.assign_add(1.0)
        if loss is not None:
            self._ring.assign(tf.concat([self._ring[1:], tf.cast(loss, "float64")[None]], 0))
        return logs

    def run(self, *args: Any) -> Execution:
        if self._size == 1:
            logs = dict(self._execute(*args))
            return Execution(logs, logs, 1, logs.pop(LOSS, None))
        count = batches_per_call(self._model)
        logs = dict(self._execute(*args))
        if not self._library.is_keras_2:
            count = int(self._count.numpy())  # Keras has just waited to learn whether any step ran
            self._count.assign(0.0)
        losses = self._ring[-count:] if count > 1 else self._ring[-1]
        return Execution(logs, logs, count, None if self._is_loss_hidden else losses)


def _widened(values: Any) -> Any:
    tensor = tf.convert_to_tensor(values)
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)
