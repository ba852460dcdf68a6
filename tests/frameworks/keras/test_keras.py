"""The callback's own cases. They run once for each Keras and each backend."""

import contextlib
import copy

import numpy as np
import pytest

import stepsignal as ss
from helpers import ROOT, check_demo, check_page, run_python
from keras_model import (
    BACKEND,
    IS_KERAS_2,
    VERSION,
    BeforeStep,
    data,
    fit,
    keras,
    model_for,
    needs_keras_3,
    tracked,
)
from public_api import check_api
from stepsignal.adapters.keras import TrackerCallback
from stepsignal.adapters.keras.controls import KerasControls
from stepsignal.adapters.keras.library import Library
from stepsignal.testing import Job


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path, batches=(1.0, 0.5, 1.5, 0.25, 1.25) * 2)


def skip_unless_it_runs_several_steps(size=2):
    if size > 1 and BACKEND == "torch" and VERSION < (3, 16):
        pytest.skip("this Keras has no steps_per_execution on PyTorch")


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.varies
def test_every_step_inside_an_execution_has_its_own_loss(job, size):
    skip_unless_it_runs_several_steps()
    callback, history = tracked()
    logged = fit(model_for(job, steps_per_execution=size), job, callback, verbose=2).history
    losses = history.window()["loss"]
    assert losses.tolist() == pytest.approx([*map(job.loss_of, range(1, 21))], rel=1e-4)
    assert losses.reshape(2, 10).mean(axis=1) == pytest.approx(logged.pop("loss"), rel=1e-4)
    assert (logged, callback.tracker.total_steps, callback.tracker.epoch) == ({}, 20, 2)


def test_a_resume_passes_over_whole_executions(job):
    skip_unless_it_runs_several_steps()

    def attempt(*callbacks):
        path = job.folder / "s"
        callback, history = tracked(ss.Snapshot(path, ss.At(13)), ss.Resume(path), *callbacks)
        fit(model_for(job, steps_per_execution=4), job, callback)
        return history.window()

    attempt(ss.StopWhen(ss.At(13)))
    window = attempt(ss.StopWhen(ss.At(13)))
    assert window.steps.tolist() == list(range(15, 21))
    assert window["loss"].tolist() == pytest.approx([*map(job.loss_of, range(15, 21))], rel=1e-4)


def test_a_resume_says_if_longer_executions_pass_over_too_much(job):
    skip_unless_it_runs_several_steps()
    fit(model_for(job), job, TrackerCallback(resuming(job.folder, ss.At(15))))
    callback = TrackerCallback(resuming(job.folder, ss.At(15)))
    with pytest.warns(UserWarning, match="of batch 5, .* only from batch 8"):
        fit(model_for(job, steps_per_execution=4), job, callback)


@needs_keras_3
@pytest.mark.parametrize("size", [1, 4])
def test_micro_batches_are_one_step(size, tmp_path):
    skip_unless_it_runs_several_steps(size)
    job = Job(tmp_path, 1, batches=(1.0, 3.0, 2.0, 2.0, 1.0, 1.0), lr=0.0)
    callback, history = tracked()
    fit(model_for(job, accumulation=2, steps_per_execution=size), job, callback)
    assert history.window()["loss"].tolist() == [5, 4, 1]


@needs_keras_3
def test_micro_batches_inside_a_loss_scaler_are_one_step(tmp_path, caplog):
    job, (callback, history) = Job(tmp_path, 1, batches=(1.0, 3.0) * 2, lr=0.0), tracked()
    model = model_for(job, accumulation=2)
    model.compile(keras.optimizers.LossScaleOptimizer(model.optimizer), "mse")
    fit(model, job, callback)
    assert history.window()["loss"].tolist() == [5, 5]
    assert "the update falls inside the step" in caplog.text


def resuming(folder, trigger):
    path = folder / "s"
    return ss.Tracker([ss.JsonLines(folder / "run"), ss.Snapshot(path, trigger), ss.Resume(path)])


@pytest.mark.parametrize(("fail_at", "same_tracker"), [(7, True), (11, False)])
def test_a_script_of_two_fits_resumes_where_it_was(fail_at, same_tracker, tmp_path):
    def script(tracker, fail_at):
        job = Job(tmp_path, fail_at=fail_at)
        job.tracker, model = tracker, model_for(job)
        for job.epochs_done, job.epochs in ((0, 2), (2, 4)):
            with TrackerCallback(tracker) as callback:
                fit(model, job, BeforeStep(job), callback)
        return model.optimizer.iterations.numpy(), tracker.step, tracker.epoch

    first = resuming(tmp_path, (1, "epoch"))
    with pytest.raises(FloatingPointError):
        script(first, fail_at)
    assert script(first if same_tracker else resuming(tmp_path, (1, "epoch")), None) == (12, 12, 4)


@needs_keras_3
def test_a_resume_inside_an_accumulation_repeats_no_batch(tmp_path):
    for epochs in (1, 2):
        job = Job(tmp_path, epochs)
        model, tracker = (
            model_for(job, accumulation=2),
            resuming(tmp_path, ss.Above("eval/loss", 0)),
        )
        fit(model, job, TrackerCallback(tracker), validation_data=data([1]))
    assert (model.optimizer._iterations.numpy(), tracker.step) == (6, 3)


@pytest.mark.varies
def test_data_of_unknown_length(job):
    callback, history = tracked()
    size = 4 if VERSION >= (3, 16) else 1
    model, batches = (
        model_for(job, steps_per_execution=size),
        (data([x]) for x in (*job.batches, 1)),
    )
    logged = model.fit(batches, callbacks=[callback], verbose=0, shuffle=False).history["loss"]
    # An older optimizer on TensorFlow may also count the call that finds the data used up.
    assert len(history.window()) == (11 if size == 1 else model.optimizer.iterations.numpy()) > 8
    assert [history.window()["loss"].mean()] == pytest.approx(logged)
    assert callback.tracker.epoch == 1


@pytest.mark.varies
def test_an_earlier_fits_total_does_not_hold_for_data_of_unknown_length(tmp_path):
    job, (callback, _) = Job(tmp_path, 1), tracked()
    model = model_for(job)
    fit(model, job, callback)
    assert callback.tracker.total_steps == 3
    fit(model, job, callback, x=(data([x]) for x in job.batches))
    assert (callback.tracker.step, callback.tracker.total_steps) == (6, None)


def test_the_model_is_as_if_the_callback_had_never_been_there(job):
    plain, model, path = model_for(job), model_for(job), str(job.folder / "during.keras")
    callback, _ = tracked(ss.when(ss.At(20))(lambda tracker: tracker.native.save(path)))
    fit(plain, job, validation_data=data([1]))
    fit(model, job, callback, validation_data=data([1]))
    assert set(vars(model)) == set(vars(plain))
    assert set(vars(model.metrics[0])) == set(vars(plain.metrics[0]))
    expected = fit(plain, job).history
    assert fit(model, job).history == fit(keras.models.load_model(path), job).history == expected
    assert callback.tracker.step == 20


def test_evaluate_alone(job):
    callback, history = tracked()
    model_for(job).evaluate(*data([1, 3]), batch_size=1, callbacks=[callback], verbose=0)
    assert history.window("eval")["loss"].tolist() == [1, 9]
    assert callback.tracker.latest == {"eval/loss": 5}


@pytest.mark.varies
def test_a_hidden_loss_is_said_once_and_named_honestly(job):
    skip_unless_it_runs_several_steps()

    class Hiding(keras.Model):
        def train_step(self, *arguments):
            logs = {"loss": self.weights[0][0, 0] * 1 if IS_KERAS_2 else keras.ops.ones(())}
            return (logs, arguments[0]) if BACKEND == "jax" else logs

    callback, history = tracked()
    with pytest.warns(UserWarning, match="logged/") as caught:
        fit(model_for(job, Hiding, steps_per_execution=4), job, callback)
    assert len([one for one in caught if "logged/" in str(one.message)]) == 1
    assert history.window().names == ("logged/loss",)
    assert history.window().steps.tolist() == [4, 8, 10, 14, 18, 20]


@pytest.mark.parametrize(("name", "message"), [("lr", "would overwrite"), ("momentum", "constant")])
def test_a_decay_that_would_not_hold_is_refused(name, message, job):
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1)
    with pytest.raises(ValueError, match=message):
        fit(model_for(job), job, tracked(ss.Decay(name, 0.5, ss.At(9)))[0], scheduler)


@pytest.mark.skipif(BACKEND != "jax" or VERSION < (3, 16), reason="one backend is enough")
@pytest.mark.own_process
@pytest.mark.varies
def test_the_demo_and_the_manual(tmp_path):
    check_demo("keras", tmp_path)
    check_page("docs/tensorflow.md", tmp_path, "Keras", keras=6)


def test_the_public_signatures_stand():
    check_api("stepsignal.adapters.keras")


def test_an_unused_callback_can_be_copied(tmp_path):
    original, job = TrackerCallback(ss.Tracker()), Job(tmp_path)
    callback = copy.deepcopy(original)
    fit(model_for(job), job, callback)
    assert (callback.tracker.step, original.tracker.step) == (6, 0)


def test_a_snapshot_comes_after_later_callbacks(tmp_path):
    def halve(*details, **logs):
        rate = callback.tracker.native.optimizer.learning_rate
        rate.assign(rate / 2)

    job = Job(tmp_path, 1)
    model, fresh = model_for(job), model_for(job)
    later = keras.callbacks.LambdaCallback(on_train_batch_end=halve, on_epoch_end=halve)
    saving = ss.Snapshot(tmp_path / "{step}", ss.At(1) | (1, "epoch"))
    callback = tracked(saving)[0]
    fit(model, job, callback, later)
    for step, halvings in ((1, 1), (3, 4)):
        controls = KerasControls(Library(fresh), fresh, ())
        controls.load(str(tmp_path / str(step) / "model.weights.h5"))
        assert fresh.optimizer.learning_rate.numpy() == job.lr / 2**halvings


def test_a_variable_is_recorded_as_it_was(tmp_path):
    @ss.when(ss.Every(1))
    def note(tracker):
        tracker.add(lr=tracker.native.optimizer.learning_rate, w=tracker.native.weights[0])

    job = Job(tmp_path, 1)
    callback, history = tracked(note, ss.Decay("lr", 0.5, ss.At(2)))
    fit(model_for(job), job, callback)
    assert history.window()["lr"].tolist() == [job.lr, job.lr, job.lr / 2]
    expected = [job.weight_after(step, 2, 0.5) for step in (1, 2, 3)]
    assert history.window()["w"].ravel().tolist() == pytest.approx(expected)


@pytest.mark.skipif(BACKEND == "tensorflow" and VERSION < (3, 16), reason="it is warned of")
@pytest.mark.parametrize("trigger", [(2, "epoch"), ss.At(6), ss.At(8)])
def test_shuffling_and_dropout_are_resumed(trigger, tmp_path):
    def losses(name, epochs=3):
        keras.utils.set_random_seed(0)
        layers = [keras.Input((4,)), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
        model = keras.Sequential([*layers, keras.layers.GaussianNoise(0.1)])
        model.compile("adam", "mse")
        callback, history = tracked(
            ss.Resume(tmp_path / name), ss.Snapshot(tmp_path / name, trigger)
        )
        inputs = np.arange(32.0).reshape(8, 4)
        model.fit(inputs, inputs[:, 0], 2, epochs, verbose=0, callbacks=[callback])
        return history.window()["loss"].tolist()

    whole, resumed = losses("s"), losses("s")
    assert resumed == whole[-len(resumed) :]
    assert len(resumed) in (4, 6)


@pytest.mark.skipif(BACKEND == "jax" or VERSION < (3,), reason="there a draw needs a seed")
def test_draws_without_a_seed_are_resumed(tmp_path):
    class Noise(keras.layers.Layer):
        def call(self, x):
            return x + keras.random.normal(())

    def losses():
        keras.backend.clear_session(free_memory=False)  # as in a new process
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), Noise()])
        model.compile("sgd", "mse")
        callback, history = tracked(ss.Resume(tmp_path), ss.Snapshot(tmp_path, ss.At(3)))
        model.fit(np.ones((2, 1)), np.ones(2), 1, 3, verbose=0, shuffle=False, callbacks=[callback])
        return history.window()["loss"].tolist()

    assert losses()[3:] == losses()


@pytest.mark.skipif(BACKEND != "tensorflow", reason="needs tf.data")
@pytest.mark.varies
def test_a_shuffled_tf_dataset_is_warned_of_at_the_resume(tmp_path):
    import tensorflow as tf

    def train():
        callback, _ = tracked(ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", ss.At(1)))
        inputs = tf.data.Dataset.from_tensor_slices(data([1, 2, 3])).shuffle(3).batch(1)
        model_for(Job(tmp_path)).fit(inputs, shuffle=False, verbose=0, callbacks=[callback])

    train()
    with pytest.warns(UserWarning, match="shuffled tf.data"):
        train()


@pytest.mark.own_process
@pytest.mark.varies
def test_ctrl_c_to_the_whole_job_saves_and_the_script_can_exit(tmp_path):
    """A pool's worker that ended without giving back its lock would hang the exit."""
    code = f"""
    import os, signal, sys, time
    sys.path.insert(0, {str(ROOT / "tests/support")!r})
    os.setsid()
    import keras_model, stepsignal as ss
    from stepsignal.testing import Job

    keras_model.BACKEND = None  # so that the workers are Keras's own
    job = Job(None, batches=(1.0,) * 40, workers=2)

    @ss.when(ss.At(5))
    def press(tracker):
        os.killpg(0, signal.SIGINT)
        time.sleep(0.8)

    callback, _ = keras_model.tracked(press, *ss.defaults("."))
    try:
        keras_model.fit(keras_model.model_for(job), job, callback)
    except KeyboardInterrupt:
        time.sleep(0.3)
    """
    result = run_python(code, tmp_path, timeout=120)
    assert (result.returncode, (tmp_path / "snapshots/5").is_dir()) == (0, True), result.stderr


@pytest.mark.parametrize("is_one_run", [False, True])
@pytest.mark.parametrize("cut_at", [2, 6, 8, 11, 15])
def test_a_script_of_several_fits_resumes_in_the_right_one(cut_at, is_one_run, tmp_path):
    """The first stops early, after 6 steps, and the second trains 9."""

    class StopsEarly(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.stop_training = epoch == 1

    def start(fail_at=99):
        fail = ss.when(ss.At(fail_at))(lambda tracker: 1 / 0)
        callback, _ = tracked(*ss.defaults(tmp_path, snapshot=ss.Every(1) | ss.AtEnd()), fail)
        model = model_for(Job(None))
        with callback.tracker if is_one_run else contextlib.nullcontext(), callback:
            fit(model, Job(None, epochs=9), StopsEarly(), callback)
            fit(model, Job(None, epochs=3), callback)

    with pytest.raises(ZeroDivisionError):
        start(cut_at)
    for _ in range(2):
        start()
        losses = ss.read_run(tmp_path / "run.jsonl")["loss"].tolist()
        assert losses == pytest.approx([*map(Job(None).loss_of, range(1, 16))], rel=1e-4)


@pytest.mark.parametrize("hook", ["on_test_end", "on_epoch_end"])
def test_a_validation_is_recorded_but_saves_nothing_if_a_later_callback_fails(tmp_path, hook):
    def fail(*arguments):
        raise FloatingPointError

    job = Job(tmp_path, validation=(1.0,))
    callback, history = tracked(ss.Snapshot(tmp_path / "best", ss.Improved("eval/loss")))
    fails = type("Fails", (keras.callbacks.Callback,), {hook: fail})()
    with pytest.raises(FloatingPointError), callback:
        fit(model_for(job), job, callback, fails, validation_data=data(job.validation))
    assert history.window("report")["eval/loss"] == pytest.approx([job.weight_after(3) ** 2])
    assert not (tmp_path / "best").exists()
