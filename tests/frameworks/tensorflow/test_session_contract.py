import tensorflow as tf

from public_api import check_api
from released import ReleasedSample
from resuming import Resuming
from stepsignal.adapters.tensorflow import TrackerHook
from stepsignal.testing import AdapterContract
from tf_model import Model, session, v1


class TestSession(AdapterContract, ReleasedSample, Resuming):
    sample = "tensorflow"
    counts_batches = False

    def train(self, tracker, job):
        size = len(job.batches)
        hook = TrackerHook(tracker, steps_per_epoch=size)
        with tf.Graph().as_default():
            model, x = Model(), v1.placeholder(tf.float64, [])
            lr = v1.get_variable("lr", initializer=tf.constant(job.lr, tf.float64), trainable=False)
            loss = tf.square(model.weight * x, name="loss")
            with tf.control_dependencies([loss]):
                train_op = v1.train.MomentumOptimizer(lr, job.momentum).minimize(loss, model.step)
            with session(hook, checkpoint_dir=str(job.folder / "checkpoints")) as monitored:
                if tracker.step > tracker.epoch * size and tracker.step % size == 0:
                    self.evaluate(hook, job, monitored.run(model.weight))  # resumed before it
                while not monitored.should_stop() and tracker.step < job.epochs * size:
                    job.before_step()
                    monitored.run(train_op, {x: job.batches[tracker.step % size]})
                    if job.validation and tracker.step % size == 0:
                        self.evaluate(hook, job, monitored.run(model.weight))

    def evaluate(self, hook, job, weight):
        with tf.Graph().as_default():
            v1.add_to_collection(v1.GraphKeys.EVAL_STEP, tf.constant(0))
            x = v1.placeholder(tf.float64, [])
            loss = tf.square(weight * x, name="loss")
            with v1.train.MonitoredSession(hooks=[hook]) as monitored:
                for batch in job.validation:
                    monitored.run(loss, {x: batch})


def test_the_public_signatures_stand():
    check_api("stepsignal.adapters.tensorflow")
    check_api("stepsignal.adapters.ascend")
