"""What becomes of a run if a release of TensorFlow renames one of its private names."""

import warnings
from importlib import import_module

import pytest
import tensorflow as tf

import stepsignal as ss
from renaming import gone, listing_patches, private_names_in, renamed
from tf_model import Model, quartering, run, v1
from tf_private import (
    CHECKPOINT_NAMES,
    EAGER_NAMES,
    ESTIMATOR_ARGUMENTS,
    GROUP_NAMES,
    SESSION_NAMES,
    action_called,
)


def adapter():
    return import_module("stepsignal.adapters.tensorflow")


def train(folder, *callbacks):
    """Train three steps beside a saver hook and a stop hook, and return the recorded losses."""
    with tf.Graph().as_default():
        tracker = ss.Tracker([ss.JsonLines(folder / "run.jsonl"), *callbacks])
        hooks = [adapter().TrackerHook(tracker), v1.train.StopAtStepHook(last_step=3)]
        run(Model().build().train_op, 9, *hooks, checkpoint_dir=str(folder / "own"))
    return ss.read_run(folder / "run.jsonl")["loss"].tolist()


def test_the_tables_have_every_private_name():
    known = {*SESSION_NAMES, *EAGER_NAMES, *GROUP_NAMES, *CHECKPOINT_NAMES, *ESTIMATOR_ARGUMENTS}
    assert private_names_in("tensorflow", "ascend.py") <= known


@pytest.mark.parametrize("name", SESSION_NAMES)
def test_recording_goes_on_and_the_action_is_refused(name, tmp_path):
    action, warns = SESSION_NAMES[name]
    with renamed(name):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert train(tmp_path / "recorded") == quartering(1, 3)
        assert sum(gone(name) in str(one.message) for one in caught) == warns
        if action in ("Snapshot", "Resume"):
            with pytest.raises(ValueError, match=f"{action} cannot work.*{gone(name)}"):
                train(tmp_path / "refused", action_called(action, tmp_path / "refused"))
            written = [path.name for path in tmp_path.glob("refused/**/*") if path.is_file()]
            assert all(name.startswith("events.") for name in written)  # the saver hook's own


@pytest.mark.parametrize("control_flow", ["new control flow"], indirect=True)
@pytest.mark.parametrize("name", ["_true_graph", "_false_graph", "_body_graph"])
def test_a_rate_inside_a_branch_or_a_loop_is_refused(name, control_flow):
    if tf.__version__.startswith("1."):
        pytest.skip("this version never had these names")
    model = Model()

    def update():
        return tf.group(model.build().train_op)

    branches = (update, tf.no_op) if name == "_true_graph" else (tf.no_op, update)
    train_op = (
        model.loop(1)
        if name == "_body_graph"
        else tf.cond(v1.placeholder_with_default(True, []), *branches)
    )
    with renamed(name), pytest.raises(ValueError, match=f"'lr' cannot be read.*{gone(name)}"):
        run(train_op, 1, adapter().TrackerHook(ss.Tracker([ss.OptimizerSettings()]), {}))


@pytest.mark.parametrize("is_final", [False, True])
def test_a_plain_session_needs_to_reopen_only_a_finalized_graph(is_final, graph, tmp_path):
    model = Model()
    with renamed("_unsafe_unfinalize"), v1.Session() as session:
        session.run([model.weight.initializer, model.step.initializer])
        tracker = ss.Tracker(ss.defaults(tmp_path), controls=adapter().SessionControls(session))
        if is_final:
            graph.finalize()
            with pytest.raises(ValueError, match="Resume cannot work.*_unsafe_unfinalize_gone"):
                tracker.begin("train")
        else:
            with tracker:
                tracker.record(loss=1.0)
    assert (tmp_path / "snapshots" / "1").exists() != is_final


def test_the_patches_of_a_hook_that_only_records(tmp_path):
    with listing_patches() as patches:
        run(Model().build().train_op, 1, adapter().TrackerHook(ss.Tracker([ss.History()])))
        assert patches == {"Coordinator.should_stop"}
        train(tmp_path)  # the saver hook comes first, and ours must see each step before it does
        assert patches == {"Coordinator.should_stop", "MonitoredSession._hooks"}


def test_a_plain_session_is_not_patched_for_recording():
    with listing_patches() as patches, v1.Session() as session:
        controls = adapter().SessionControls(session)
        with ss.Tracker([ss.History()], controls=controls) as tracker:
            tracker.record(loss=1)
    assert not patches
