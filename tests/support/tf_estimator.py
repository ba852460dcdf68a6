"""The model of tf_model.py as an Estimator, with the metric "output"."""

import tensorflow as tf

from tf_model import v1


def estimator(folder, spec_hooks=(), **config):
    def model_fn(features, mode):
        weight = v1.get_variable("weight", initializer=tf.constant(1.0, tf.float64))
        output = tf.multiply(weight, features, name="output")
        if mode == "infer":
            return tf.estimator.EstimatorSpec(mode, output[None], prediction_hooks=spec_hooks)
        lr = v1.get_variable("lr", initializer=tf.constant(0.25, tf.float64), trainable=False)
        part = tf.square(output) / 2
        v1.losses.add_loss(part)  # only a part of the loss, so not the one to record
        loss = part + part
        with tf.control_dependencies([loss]):
            optimizer = v1.train.GradientDescentOptimizer(lr)
            train_op = optimizer.minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(
            mode,
            loss=loss,
            train_op=train_op,
            eval_metric_ops={"output": v1.metrics.mean(output)},
            training_hooks=spec_hooks,
            evaluation_hooks=spec_hooks,
        )

    return tf.estimator.Estimator(model_fn, str(folder), tf.estimator.RunConfig(**config))
