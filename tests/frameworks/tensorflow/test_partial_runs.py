"""Runs that train without moving the global step."""

import pytest
import tensorflow as tf

import stepsignal as ss
from stepsignal.adapters.tensorflow import TrackerHook
from tf_model import session, v1, with_loss_scale

OVERFLOW = 1e18  # the loss is finite, and its scaled gradient is not


def variable(name, value, **options):
    return v1.get_variable(name, initializer=value, use_resource=True, **options)


def losses_of(train_op, x, batches):
    history = ss.History()
    with session(TrackerHook(ss.Tracker([history]))) as monitored:
        for batch in batches:
            monitored.run(train_op, {x: batch})
    assert history.window().steps.tolist() == list(range(1, len(history.window()) + 1))
    return history.window()["loss"].tolist()


@pytest.fixture
def model():
    """The rate is 0 in these tests, so a batch's loss is its square."""
    with v1.variable_scope("", use_resource=True):
        step = v1.train.get_or_create_global_step()
    x, weight = v1.placeholder(tf.float32, []), variable("weight", 1.0)
    return x, weight, tf.square(weight * x, name="loss"), step


@pytest.mark.usefixtures("control_flow")
def test_the_loss_of_a_skipped_update_is_in_no_step(model):
    x, _, loss, step = model
    scaler = with_loss_scale(v1.train.GradientDescentOptimizer(0.0))
    batches = [OVERFLOW, 1, OVERFLOW, OVERFLOW, 2, 3]
    assert losses_of(scaler.minimize(loss, step), x, batches) == [1, 4, 9]


@pytest.mark.usefixtures("control_flow")
@pytest.mark.parametrize("form", ["no scaler", "one condition", "nested", "added to the step"])
def test_one_train_op_accumulates_and_skips(model, form):
    x, weight, loss, step = model
    total, runs = variable("total", 0.0, trainable=False), variable("runs", 0, trainable=False)
    summed = total.assign_add(tf.gradients(loss * 2**15, weight)[0])
    is_due, is_finite = tf.equal(runs.assign_add(1) % 2, 0), tf.math.is_finite(summed)

    def apply():
        optimizer = v1.train.GradientDescentOptimizer(0.0)
        return tf.group(optimizer.apply_gradients([(summed, weight)], step))

    if form == "added to the step":
        update = step.assign_add(tf.cast(is_due & is_finite, tf.int64))
    elif form == "nested":
        update = tf.cond(is_due, lambda: tf.cond(is_finite, apply, tf.no_op), tf.no_op)
    else:
        update = tf.cond(is_due if form == "no scaler" else is_due & is_finite, apply, tf.no_op)
    with tf.control_dependencies([update, summed]):
        train_op = total.assign(tf.where(is_due, 0.0, summed))
    overflowing = [] if form == "no scaler" else [OVERFLOW, 7]
    assert losses_of(train_op, x, [1, 3, *overflowing, 2, 4]) == [5, 10]


def gan():
    """Each of the discriminator's updates halves its weight, and the generator's stays 1."""
    real, noise = v1.placeholder(tf.float32, []), v1.placeholder(tf.float32, [])
    g, d = variable("g", 1.0), variable("d", 1.0)
    read = d.read_value()
    fake = g * noise
    g_loss = tf.square(fake - 0 * read, name="loss")
    d_loss = tf.square(read * real + 0 * fake)
    step = v1.train.get_or_create_global_step()
    g_op = v1.train.GradientDescentOptimizer(0.0).minimize(g_loss, step, [g])
    d_op = v1.train.GradientDescentOptimizer(0.25).minimize(d_loss, var_list=[d])

    def train(tensors, feeds_all=False):
        history = ss.History()
        with session(TrackerHook(ss.Tracker([history]), tensors)) as monitored:
            for _ in range(2):
                for _ in range(2):
                    monitored.run(d_op, {real: 1, noise: 10})
                monitored.run(g_op, {noise: 2, **({real: 100} if feeds_all else {})})
        return history.window()

    return g_loss, d_loss, train


@pytest.mark.parametrize("feeds_all", [False, True])
def test_a_gan_has_each_loss_under_its_own_name(feeds_all):
    g_loss, d_loss, train = gan()
    window = train({"loss/G": g_loss, "loss/D": d_loss}, feeds_all)
    assert window["loss/G"].tolist() == [4, 4]
    assert window["loss/D"].tolist() == [(1 + 1 / 4) / 2, (1 / 16 + 1 / 64) / 2]


def test_a_discriminator_is_no_micro_batch_and_gets_a_warning():
    with pytest.warns(UserWarning, match="without moving the global step.*'loss/D'"):
        assert gan()[2](None)["loss"].tolist() == [4, 4]


def test_of_two_passes_the_loss_is_the_first_ones(model):
    x, weight, loss, step = model
    gradient, shift = tf.gradients(loss, weight)[0], variable("shift", 0.0, trainable=False)
    with tf.control_dependencies([loss]):
        climb = weight.assign_add(shift.assign(tf.sign(gradient)))
    with tf.control_dependencies([loss, gradient]), tf.control_dependencies(
        [weight.assign_sub(shift)]
    ):
        descend = v1.train.GradientDescentOptimizer(0.125).apply_gradients(
            [(gradient, weight)], step
        )
    history = ss.History()
    with session(TrackerHook(ss.Tracker([history]))) as monitored:
        for op in (climb, descend) * 3:
            monitored.run(op, {x: 1})
    assert history.window()["loss"].tolist() == [1, 1 / 4, 1 / 64]
