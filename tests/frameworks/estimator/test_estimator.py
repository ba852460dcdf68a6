import inspect
import json
import math

import numpy as np
import pytest
import tensorflow as tf

import stepsignal as ss
from helpers import ROOT, Stages, check_demo, check_length_limit, check_page, run_script
from stepsignal.adapters.ascend import NPUOutputTensorHook, TellMeStepOrLossHook
from stepsignal.adapters.tensorflow import TrackerHook
from tf_estimator import estimator
from tf_model import ones, quartering, v1
from tf_private import ESTIMATOR_ARGUMENTS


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
    reports = ss.read_run(path, "report")
    assert reports["eval/output"].tolist() == [0.5**4, 0.5**8, 0.5**10]
    assert reports["eval/loss"].tolist() == evaluations["loss"].tolist()
    steps = [row["step"] for row in map(json.loads, path.read_text().splitlines())]
    assert steps == [1, 2, 3, 4, 4, 4, 5, 6, 7, 8, 8, 8, 9, 10, 10, 10]


def test_the_row_of_a_nan_loss_comes_before_the_estimators_error(tmp_path):
    history, calls = ss.History(), []
    hooks = [TrackerHook(ss.Tracker([history])), NPUOutputTensorHook(["loss"], None, calls.extend)]
    with pytest.raises(v1.train.NanLossDuringTrainingError):
        estimator(tmp_path, hooks).train(
            lambda: tf.data.Dataset.from_tensor_slices(np.array([1, math.nan, 1]))
        )
    assert history.window().steps.tolist() == [1, 2]
    for losses in (history.window()["loss"], [row["loss"] for row in calls]):
        np.testing.assert_equal(losses, [1, math.nan])


def test_the_name_loss_means_the_estimators_loss(tmp_path, signal_variables):
    history = ss.History()
    hooks = [TrackerHook(ss.Tracker([history]), ["loss"]), TellMeStepOrLossHook(loss="loss:0")]
    model = estimator(tmp_path).train(lambda: ones(2), hooks)
    assert history.window()["loss"].tolist() == [1, 1 / 4]
    assert signal_variables()["LOSS_NOW"] == "0.25"
    model.evaluate(lambda: ones(1), hooks=hooks)
    assert history.window("eval")["loss"].tolist() == [1 / 16]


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


def test_only_public_arguments_are_read_from_the_stack():
    assert {*ESTIMATOR_ARGUMENTS} <= {
        *inspect.signature(tf.estimator.Estimator.evaluate).parameters
    }


def test_the_example_learns(tmp_path):
    check_demo("estimator", tmp_path)


def test_the_recipe_agrees_with_the_estimators_own_numbers(tmp_path):
    def start(*arguments):
        script = ROOT / "examples" / "train_and_evaluate.py"
        return run_script(script, tmp_path, *arguments)

    folder = tmp_path / "runs" / "train-and-evaluate"
    assert "as asked" in start("--crash-at", 200).stderr
    result = start()
    assert result.returncode == 0, result.stderr

    steps, reports = (ss.read_run(folder / "run.jsonl", phase) for phase in ("train", "report"))
    last = tf.train.load_variable(str(folder / "model"), "global_step")
    assert steps.steps.tolist() == list(range(1, last + 1))
    assert reports.steps.tolist() == list(range(45, last + 1, 45))
    logged = scalars_in(folder / "model", "loss")
    assert len(logged) > last / 10
    assert [steps["loss"][step - 1] for step in logged] == pytest.approx(list(logged.values()))
    for name in ("accuracy", "loss"):
        scores = scalars_in(folder / "model" / "eval", name)
        assert dict(zip(reports.steps.tolist(), reports[f"eval/{name}"])) == pytest.approx(scores)

    accuracy = reports["eval/accuracy"]
    best = int(accuracy.argmax())
    assert len(accuracy) == best + 1 + 4  # the patience
    assert accuracy[best] > 0.9
    final, kept = (
        tf.train.load_variable(str(folder / one), "scores") for one in ("model", "best/model.ckpt")
    )
    assert np.array_equal(final, kept)
    assert f"accuracy {accuracy[best]:.4f} from step {reports.steps[best]}" in result.stdout
    assert f"STEP_NOW={last} " in result.stdout
    handed_out = dict(np.loadtxt(str(folder / "npu-losses.txt")))
    assert handed_out == pytest.approx(dict(zip(steps.steps.tolist(), steps["loss"])))


def scalars_in(folder, tag):
    """By step, from TensorBoard's files. A step that was trained again has its later value."""
    paths = sorted(folder.glob("events.*"))
    events = (one for path in paths for one in v1.train.summary_iterator(str(path)))
    return {
        event.step: value.simple_value
        for event in events
        for value in event.summary.value
        if value.tag == tag
    }


def test_the_length_limit_grows_across_a_restart(tmp_path):
    result = run_script(ROOT / "examples" / "curriculum_estimator.py", tmp_path)
    assert result.returncode == 0, result.stderr
    check_length_limit(tmp_path / "runs" / "curriculum-exact.jsonl")
    check_length_limit(tmp_path / "runs" / "curriculum-live.jsonl", exact=False)


def test_the_example_in_the_manual(tmp_path):
    check_page("docs/tensorflow.md", tmp_path, "Estimators", estimator=20)
    assert (tmp_path / "runs/estimator/best/snapshot.json").is_file()
