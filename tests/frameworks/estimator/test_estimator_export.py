import pytest
import tensorflow.compat.v1 as tf

import stepsignal as ss
from page_recipes import run_recipe
from stepsignal.adapters.tensorflow import TrackerHook


def model_fn(features, mode):
    """Each step adds 1 to the weight, and the best weight is 2."""
    weight = tf.get_variable("weight", initializer=0.0)
    y = weight * features["x"]
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"y": y})
    update = tf.train.GradientDescentOptimizer(1.0).minimize(-weight, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=tf.square(y - 2), train_op=update)


def input_fn():
    return {"x": tf.constant(1.0)}


def serving_input_fn():
    inputs = {"x": tf.placeholder(tf.float32, [None])}
    return tf.estimator.export.ServingInputReceiver(inputs, inputs)


def test_the_recipe_exports_the_best_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    estimator = tf.estimator.Estimator(model_fn, "model_dir")
    with ss.Tracker(ss.defaults("runs/a", best="eval/loss")) as tracker:
        hooks = [TrackerHook(tracker)]
        for steps in (2, 1):
            estimator.train(input_fn, hooks, steps=steps)
            estimator.evaluate(input_fn, steps=1, hooks=hooks)
    assert estimator.get_variable_value("weight") == 3

    names = {"estimator": estimator, "serving_input_fn": serving_input_fn}
    run_recipe("tensorflow", "Estimators", folder="runs/a", **names)
    (exported,) = (tmp_path / "exported").iterdir()
    with tf.Graph().as_default(), tf.Session() as session:
        served = tf.saved_model.load(session, ["serve"], str(exported)).signature_def
        inputs, outputs = served["serving_default"].inputs, served["serving_default"].outputs
        assert session.run(outputs["y"].name, {inputs["x"].name: [1, 5]}) == pytest.approx([2, 10])
