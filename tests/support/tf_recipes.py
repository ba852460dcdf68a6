"""The contract's job as a graph, for sessions and for Estimator."""

import tensorflow as tf

from tf_model import v1, with_loss_scale


def dtype_of(job):
    """The loss scaler takes no doubles, and the first release's snapshots have them."""
    return tf.float32 if job.recipe == "skipped update" else tf.float64


def variable(name, value, dtype=tf.float64, **options):
    initial = tf.constant(value, dtype)
    return v1.get_variable(name, initializer=initial, use_resource=True, **options)


def batches_of(job, done):
    """Those of the step that follows ``done`` others."""
    if job.recipe != "accumulation":
        return [job.batch_of(done + 1)]
    first = 2 * (done % len(job.batches))
    return job.micro_batches[first : first + 2]


class Recipe:
    """``runs`` are the ops to run for one batch ``x``, in turn."""

    def __init__(self, job, x):
        self.step, self.weight = (
            v1.train.get_or_create_global_step(),
            variable("weight", 1.0, x.dtype),
        )
        lr = variable("lr", job.lr, trainable=False)
        if job.recipe == "own schedule":
            lr = v1.train.exponential_decay(lr, self.step, len(job.batches), 0.5, staircase=True)
        self.optimizer = v1.train.MomentumOptimizer(lr, job.momentum)
        if job.recipe == "skipped update":
            self.optimizer = with_loss_scale(self.optimizer)
        self.loss = tf.square(self.weight * x, name="loss")
        build = {
            "accumulation": self.accumulating,
            "two optimizers": self.with_second_optimizer,
            "two passes": self.in_two_passes,
        }.get(job.recipe, self.plain)
        with tf.control_dependencies([self.loss]):
            self.runs = build(x)

    def plain(self, x):
        return [self.optimizer.minimize(self.loss, self.step, [self.weight])]

    def accumulating(self, x):
        with tf.control_dependencies(None):
            total, count = (variable(name, 0, trainable=False) for name in ("total", "count"))
        summed = total.assign_add(tf.gradients(self.loss / 2, self.weight)[0])

        def apply():
            update = self.optimizer.apply_gradients([(summed, self.weight)], self.step)
            with tf.control_dependencies([update]):
                return tf.group(total.assign(0))

        with tf.control_dependencies([summed]):
            return [tf.cond(tf.equal(count.assign_add(1) % 2, 0), apply, tf.no_op)]

    def with_second_optimizer(self, x):
        with tf.control_dependencies(None):
            other = variable("other", 1.0)
            self.other_loss = tf.square(other * x)
        with tf.control_dependencies(None), tf.control_dependencies([self.other_loss]):
            first = self.optimizer.minimize(self.other_loss, var_list=[other])
        return [first, *self.plain(x)]

    def in_two_passes(self, x):
        elsewhere = tf.square((2 * self.weight) * x)
        gradient = tf.gradients(elsewhere, self.weight)[0] / 4
        return [self.optimizer.apply_gradients([(gradient, self.weight)], self.step)]
