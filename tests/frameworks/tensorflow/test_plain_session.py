"""A loop over a plain session, with the habits of scripts that are written that way."""

import contextlib
import math
import os
import signal

import numpy as np
import pytest
import tensorflow as tf

import stepsignal as ss
from stepsignal.adapters.tensorflow import SessionControls
from stepsignal.testing import ControlsContract
from stepsignal.testing.stopping_contract import ending_by_sigterm
from tf_model import v1, with_loss_scale


class TestSessionControls(ControlsContract):
    def make(self, job):
        with tf.Graph().as_default() as graph:
            x, weight = v1.placeholder(tf.float64, []), v1.Variable(job.weight, dtype=tf.float64)
            rate = v1.Variable(job.lr, False, dtype=tf.float64)
            loss = tf.square(weight * x)
            with tf.control_dependencies([loss]):
                update = v1.train.MomentumOptimizer(rate, job.momentum).minimize(loss)
            session, rng = v1.Session(), np.random.RandomState(0)
            session.run(v1.global_variables_initializer())
        graph.finalize()

        def step(batch):
            return session.run([loss, update], {x: batch})[0]

        return SessionControls(session, rng=rng), step, rng.rand


@contextlib.contextmanager
def halving(rate=lambda: 0.25):
    """Yield a session, its weight, and an op that halves the weight at the usual rate."""
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.Variable(1.0, name="weight")
        yield session, weight, v1.train.GradientDescentOptimizer(rate()).minimize(weight**2)


def train_classifier(folder, signal_at=None):
    """It has batch norm, a fed schedule, its own saver, and an iterator that each epoch starts."""
    with tf.Graph().as_default(), v1.Session() as session:
        data = tf.data.Dataset.range(12).shuffle(12, seed=0).batch(4)
        iterator = v1.data.make_initializable_iterator(data)
        saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
        v1.add_to_collection(v1.GraphKeys.SAVEABLE_OBJECTS, saveable)
        x, rate = tf.cast(iterator.get_next(), tf.float32), v1.placeholder(tf.float32, [])
        weight, mean = v1.Variable(0.5), v1.Variable(0.0, False, name="moving_mean")
        loss = tf.reduce_mean((weight * (x - tf.reduce_mean(x)) - 1) ** 2)
        with tf.control_dependencies([loss, mean.assign(0.9 * mean + 0.1 * tf.reduce_mean(x))]):
            update = v1.train.AdamOptimizer(rate).minimize(loss)
        saver = v1.train.Saver()
        session.run([v1.global_variables_initializer(), iterator.initializer])
        with ss.Tracker(ss.defaults(folder), controls=SessionControls(session)) as tracker:
            for epoch in tracker.epochs(3):
                session.run(iterator.initializer)
                for _ in tracker.steps(range(3)):
                    tracker.record(loss=session.run([loss, update], {rate: 0.1 / (epoch + 1)})[0])
                    if tracker.step == signal_at:
                        os.kill(os.getpid(), signal.SIGTERM)
                saver.save(session, str(folder / "own"), epoch, write_meta_graph=False)
                tracker.report(mean=session.run(mean))
        final = session.run(v1.global_variables())
    rows = (ss.read_run(folder / "run.jsonl", phase) for phase in ("train", "report"))
    return next(rows)["loss"].tolist(), next(rows)["mean"].tolist(), final


def test_a_restart_after_sigterm_equals_an_uninterrupted_run(tmp_path, caplog):
    expected = train_classifier(tmp_path / "whole")
    for step in (2, 3, 7):
        with ending_by_sigterm():
            train_classifier(tmp_path / "cut", step)
    assert train_classifier(tmp_path / "cut") == expected
    assert "not restored" not in caplog.text


@pytest.mark.parametrize("actions", [ss.defaults, lambda folder: [ss.Resume(folder)]])
def test_variables_that_are_not_initialized_yet_are_refused(actions, tmp_path):
    with halving() as (session, _, _), pytest.raises(ValueError, match="before the tracker opens"):
        ss.Tracker(actions(tmp_path / "run"), controls=SessionControls(session)).begin("train")
    assert not (tmp_path / "run" / "snapshots").exists()


def test_a_model_that_is_not_built_yet_is_refused(tmp_path):
    with v1.Session() as session, pytest.raises(ValueError, match="before the tracker opens"):
        ss.Tracker(ss.defaults(tmp_path), controls=SessionControls(session)).begin("train")


@pytest.mark.parametrize("how", ["initializer", "saver", "assign"])
@pytest.mark.parametrize("is_late", [False, True])
def test_weights_may_be_set_before_the_tracker_opens_and_not_after(how, is_late, tmp_path):
    def start(steps, is_late):
        with halving() as (session, weight, update):
            session.run(weight.initializer)
            path = v1.train.Saver().save(session, str(tmp_path / "pretrained"))
            set_weights = {
                "initializer": lambda: v1.global_variables_initializer().run(),
                "saver": lambda: v1.train.Saver().restore(session, path),
                "assign": lambda: session.run(weight.assign(1.0)),
            }[how]
            if not is_late:
                set_weights()
            controls = SessionControls(session)
            with ss.Tracker(ss.defaults(tmp_path / "run"), controls=controls) as tracker:
                if is_late:
                    set_weights()
                while tracker.step < steps:
                    session.run(update)
                    tracker.record(loss=1.0)
            assert "run" not in vars(session)
            return session.run(weight)

    assert start(2, False) == 1 / 4
    if is_late:
        with pytest.raises(ValueError, match="would overwrite.*before the tracker opens"):
            start(3, True)
    assert start(3, False) == 1 / 8


@pytest.mark.parametrize(
    ("rate", "message"),
    [
        (lambda: 0.25, "constant.*tf.Variable"),
        (lambda: v1.placeholder(tf.float32, []), "fed.*tf.Variable"),
    ],
)
def test_a_rate_without_a_variable_cannot_decay(rate, message):
    with halving(rate) as (session, weight, _), pytest.raises(ValueError, match=message):
        session.run(weight.initializer)
        decay = ss.Decay("lr", 0.5, ss.At(9))
        ss.Tracker([decay], controls=SessionControls(session)).begin("train")


@pytest.mark.parametrize("make", [lambda: v1.placeholder(tf.float32, []), lambda: tf.constant(9.0)])
def test_a_fed_rate_decays_through_a_variable_and_stays_so_after_a_resume(make, tmp_path):
    def start(steps):
        fed = []

        def rate():
            fed.append(make())
            return fed[0] * v1.Variable(1.0, False)

        with halving(rate) as (session, weight, update):
            session.run(v1.global_variables_initializer())
            callbacks = [*ss.defaults(tmp_path), ss.Decay("lr", 0.5, ss.At(1))]
            with ss.Tracker(callbacks, controls=SessionControls(session)) as tracker:
                for _ in tracker.steps(range(steps)):
                    session.run(update, {fed[0]: 0.25})
                    tracker.record(loss=1.0)
            return session.run(weight)

    assert [start(2), start(3)] == [0.5 * 0.75, 0.5 * 0.75**2]


def test_a_constant_rate_can_still_be_fed_and_a_changed_one_is_refused(tmp_path):
    def start(value):
        with halving(lambda: tf.constant(value, name="rate")) as (session, weight, update):
            session.run(weight.initializer)
            with ss.Tracker(ss.defaults(tmp_path), controls=SessionControls(session)) as tracker:
                session.run(update, {"rate:0": 0.125})
                tracker.record(loss=1.0)

    start(0.25)
    with pytest.raises(ValueError, match="'lr' was 0.25, and is now 0.5"):
        start(0.5)


@pytest.mark.parametrize("kind", ["fed", "scheduled"])
def test_a_rate_that_only_the_steps_own_run_knows_is_not_guessed(kind):
    step = v1.train.get_or_create_global_step()
    fed, scheduled = v1.placeholder(tf.float32, []), v1.train.exponential_decay(1.0, step, 1, 0.5)
    optimizer = v1.train.GradientDescentOptimizer(fed if kind == "fed" else scheduled)
    optimizer.minimize(v1.Variable(1.0) ** 2, step)
    with v1.Session() as session, pytest.raises(ValueError, match="in the step's run"):
        session.run(v1.global_variables_initializer())
        ss.Tracker([ss.OptimizerSettings()], controls=SessionControls(session)).begin("train")


def test_a_variable_that_only_the_loss_uses_is_not_taken_for_the_rate():
    loss = v1.Variable(1.0) ** 2 * v1.Variable(1.0, False, name="temperature")
    with tf.control_dependencies([loss]):
        v1.train.GradientDescentOptimizer(0.25).minimize(loss)
    with v1.Session() as session:
        assert SessionControls(session).get("lr") == 0.25
        with pytest.raises(ValueError, match="constant"):
            SessionControls(session).scale("lr", 0.5)


def test_an_update_that_a_loss_scaler_skips_is_not_rolled_back(tmp_path):
    x, weight = v1.placeholder(tf.float32, []), v1.Variable(1.0, use_resource=True)
    update = with_loss_scale(v1.train.GradientDescentOptimizer(0.25)).minimize((weight * x) ** 2)
    rollback = ss.Rollback(tmp_path / "snapshots" / "{step}", ss.Spike())
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        controls = SessionControls(session)
        with ss.Tracker(
            [*ss.defaults(tmp_path), rollback], controls=controls, flush_every=1
        ) as run:
            for batch in run.steps([1, math.inf, 1]):
                session.run(update, {x: batch})
                run.record(loss=batch)
        assert session.run(weight) == 1 / 4


def test_only_a_plain_session_and_generators_are_taken():
    with v1.train.MonitoredSession() as monitored, pytest.raises(TypeError, match="hook"):
        SessionControls(monitored)
    with v1.Session() as session, pytest.raises(TypeError, match="'model'.*generators"):
        SessionControls(session, model=object())
