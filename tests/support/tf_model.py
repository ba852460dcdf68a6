"""One weight with the loss w**2, which each step halves: the losses are 1, 1/4, 1/16..."""

import tensorflow as tf

v1 = tf.compat.v1


def quartering(first, last):
    return [0.25 ** (step - 1) for step in range(first, last + 1)]


class Model:
    def __init__(self, resource=True):
        self.step = v1.get_variable(
            "global_step",
            initializer=tf.constant(0, tf.int64),
            trainable=False,
            use_resource=resource,
            collections=[v1.GraphKeys.GLOBAL_VARIABLES, v1.GraphKeys.GLOBAL_STEP],
        )
        self.weight = v1.get_variable(
            "weight", initializer=tf.constant(1.0, tf.float64), use_resource=resource
        )

    def build(self, scale=1.0, count=True):
        with tf.control_dependencies([scale] if tf.is_tensor(scale) else []):
            self.loss = tf.square(self.weight.read_value() * scale, name="loss")
        with tf.control_dependencies([self.loss]):
            optimizer = v1.train.GradientDescentOptimizer(0.25)
            self.train_op = optimizer.minimize(self.loss, self.step if count else None)
        return self

    def loop(self, iterations, outfeed=None, next_scale=lambda: 1.0, name="loss"):
        """Return an op that trains several steps on the device, and the last one's loss."""

        def body(done, _):
            with tf.control_dependencies([done]):
                self.build(next_scale())
            with tf.control_dependencies([self.train_op]):
                finished = outfeed.write({name: self.loss}) if outfeed else tf.no_op()
            with tf.control_dependencies([finished]):
                return done + 1, tf.identity(self.loss)

        start = [0, tf.constant(0.0, tf.float64)]
        return tf.while_loop(lambda done, _: done < iterations, body, start, parallel_iterations=1)


def with_loss_scale(optimizer):
    module = getattr(v1, "mixed_precision", v1.train.experimental)
    return module.MixedPrecisionLossScaleOptimizer(optimizer, "dynamic")


def ones(count):
    return tf.data.Dataset.from_tensors(tf.constant(1.0, tf.float64)).repeat(count)


def next_of(dataset):
    return v1.data.make_one_shot_iterator(dataset).get_next


def session(*hooks, **options):
    return v1.train.MonitoredTrainingSession(hooks=list(hooks), **options)


def run(fetches, times, *hooks, **options):
    with session(*hooks, **options) as monitored:
        for _ in range(times):
            if not monitored.should_stop():
                monitored.run(fetches)
