"""Snapshots that a worker writes from a copy, against the checkpoint that a Saver writes."""

import math

import numpy as np
import pytest
import tensorflow as tf

import stepsignal as ss
from held_saves import files_written_by, held_until
from stepsignal.adapters.tensorflow import SessionControls, TrackerHook
from stepsignal.adapters.tensorflow.session import copying
from stepsignal.staging.buffers import HostBuffers
from stepsignal.support.memory import NoRoomError
from tf_model import v1

NAME = "model.ckpt"


def build():
    """Return the loss, the update, and the weights: one of each kind of variable and update."""
    start = np.linspace(1, 2, 40_000, dtype="float32").reshape(-1, 2)
    weights = {
        "reference": v1.get_variable("reference", initializer=start, use_resource=False),
        "resource": v1.get_variable("resource", initializer=start, use_resource=True),
        "sparse": v1.get_variable("sparse", initializer=start, use_resource=True),
    }
    used = [weights["reference"], weights["resource"], tf.gather(weights["sparse"], [1, 5])]
    loss = tf.add_n([tf.reduce_mean(tf.square(one)) for one in used], name="loss")
    with tf.control_dependencies([loss]):
        optimizer = v1.train.MomentumOptimizer(0.1, 0.5)
        return loss, optimizer.minimize(loss, v1.train.create_global_step()), weights


def started():
    session = v1.Session()
    session.run(v1.global_variables_initializer())
    return session


def train(*callbacks):
    """Return the values of all variables after each step, by the step."""
    with tf.Graph().as_default():
        _, update, _ = build()
        tracker, states = ss.Tracker(callbacks, total_steps=6), {}
        variables = {variable.op.name: variable for variable in v1.global_variables()}
        with v1.train.SingularMonitoredSession([TrackerHook(tracker)]) as session:
            while not session.should_stop():
                session.run(update)
                state = session.raw_session().run(variables)
                states[state["global_step"]] = state
    return states


@pytest.mark.filterwarnings("ignore:the callbacks have changed")
def test_a_held_snapshot_has_its_step_and_resumes_exactly(tmp_path):
    path = tmp_path / "s"
    with held_until(5, tmp_path) as held:
        whole = train(ss.Snapshot(path, ss.At(2)), held)
    reader = tf.train.load_checkpoint(str(path / NAME))
    saved = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    np.testing.assert_equal(saved, whole[2])
    np.testing.assert_equal(train(ss.Resume(path)), {step: whole[step] for step in range(3, 7)})


def test_a_copy_gives_the_very_files_of_save(tmp_path, graph):
    _, update, _ = build()
    v1.get_variable("split", [5, 2], partitioner=v1.fixed_size_partitioner(2))
    for value in ("text", ["a", "b"], True, np.zeros([0, 2]), tf.ones([2], tf.bfloat16)):
        v1.Variable(value, trainable=False)
    v1.Variable(tf.ones([], tf.bfloat16), trainable=False)
    grown = v1.Variable([1.0], trainable=False, use_resource=False)
    with started() as session:
        session.run(v1.assign(grown, [1.0, 2.0], validate_shape=False))
        graph.finalize()
        controls = SessionControls(session)
        for turn in ("first", "second"):
            saved = files_written_by(controls.save, tmp_path / f"saved {turn}", NAME)
            write = controls.stage()
            session.run(update)
            assert files_written_by(write, tmp_path / turn, NAME) == saved
        with pytest.raises(NoRoomError):
            controls.copy_state(HostBuffers(lambda held: 6 * 160_000))


@pytest.mark.parametrize("part_bytes", [1, 2**30])
def test_the_copy_finds_what_is_not_finite(part_bytes, monkeypatch):
    monkeypatch.setattr(copying, "_LEAST_PART_BYTES", part_bytes)
    _, _, weights = build()
    split = v1.get_variable("split", [4], partitioner=v1.fixed_size_partitioner(2))
    slot = next(one for one in v1.global_variables() if one.op.name == "sparse/Momentum")
    broken = [weights["reference"], slot, list(split)[1]]
    v1.Variable(math.nan, trainable=False)
    with started() as session:
        session.run([one.assign(tf.fill(one.shape, math.inf)) for one in broken])
        controls, expected = SessionControls(session), {one.op.name: math.inf for one in broken}
        assert controls.find_non_finite() == expected
        buffers = HostBuffers()
        staged = controls.copy_state(buffers)
        session.run([one.initializer for one in broken])
        assert staged.find_non_finite() == expected
        controls.copy_state(buffers)
        assert staged.find_non_finite() == {}  # the second copy has reused the buffers


def test_a_saveable_iterator_is_left_to_save():
    build()
    iterator = v1.data.make_one_shot_iterator(tf.data.Dataset.range(3))
    saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
    v1.add_to_collection(v1.GraphKeys.SAVEABLE_OBJECTS, saveable)
    with started() as session:
        assert SessionControls(session).copy_state(HostBuffers()) is None
