"""A session step with TrackerHook, beside one with TensorFlow's own LoggingTensorHook."""

import logging
from time import perf_counter

import tensorflow.compat.v1 as tf

import stepsignal as ss
from harness import measure, print_ratio, print_times
from stepsignal.adapters.tensorflow import TrackerHook

STEPS = 200

tf.disable_eager_execution()
tf.get_logger().setLevel(logging.ERROR)
loss = tf.reduce_mean(tf.square(tf.ones([8, 16]) @ tf.Variable(tf.ones([16, 1]))))
train_op = tf.train.GradientDescentOptimizer(1e-4).minimize(loss, tf.train.create_global_step())


def train(hook):
    with tf.train.MonitoredSession(hooks=[hook]) as session:
        session.run(train_op)  # the first run compiles
        start = perf_counter()
        for _ in range(STEPS):
            if not session.should_stop():
                session.run(train_op)
        return perf_counter() - start


times = measure(
    {
        "TrackerHook": lambda: train(TrackerHook(ss.Tracker([ss.History()]), {"loss": loss})),
        "LoggingTensorHook": lambda: train(tf.train.LoggingTensorHook({"loss": loss}, 1)),
    },
    repeats=101,
)
print_times(times, STEPS)
print_ratio("TrackerHook / LoggingTensorHook", *times.values(), at_most=1.1)
