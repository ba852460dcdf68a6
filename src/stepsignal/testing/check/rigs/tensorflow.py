from __future__ import annotations

from typing import Any, Callable

import numpy as np
import tensorflow as tf

from stepsignal.adapters.tensorflow import TensorFlowControls
from stepsignal.controls import Controls
from stepsignal.testing.check.rig import Rig


class TensorFlowRig(Rig):
    framework = f"TensorFlow {tf.__version__}"

    def __init__(self, device: str | None) -> None:
        if not tf.executing_eagerly():
            raise ValueError("the check needs TensorFlow 2, and does not cover sessions")
        tf.config.set_soft_device_placement(False)  # or a missing device would pass as the CPU
        self._device = device or tf.config.list_logical_devices()[-1].name
        self.device_name = self.put(np.zeros(1, np.float32)).device

    def put(self, array: Any) -> Any:
        with tf.device(self._device):
            return tf.identity(array)

    def variable(self, array: Any) -> Any:
        with tf.device(self._device):
            return tf.Variable(array)

    def overwrite(self, variable: Any) -> Any:
        variable.assign_add(tf.ones_like(variable))
        return variable

    def work(self, width: int) -> Callable[[], Any]:
        matrix = self.put(np.full((width, width), 1 / width, np.float32))

        def step() -> Any:
            with tf.device(self._device):
                return tf.reduce_mean(matrix @ matrix @ matrix)

        return step

    def seeded(self, seed: int) -> tuple[Controls, Callable[[], Any]]:
        with tf.device(self._device):
            generator = tf.random.Generator.from_seed(seed)
            model = tf.Module()
            model.weight = tf.Variable(0.0)
        return TensorFlowControls(model=model, generator=generator), lambda: generator.uniform(())


make = TensorFlowRig
