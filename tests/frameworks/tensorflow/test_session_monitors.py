"""Monitors and rollbacks in a session."""

import math

import pytest
import tensorflow as tf

import stepsignal as ss
from stepsignal.adapters.tensorflow import Outfeed, TrackerHook
from tf_model import Model, run, session, v1, with_loss_scale


@pytest.fixture
def open_control_flow(control_flow):
    if tf.__version__.startswith("1.") and v1.control_flow_v2_enabled():
        pytest.skip("this version does not show what is inside the new control flow")


def variable(name, value, **options):
    return v1.get_variable(name, initializer=value, use_resource=True, **options)


def watching(*names):
    history = ss.History()
    return history, ss.Tracker([history, ss.OptimizerSettings(*names)])


@pytest.mark.usefixtures("open_control_flow")
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("kind", ["constant", "variable", "schedule", "fed"])
def test_each_step_has_its_own_rate(kind, scaled):
    with v1.variable_scope("", use_resource=True):
        step = v1.train.get_or_create_global_step()
    fed, base = v1.placeholder(tf.float32, []), variable("base", 0.5, trainable=False)
    schedule = v1.train.exponential_decay(base, step, 1, 0.5)
    rate = {"constant": 0.5, "variable": base, "schedule": schedule, "fed": fed}[kind]
    optimizer = v1.train.MomentumOptimizer(rate, 0.25)
    optimizer = with_loss_scale(optimizer) if scaled else optimizer  # it updates in a branch
    train_op = optimizer.minimize(tf.square(variable("weight", 1.0), name="loss"), step)
    history, tracker = watching("lr", "momentum", "base")
    with session(TrackerHook(tracker)) as monitored:
        for value in (3, 2, 1):
            monitored.run(train_op, {fed: value})
    expected = {"schedule": [0.5, 0.25, 0.125], "fed": [3, 2, 1]}.get(kind, [0.5] * 3)
    assert history.window()["lr"].tolist() == expected
    assert history.window()["momentum"].tolist() == [0.25] * 3
    assert history.window()["base"].tolist() == [0.5] * 3


def test_the_rate_is_that_of_the_optimizer_which_moves_the_step():
    model, other = Model(), variable("other", 1.0)
    first = v1.train.GradientDescentOptimizer(0.5).minimize(other**2, var_list=[other])
    history, tracker = watching()
    train_op = model.build().train_op
    with session(TrackerHook(tracker, {"loss": model.loss, "other": other**2})) as monitored:
        monitored.run(first)
        monitored.run(train_op)
    assert history.window()["lr"].tolist() == [0.25]


@pytest.mark.usefixtures("open_control_flow")
def test_of_a_device_loop_the_last_step_has_the_rate():
    outfeed, (history, tracker) = Outfeed(3), watching()
    run(Model().loop(3, outfeed), 2, TrackerHook(tracker, outfeed))
    assert history.window().steps_of("lr").tolist() == [3, 6]
    assert history.window()["lr"].tolist() == [0.25, 0.25]


@pytest.mark.usefixtures("open_control_flow")
def test_a_schedule_inside_a_device_loop_is_refused():
    model = Model()

    def body(done):
        optimizer = v1.train.GradientDescentOptimizer(0.5 ** tf.cast(done, tf.float64))
        with tf.control_dependencies([optimizer.minimize(model.weight**2, model.step)]):
            return done + 1

    loop = tf.while_loop(lambda done: done < 3, body, [0])
    with pytest.raises(ValueError, match="'lr' cannot be read.*Outfeed"):
        run(loop, 1, TrackerHook(watching()[1], {}))


def rolling_back(folder, every=100, **options):
    history, path = ss.History(), folder / "{step}"
    recovery = [ss.Snapshot(path, ss.Every(every, at_start=True)), ss.Rollback(path, ss.Spike())]
    return history, ss.Tracker([history, *recovery, ss.StopOnNonFinite()], **options)


@pytest.mark.usefixtures("open_control_flow")
@pytest.mark.parametrize("scaled", [False, True])
def test_a_rollback_takes_back_what_trains_and_leaves_the_rest(scaled, tmp_path):
    with v1.variable_scope("", use_resource=True):
        step = v1.train.get_or_create_global_step()
    x, weight = v1.placeholder(tf.float32, []), variable("weight", [1.0, 2.0])
    names = ("rate", "temperature", "baseline")
    rate, temperature, baseline = (variable(name, 0.5, trainable=False) for name in names)
    loss = tf.reduce_sum(tf.square(weight), name="plain")
    optimizer = v1.train.AdamOptimizer(rate)
    update = (with_loss_scale(optimizer) if scaled else optimizer).minimize(loss, step)
    with tf.control_dependencies([update]):
        averaged = v1.train.ExponentialMovingAverage(0.5).apply([weight])
        halved = [one.assign(one / 2) for one in (rate, temperature)]
        train_op = tf.group(averaged, baseline.assign_add(loss), *halved)
    everything = {one.op.name: one for one in v1.global_variables()}
    tracker = rolling_back(tmp_path, every=2, flush_every=1)[1]
    with session(TrackerHook(tracker, {"loss": tf.identity(x)})) as monitored:
        for value in (1, 1, 1, math.nan):
            if tracker.step == 2:
                saved = monitored.run(everything)
            monitored.run(train_op, {x: value})
        assert not monitored.should_stop()
        now = monitored.run(everything)
    changed = {name: now[name] for name in now if now[name].tolist() != saved[name].tolist()}
    assert changed == {"global_step": 4, "rate": 1 / 32, "temperature": 1 / 32}


@pytest.mark.parametrize(("poison", "overlap"), [(math.nan, False), (30.0, False), (30.0, True)])
def test_a_run_recovers_under_accumulation_and_late_windows(poison, overlap, tmp_path):
    model, x = Model(), v1.placeholder(tf.float64, [])
    local = {"trainable": False, "collections": [v1.GraphKeys.LOCAL_VARIABLES]}
    total = variable("total", tf.constant(0.0, tf.float64), **local)
    loss = tf.square(model.weight * x, name="loss")
    accumulate = total.assign_add(tf.gradients(loss, model.weight)[0])
    optimizer = v1.train.GradientDescentOptimizer(1 / 400)
    with tf.control_dependencies([optimizer.apply_gradients([(total, model.weight)], model.step)]):
        apply = total.assign(total.read_value() * 0)  # which keeps a NaN
    history, tracker = rolling_back(tmp_path, every=40, flush_every=10, overlap=overlap)
    with session(TrackerHook(tracker)) as monitored:
        for step in range(1, 71):
            for _ in range(2):
                monitored.run(accumulate, {x: poison if step == 45 else 1})
            monitored.run(apply)
    at = 60 if overlap else 50
    assert history.window("report").steps_of("rollback/to_step").tolist() == [at]
    expected = [0.99 ** (2 * done) for done in range(40, 110 - at)]
    assert history.window()["loss"][at:].tolist() == pytest.approx(expected, rel=1e-5)


def test_the_speed_leaves_the_sessions_checkpoints_out(tmp_path):
    now, history = [0.0], ss.History()

    class Slow(v1.train.CheckpointSaverListener, ss.Callback):
        def after_save(self, session, step):
            now[0] += 100

        def on_step_end(self, tracker):
            now[0] += 0.5

    train_op = Model().build().train_op
    saver = v1.train.CheckpointSaverHook(str(tmp_path), save_steps=3, listeners=[Slow()])
    tracker = ss.Tracker([history, Slow(), ss.Throughput(clock=lambda: now[0])], flush_every=2)
    run(train_op, 8, saver, TrackerHook(tracker))
    assert set(history.window()["speed/steps_per_second"].tolist()) == {2}
