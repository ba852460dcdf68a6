"""Softmax regression on handwritten digits with an Estimator: TensorFlow 1.15 to 2.15."""

import tempfile

import tensorflow.compat.v1 as tf

import shared
import stepsignal as ss
from stepsignal.adapters.tensorflow import TrackerHook

FOLDER = "runs/digits-estimator"


def model_fn(features, labels, mode):
    weights = tf.get_variable("weights", initializer=tf.zeros([64, 10]))
    scores = features @ weights + tf.get_variable("bias", initializer=tf.zeros([10]))
    loss = tf.losses.sparse_softmax_cross_entropy(labels, scores)
    train_op = tf.train.GradientDescentOptimizer(0.5).minimize(loss, tf.train.get_global_step())
    metrics = {"accuracy": tf.metrics.accuracy(labels, tf.argmax(scores, axis=1))}
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, eval_metric_ops=metrics)


def input_fn(data):
    return lambda: tf.data.Dataset.from_tensor_slices(data).batch(shared.BATCH_SIZE)


train, validation = shared.load_data()
total_steps = shared.EPOCHS * len(shared.batches(*train))
tracker = ss.Tracker(ss.defaults(FOLDER), total_steps=total_steps)
hook = TrackerHook(tracker)

with tempfile.TemporaryDirectory() as folder, tracker:  # one run around all of the sessions
    estimator = tf.estimator.Estimator(model_fn, folder)
    for _ in tracker.epochs(shared.EPOCHS):
        estimator.train(input_fn(train), hooks=[hook])
        estimator.evaluate(input_fn(validation), hooks=[hook])  # reports eval/accuracy

shared.summarize(FOLDER)
