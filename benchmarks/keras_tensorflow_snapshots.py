"""The loop's wait for a snapshot of 400 MB, and how much its write slows the steps meanwhile.

Give "keras" (on the backend in KERAS_BACKEND), "session" or "eager".
"""

import sys
import tempfile
from statistics import mean
from time import perf_counter, sleep

import numpy as np

import stepsignal as ss
from harness import measure, print_ratio, spread

LAYERS, WIDTH = 8, 2048  # with Adam's two moments, that is 403 MB


def keras_parts(keras):
    layers = [keras.layers.Dense(WIDTH, kernel_initializer="ones") for _ in range(LAYERS)]
    model, optimizer = keras.Sequential([keras.Input((WIDTH,)), *layers]), keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    return model, optimizer


def keras_controls():
    import keras

    from stepsignal.adapters.keras.controls import controls_of

    model, optimizer = keras_parts(keras)
    model.compile(optimizer, "mse")
    return controls_of(model)


def eager_controls():
    import tensorflow as tf

    from stepsignal.adapters.tensorflow import TensorFlowControls

    model, optimizer = keras_parts(tf.keras)
    return TensorFlowControls(model=model, optimizer=optimizer)


def session_controls():
    import tensorflow.compat.v1 as tf

    from stepsignal.adapters.tensorflow import SessionControls

    with tf.Graph().as_default():
        weights = [tf.Variable(tf.ones([WIDTH, WIDTH])) for _ in range(LAYERS)]
        tf.train.AdamOptimizer().minimize(tf.reduce_sum(tf.add_n(weights)))
        session = tf.Session()
        session.run(tf.global_variables_initializer())
    return SessionControls(session)


class WhenTold(ss.Trigger):
    is_due = False

    def after_step(self, tracker, previous_step):
        is_due, self.is_due = self.is_due, False
        return is_due


class Run(ss.Callback):
    """A loop whose steps wait 5 ms for a device, and which saves when it is told to."""

    def __init__(self, path, controls, background):
        self.trigger, self.is_writing = WhenTold(), False
        self.slowdowns, self.longest_steps = [], []
        snapshot = ss.Snapshot(path, self.trigger, background=background)
        self.tracker = ss.Tracker([snapshot, self], controls=controls)

    def on_snapshot(self, tracker, path):
        self.is_writing = False

    def step(self, device_seconds=0.005):
        start = perf_counter()
        sleep(device_seconds)
        self.tracker.record(loss=1.0)
        return perf_counter() - start

    def save(self):
        usual = mean(self.step() for _ in range(40))
        self.trigger.is_due = self.is_writing = True
        wait, meanwhile = self.step(0), []
        while self.is_writing:
            meanwhile.append(self.step())
        if meanwhile:
            self.slowdowns.append(mean(meanwhile) / usual)
            self.longest_steps.append(max(meanwhile) * 1000)
        return wait


def bare_copy():
    for target, source in zip(targets, sources):
        np.copyto(target, source)


controls = globals()[f"{sys.argv[1]}_controls"]()
sources, targets = np.ones([2, 3 * LAYERS, WIDTH, WIDTH], np.float32)
with tempfile.TemporaryDirectory() as folder:
    default, in_loop = Run(f"{folder}/a", controls, None), Run(f"{folder}/b", controls, False)
    with default.tracker, in_loop.tracker:
        cases = {"default": default.save, "background=False": in_loop.save}
        times = measure({**cases, "a bare copy": bare_copy}, repeats=5)
for name, seconds in times.items():
    print(f"  {name}: {spread(seconds, 3)} s")
print(f"  the longest step during a write: {spread(default.longest_steps[1:], 0)} ms")
print_ratio("the wait / a bare copy", times["default"], times["a bare copy"], at_most=2)
print_ratio("background=False / the wait", times["background=False"], times["default"], at_least=2)
print_ratio("steps during a write / others", default.slowdowns[1:], [1] * 5, at_most=1.1)
