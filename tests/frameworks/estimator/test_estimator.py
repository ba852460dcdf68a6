import pytest
import tensorflow as tf

import stepsignal as ss
from helpers import ROOT, Stages, check_demo, check_length_limit, run_script
from stepsignal.adapters.ascend import NPUOutputTensorHook
from stepsignal.adapters.tensorflow import TrackerHook
from tf_model import ones, quartering, v1


def estimator(folder, spec_hooks=(), **config):
    def model_fn(features, mode):
        weight = v1.get_variable("weight", initializer=tf.constant(1.0, tf.float64))
        output = tf.multiply(weight, features, name="output")
        if mode == "infer":
            return tf.estimator.EstimatorSpec(mode, output[None], prediction_hooks=spec_hooks)
        part = tf.square(output) / 2
        v1.losses.add_loss(part)  # only a part of the loss, so not the one to record
        loss = part + part
        with tf.control_dependencies([loss]):
            optimizer = v1.train.GradientDescentOptimizer(0.25)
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


def counting():
    return tf.data.Dataset.range(1, 4).map(lambda number: tf.cast(number, tf.float64))


@pytest.mark.parametrize("in_spec", [False, True])
def test_train_evaluate_and_predict_with_one_hook(in_spec, tmp_path):
    history = ss.History()
    hook = TrackerHook(ss.Tracker([history]))
    model, hooks = estimator(tmp_path, [hook] * in_spec), [hook] * (not in_spec)
    model.train(lambda: ones(2), hooks)
    model.train(lambda: ones(-1), hooks, steps=1)
    results = model.evaluate(counting, hooks=hooks)
    assert len(list(model.predict(counting, hooks=hooks))) == 3
    assert history.window()["loss"].tolist() == quartering(1, 3)
    assert history.window("eval")["loss"].tolist() == [1 / 64, 4 / 64, 9 / 64]
    assert history.window("report")["eval/loss"].tolist() == [pytest.approx(results["loss"])]
    assert history.window("predict").steps.tolist() == [3, 3, 3]


@pytest.mark.parametrize("share_hook", [False, True])
def test_train_and_evaluate_gives_each_evaluation_its_true_step(share_hook, tmp_path):
    stages, path = Stages(), tmp_path / "run.jsonl"
    tracker = ss.Tracker([stages, ss.JsonLines(path)])
    hook = TrackerHook(tracker)
    tf.estimator.train_and_evaluate(
        estimator(tmp_path, save_checkpoints_steps=4),
        tf.estimator.TrainSpec(lambda: ones(-1), max_steps=10, hooks=[hook]),
        tf.estimator.EvalSpec(
            lambda: ones(1), hooks=[hook if share_hook else TrackerHook(tracker)], throttle_secs=0
        ),
    )
    assert ss.read_run(path).steps.tolist() == list(range(1, 11))
    assert ss.read_run(path)["loss"].tolist() == quartering(1, 10)
    evaluations = ss.read_run(path, "eval")
    assert evaluations.steps.tolist() == [4, 8, 10]
    assert evaluations["loss"].tolist() == [0.25**4, 0.25**8, 0.25**10]
    assert stages.seen.count("enter") == 1


def test_a_stop_ends_training_and_is_checkpointed(tmp_path):
    stop = ss.when(ss.At(5))(lambda tracker: tracker.request_stop("five"))
    model = estimator(tmp_path).train(lambda: ones(100), [TrackerHook(ss.Tracker([stop]))])
    assert model.get_variable_value("global_step") == 5


def test_an_abandoned_prediction_is_delivered(tmp_path):
    history, calls = ss.History(), []
    hooks = [
        TrackerHook(ss.Tracker([history]), ["output"]),
        NPUOutputTensorHook(["output:0"], output_fn=calls.append),
    ]
    predictions = estimator(tmp_path).predict(counting, hooks=hooks)
    assert [next(predictions), next(predictions)] == [1, 2]
    predictions.close()
    assert history.window("predict")["output"].tolist() == [1, 2]
    assert calls == [[{"output:0": 1}, {"output:0": 2}]]


def test_the_ascend_hook_keeps_training_and_evaluation_apart(tmp_path):
    calls = []
    hook = NPUOutputTensorHook({"x": "output:0"}, output_fn=calls.append, output_every_n_steps=3)
    tf.estimator.train_and_evaluate(
        estimator(tmp_path, save_checkpoints_steps=2),
        tf.estimator.TrainSpec(lambda: ones(-1), max_steps=2, hooks=[hook]),
        tf.estimator.EvalSpec(lambda: ones(1), hooks=[hook], throttle_secs=0),
    )
    assert calls == [[{"x": 0.25}], [{"x": 1}, {"x": 0.5}]]


def test_the_example_learns(tmp_path):
    check_demo("estimator", tmp_path)


def test_the_length_limit_grows_across_a_restart(tmp_path):
    result = run_script(ROOT / "examples" / "curriculum_estimator.py", tmp_path)
    assert result.returncode == 0, result.stderr
    check_length_limit(tmp_path / "runs" / "curriculum-exact.jsonl")
    check_length_limit(tmp_path / "runs" / "curriculum-live.jsonl", exact=False)
