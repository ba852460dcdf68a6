"""Snapshots that a worker writes from a copy, against the file that Keras itself writes."""

import math
import multiprocessing
import signal
import threading
from unittest import mock

import h5py
import numpy as np
import pytest

import stepsignal as ss
from held_saves import files_written_by, held_until
from keras_model import IS_KERAS_2, keras, needs_keras_3, tracked
from stepsignal.adapters.keras.controls import controls_of
from stepsignal.staging.buffers import HostBuffers
from stepsignal.storage.snapshots.worker import Job
from stepsignal.support.memory import NoRoomError

pytestmark = pytest.mark.varies
NAME = "model.weights.h5"
X = np.random.RandomState(0).rand(12, 3).astype("float32")


class Odd(keras.layers.Layer):
    """It has weights of unusual kinds, and saves an array of its own in a way of its own."""

    def build(self, shape):
        kinds = [((0, 2), "float32"), ((), "int32"), ((3,), "float16"), ((2, 2), "bfloat16")]
        self.odd = [
            self.add_weight(shape=shape, dtype=dtype, initializer="ones", trainable=False)
            for shape, dtype in kinds[: 3 if IS_KERAS_2 else 4]
        ]
        self.table = np.arange(6).reshape(2, 3)

    def call(self, inputs):
        return inputs

    def save_own_variables(self, store):
        super().save_own_variables(store)
        store["tables/transposed"], store["flags"] = self.table.T, self.table > 2


def make(*middle, optimizer=None):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    inner = keras.Sequential([keras.Input((3,)), layers.Dense(3), layers.BatchNormalization()])
    model = keras.Sequential([keras.Input((3,)), inner, *middle, layers.Dense(3)])
    model.compile(optimizer or keras.optimizers.Adam(0.1), "mse", metrics=["mae"])
    return model


def train(model, *callbacks):
    callback, history = tracked(*callbacks)
    with callback:
        model.fit(X, X, batch_size=2, shuffle=False, verbose=0, callbacks=[callback])
    return history.window()["loss"].tolist()


def contents_of(path):
    found = {}

    def note(name, item):
        is_array = isinstance(item, h5py.Dataset)
        values = (item.dtype, item.shape, np.asarray(item).tobytes()) if is_array else None
        found[name] = dict(item.attrs), values

    with h5py.File(path, "r") as file:
        file.visititems(note)
    return found


def check_copy_against_save(controls, folder, buffers, change=lambda: None):
    folder.mkdir(exist_ok=True)
    saved = files_written_by(controls.save, folder / "saved", NAME)
    staged = controls.copy_state(buffers)
    change()
    with mock.patch.object(h5py, "File", None):  # its lock would stall a loop that reads HDF5
        copied = files_written_by(staged.write, folder / "copied", NAME)
    assert copied.keys() == saved.keys()
    assert all(copied[name] == saved[name] for name in saved if name.endswith(".json"))
    assert contents_of(folder / "copied" / NAME) == contents_of(folder / "saved" / NAME)
    arrays = [dict(np.load(folder / name / "keras.npz")) for name in ("copied", "saved")]
    np.testing.assert_equal(*arrays)


@pytest.mark.filterwarnings("ignore:the callbacks have changed")
def test_a_held_snapshot_has_its_step_and_resumes_exactly(tmp_path):
    class Witness(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 1:
                controls_of(self.model).save(str(tmp_path / "second.weights.h5"))

    model, path = make(), tmp_path / "run" / "s"
    with held_until(5, path.parent) as held:
        callback, history = tracked(ss.Snapshot(path, ss.At(2)), held)
        with callback:
            model.fit(X, X, batch_size=2, shuffle=False, verbose=0, callbacks=[Witness(), callback])
    assert contents_of(path / NAME) == contents_of(tmp_path / "second.weights.h5")
    resumed = make()
    assert train(resumed, ss.Resume(path)) == history.window()["loss"].tolist()[2:]
    np.testing.assert_equal(resumed.get_weights(), model.get_weights())


@needs_keras_3
def test_a_backup_comes_after_the_best_snapshot_whose_score_it_keeps(tmp_path):
    class Backup(keras.callbacks.BackupAndRestore):
        def _save_model(self):
            was_whole.append((tmp_path / "best" / NAME).exists())
            super()._save_model()

    was_whole, released, run, wait = [], threading.Event(), Job.run, Job.wait
    callback, _ = tracked(ss.Snapshot(tmp_path / "best", ss.Improved("eval/loss")))
    only_when_awaited = {
        "run": lambda job: (released.wait(60), run(job)),
        "wait": lambda *arguments: (released.set(), wait(*arguments)),
    }
    with mock.patch.multiple(Job, **only_when_awaited), callback:
        listed = [callback, Backup(str(tmp_path / "backup"))]
        make().fit(X, X, epochs=2, validation_data=(X, X), verbose=0, callbacks=listed)
    assert was_whole == [True, True]


def test_a_copy_gives_the_files_of_save_also_when_the_model_has_changed(tmp_path):
    odd = Odd()
    model, buffers = make(odd), HostBuffers()
    controls = controls_of(model)

    def change():
        odd.table += 1
        model.train_on_batch(X, X)

    check_copy_against_save(controls, tmp_path / "new", buffers, change)  # this builds the metrics
    check_copy_against_save(controls, tmp_path / "trained", buffers, change)
    model.layers[0].trainable, odd.table = False, np.arange(8).reshape(2, 4)
    check_copy_against_save(controls, tmp_path / "changed", buffers)


def test_weights_and_moments_go_into_the_same_buffers_each_time(tmp_path):
    model, buffers = make(), HostBuffers()
    controls = controls_of(model)
    first = controls.copy_state(buffers)
    model.train_on_batch(X, X)
    controls.copy_state(buffers)
    first.write(str(tmp_path / NAME))
    controls.save(str(tmp_path / "now.weights.h5"))
    reused, now = contents_of(tmp_path / NAME), contents_of(tmp_path / "now.weights.h5")
    arrays = [name for name, (_, values) in now.items() if values and values[1]]
    assert len(arrays) == 20
    assert all(reused[name] == now[name] for name in arrays)
    with pytest.raises(NoRoomError):
        controls.copy_state(HostBuffers(lambda held: 100))


def test_the_copy_finds_what_is_not_finite():
    model = make()
    controls = controls_of(model)
    controls.copy_state(HostBuffers())
    bias, moment = model.weights[1], controls.optimizers.variables()[-2]
    for variable, value in [(bias, math.inf), (moment, -math.inf), (model.weights[4], math.inf)]:
        variable.assign(np.full(variable.shape, value, "float32"))
    expected, staged = controls.find_non_finite(), controls.copy_state(HostBuffers())
    bias.assign(np.zeros(3, "float32"))
    assert staged.find_non_finite() == expected
    assert list(expected.values()) == [math.inf, -math.inf]  # the moving mean is not trained


@needs_keras_3
def test_lora_is_merged_as_keras_does_and_its_factors_are_checked(tmp_path):
    model = make()
    model.layers[-1].enable_lora(2)
    factor = model.layers[-1].lora_kernel_b
    factor.assign(np.ones(factor.shape))
    controls = controls_of(model)
    check_copy_against_save(controls, tmp_path, HostBuffers())
    factor.assign(np.full(factor.shape, math.nan))
    found = controls.copy_state(HostBuffers()).find_non_finite()
    assert found.keys() == controls.find_non_finite().keys() != set()


def test_an_optimizer_that_the_file_lacks_is_copied_too(tmp_path):
    optimizer = keras.optimizers.Adam()

    class Own(keras.Sequential):
        def train_step(self, *arguments):
            return optimizer

    model = Own([keras.Input((3,)), keras.layers.Dense(3)])
    model.compile("sgd", "mse")
    optimizer.build(model.trainable_variables)
    moment = optimizer.variables[-2]
    ones = np.ones(moment.shape, "float32")
    check_copy_against_save(
        controls_of(model), tmp_path, HostBuffers(), lambda: moment.assign(ones)
    )
    assert len(np.load(tmp_path / "copied" / "keras.npz")) >= 6


@pytest.mark.parametrize("kind", ["save_weights", "store", "text", "stranger"])
def test_a_model_that_saves_in_its_own_way_is_left_to_save(kind):
    model = make()
    layer = model.layers[-1]
    if kind == "save_weights":
        model.save_weights = lambda path: keras.Model.save_weights(model, path)
    elif kind == "store":
        layer.save_own_variables = lambda store: store.create_group("own")
    elif kind == "text":
        layer.save_own_variables = lambda store: store.__setitem__("note", np.array(["text"]))
    else:
        vars(layer)["helper"] = keras.optimizers.SGD()  # no list of the model's has it
    assert controls_of(model).copy_state(HostBuffers()) is None


def test_a_snapshot_after_one_at_the_start_has_what_keras_saves_of_the_trained_model(tmp_path):
    model = make()
    model.compile(keras.optimizers.Adam(0.1), "mse")  # Keras 2 lists no metric before a step
    train(model, ss.Snapshot(tmp_path / "{step}", ss.Every(4, at_start=True)))
    model.save_weights(str(tmp_path / NAME))
    assert contents_of(tmp_path / "4" / NAME).keys() == contents_of(tmp_path / NAME).keys()
    model.load_weights(str(tmp_path / "4" / NAME))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("background", [True, False])
def test_a_worker_that_is_forked_during_a_save_locks_no_file(background, tmp_path, monkeypatch):
    """Keras forks a loader's workers from a thread, so that may happen at any moment."""
    workers, close = [], h5py.File.close

    def fork_and_close(file):
        if file and file.mode != "r":
            workers.append(multiprocessing.get_context("fork").Process(target=signal.pause))
            workers[-1].start()
        close(file)

    model = make()
    monkeypatch.setattr(h5py.File, "close", fork_and_close)
    try:
        train(model, ss.Snapshot(tmp_path / "saved", ss.At(6), background=background))
        loaded = make()
        loaded.load_weights(tmp_path / "saved" / NAME)
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    assert workers
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
