"""Keras renames a private name. Each is tried under one Keras and backend where it matters."""

import warnings
from importlib import import_module

import pytest

import stepsignal as ss
from helpers import ROOT
from keras_model import BACKEND, IS_KERAS_2, VERSION, data, fit, keras, model_for
from renaming import gone, listing_patches, private_names_in, renamed
from stepsignal.testing import Job

RECORDING, EVALUATIONS, BACKUPS, NOTHING = "recording", "evaluations", "backups", "nothing"
#: By where they are tried, the names, and what needs them.
TABLE = {
    "torch": {
        RECORDING: "train_function",
        EVALUATIONS: "test_function predict_function",
        BACKUPS: "_save_model",
        "Decay": "_learning_rate",
        "Snapshot": "_flatten_layers _var_key _trainable_variables_indices get_global_attribute "
        "set_global_attribute global_seed_generator best best_epoch best_weights cooldown_counter "
        "monitor_op _set_monitor_op stopped_epoch wait",
        "Resume": "_initial_epoch epoch_iterator data_adapter catch_stop_iteration num_batches "
        "_epoch",
        "RestoreWeights": "_model_variables_moving_average",
        "Rollback": "_accumulated_gradients _momentums _velocities _velocity_hats",
    },
    "jax": {
        RECORDING: "_make_function concatenate_outputs",
        "OptimizerSettings": "_jax_state _jax_state_synced",
        "Resume": "get_jax_iterator",
    },
    "tensorflow": {"Resume": "_symbolic_build"},
    "Keras 2": {
        EVALUATIONS: "test_function_runner _function",
        BACKUPS: "_backup",
        NOTHING: "_supports_tf_logs _implements_train_batch_hooks train_tf_function",
        "OptimizerSettings": "_initial_decay",
        "Snapshot": "_index_dict _loss_scale _slots _create_all_weights _hyper _unique_id",
        "Resume": "_maybe_load_initial_counters_from_ckpt data_handler iterator _adapter "
        "_steps_per_epoch inferred_steps get_size should_recreate_iterator",
    },
}
LEGACY = ("_initial_decay", "_slots", "_create_all_weights", "_hyper", "_unique_id")
HERE = "Keras 2" if VERSION == (2, 15) else BACKEND if VERSION >= (3, 16) else None
BATCHES = (1.0, 1.0, 2.0, 2.0)


def names_in(groups):
    return [(name, need) for need, names in groups.items() for name in names.split()]


def action_called(need, folder):
    path = folder / "s"
    return {
        "Decay": ss.Decay("lr", 0.5, ss.At(1)),
        "OptimizerSettings": ss.OptimizerSettings(),
        "Snapshot": ss.Snapshot(path, ss.Every(1, at_start=True)),
        "Resume": ss.Resume(path),
        "RestoreWeights": ss.RestoreWeights(path, ss.At(1)),
        "Rollback": ss.Rollback(path, ss.Spike()),
    }[need]


def train(name, folder, *actions, has_backups=False):
    """Fit, with a rate of zero and with whatever makes the name matter, and then predict."""
    if name in LEGACY:
        optimizer = keras.optimizers.legacy.Adam(0.0)
    elif name == "_accumulated_gradients":
        optimizer = keras.optimizers.SGD(0.0, gradient_accumulation_steps=2)
    else:
        optimizer = keras.optimizers.Adam(0.0, amsgrad=True, use_ema=not IS_KERAS_2)
    if name == "_loss_scale":
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
    job, kinds = Job(folder, 1, batches=BATCHES), keras.callbacks
    model = model_for(job, optimizer=optimizer, steps_per_execution=1 + (BACKEND == "jax"))
    others = [kinds.EarlyStopping(restore_best_weights=True), kinds.ReduceLROnPlateau()]
    others += [kinds.BackupAndRestore(str(folder / "backup"))] if has_backups else []
    history = ss.History()
    tracker = ss.Tracker([history, ss.JsonLines(folder / "run.jsonl"), *actions])
    with import_module("stepsignal.adapters.keras").TrackerCallback(tracker) as callback:
        fit(model, job, callback, *others, validation_data=data([3]), shuffle=True)
        model.predict(data([1])[0], callbacks=[callback], verbose=0)
    return history


@pytest.mark.varies
@pytest.mark.parametrize(("name", "need"), names_in(TABLE.get(HERE, {})))
def test_only_what_needs_a_name_is_lost_with_it(name, need, tmp_path):
    with renamed(name):
        if need == RECORDING:
            with pytest.raises((RuntimeError, TypeError), match=gone(name)):
                train(name, tmp_path)
            return
        if need not in (EVALUATIONS, NOTHING):
            refused = "Snapshot" if need == BACKUPS else need
            action = action_called(refused, tmp_path)
            with pytest.raises(ValueError, match=f"{refused}.* cannot work: .*{gone(name)}"):
                train(name, tmp_path, action, has_backups=need == BACKUPS)
            assert not list(tmp_path.iterdir())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            history = train(name, tmp_path, has_backups=need == BACKUPS)
    said = [str(one.message) for one in caught if "stepsignal" in one.filename + str(one.message)]
    assert [gone(name) in text for text in said] == [True] * (need in (EVALUATIONS, BACKUPS))
    losses = history.window()["loss"]
    assert (losses.mean(), len(losses)) == (2.5, 2 if name == "_accumulated_gradients" else 4)
    assert history.window("report")["eval/loss"].tolist() == [9]


def test_the_table_has_every_name():
    listed = {name for groups in TABLE.values() for name, _ in names_in(groups)}
    ours = {"_training", "_has_roll_call_failed"}
    assert private_names_in("keras", "moments.py") - ours <= listed


def test_the_manual_lists_the_names_that_recording_needs():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    for groups in TABLE.values():
        assert all(f"`{name}`" in page for name in groups.get(RECORDING, "").split())


@pytest.mark.varies
def test_the_patches_of_a_run_that_only_records(tmp_path):
    with listing_patches() as patches:
        train(None, tmp_path)
    functions = ["train_function", "train_step", "test_function", "test_step", "predict_function"]
    functions += ["_make_function"] if BACKEND == "jax" else []
    assert patches == {
        *(f"Functional.{name}" for name in functions),
        *(["_TestFunction._function"] if IS_KERAS_2 else []),
        "Mean.update_state",
        "CallbackList.on_train_batch_end",
        "CallbackList.on_epoch_end",
    }
