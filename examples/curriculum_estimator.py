"""A filter that admits longer sequences as the step grows, with a restart in the middle.

Needs Estimator: TensorFlow 1.15 to 2.15.
"""

import tempfile

import tensorflow.compat.v1 as tf

import stepsignal as ss
from stepsignal.adapters.tensorflow import TrackerHook, curriculum, step_tensor

BATCH_SIZE = 8


def sequences():
    return tf.data.Dataset.range(1, 21).map(lambda length: tf.ones([length]))


def fits(sequence, step):
    return tf.size(sequence, out_type=tf.int64) <= 2 + step // 10


def live(progress):
    kept = sequences().repeat().filter(lambda sequence: fits(sequence, step_tensor(progress)))
    return kept.padded_batch(BATCH_SIZE, [None])


def exact(progress):
    start = tf.train.get_global_step()
    kept = curriculum(sequences(), fits, batch_size=BATCH_SIZE, start_step=start)
    return kept.padded_batch(BATCH_SIZE, [None]).prefetch(100)


def model_fn(features, mode):
    tf.identity(tf.shape(features)[1], name="longest")
    loss = tf.reduce_mean(tf.square(features * tf.get_variable("weight", []) - features))
    train_op = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def train(pipeline, folder, until):
    """Everything is made anew, as after a restart."""
    progress = ss.LiveProgress()
    tracker = ss.Tracker([progress, ss.JsonLines(f"runs/curriculum-{pipeline.__name__}.jsonl")])
    estimator = tf.estimator.Estimator(model_fn, folder)
    estimator.train(lambda: pipeline(progress), [TrackerHook(tracker, ["longest"])], None, until)


for pipeline in (live, exact):
    with tempfile.TemporaryDirectory() as folder:
        train(pipeline, folder, until=50)
        train(pipeline, folder, until=100)
    longest = ss.read_run(f"runs/curriculum-{pipeline.__name__}.jsonl")["longest"]
    print(f"{pipeline.__name__}: longest in each ten steps", longest.reshape(10, 10).max(axis=1))
