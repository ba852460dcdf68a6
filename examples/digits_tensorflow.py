"""Softmax regression on handwritten digits, in a monitored session."""

import tensorflow.compat.v1 as tf

import shared
import stepsignal as ss
from stepsignal.adapters.tensorflow import TrackerHook

FOLDER = "runs/digits-tensorflow"

tf.disable_eager_execution()
train, validation = shared.load_data()
loader = shared.batches(*train)

inputs = (tf.placeholder(tf.float32, [None, 64]), tf.placeholder(tf.int32, [None]))
images, labels = inputs
scores = images @ tf.Variable(tf.zeros([64, 10])) + tf.Variable(tf.zeros([10]))
loss = tf.losses.sparse_softmax_cross_entropy(labels, scores)
correct = tf.equal(tf.argmax(scores, axis=1, output_type=tf.int32), labels)
accuracy = tf.reduce_mean(tf.cast(correct, tf.float32))
optimizer = tf.train.GradientDescentOptimizer(0.5)
train_op = optimizer.minimize(loss, tf.train.get_or_create_global_step())

tracker = ss.Tracker(ss.defaults(FOLDER))
with tf.train.MonitoredTrainingSession(hooks=[TrackerHook(tracker)]) as session:
    for _ in tracker.epochs(shared.EPOCHS):
        for batch in tracker.steps(loader):
            session.run(train_op, {inputs: batch})
        tracker.report({"eval/accuracy": session.run(accuracy, {inputs: validation})})

shared.summarize(FOLDER)
