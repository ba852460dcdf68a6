import pytest
import tensorflow as tf

import stepsignal as ss
from stepsignal.adapters.tensorflow import Outfeed, TrackerHook
from tf_model import Model, next_of, ones, quartering, run, session, v1, with_loss_scale

pytestmark = pytest.mark.usefixtures("control_flow")


def tracked(outfeed):
    history = ss.History()
    return TrackerHook(ss.Tracker([history]), outfeed), history


def assert_steps(history, count):
    assert history.window().steps.tolist() == list(range(1, count + 1))
    assert history.window()["loss"].tolist() == quartering(1, count)


@pytest.mark.parametrize("xla", [False, True])
def test_every_inner_step_arrives_and_checkpoints_stay_clean(xla, tmp_path):
    model, outfeed = Model(), Outfeed(5)
    loop = (
        tf.xla.experimental.compile(lambda: model.loop(4, outfeed))
        if xla
        else model.loop(4, outfeed)
    )
    hook, history = tracked(outfeed)
    for _ in range(2):
        run(loop, 2, hook, checkpoint_dir=str(tmp_path))
    assert_steps(history, 16)
    assert [name for name, _ in tf.train.list_variables(str(tmp_path))] == ["global_step", "weight"]


@pytest.mark.parametrize("caught", [False, True])
def test_a_loop_that_the_input_cuts_short_keeps_its_steps(caught):
    model, outfeed = Model(), Outfeed(4)
    loop = model.loop(4, outfeed, next_of(ones(10)))
    hook, history = tracked(outfeed)
    with session(hook) as monitored:
        monitored.run(loop)
        monitored.run(loop)
        if caught:
            with pytest.raises(tf.errors.OutOfRangeError):
                monitored.run(loop)
            assert monitored.run(model.step) == hook.tracker.step == 10
        else:
            monitored.run(loop)
    assert_steps(history, 10)


def test_more_steps_than_the_capacity_is_an_error():
    outfeed = Outfeed(3)
    hook, history = tracked(outfeed)
    with pytest.raises(ValueError, match="5 steps.*at least 5"):
        run(Model().loop(5, outfeed), 1, hook)
    assert history.window().steps_of("loss").tolist() == [3, 4, 5]
    assert history.window()["loss"].tolist() == quartering(3, 5)


def test_a_write_that_the_loop_does_not_run_is_an_error():
    model, outfeed = Model(), Outfeed(3)
    outfeed.write({"loss": 1.0})
    with pytest.raises(ValueError, match="written 0 times.*rose by 3"):
        run(model.loop(3), 1, tracked(outfeed)[0])


def test_values_need_one_fixed_shape():
    outfeed = Outfeed(3)
    with pytest.raises(ValueError, match="'x' needs a fixed shape"):
        outfeed.write({"x": tf.compat.v1.placeholder(tf.float32, [None])})
    outfeed.write({"x": 1.0})
    with pytest.raises(ValueError, match="every write must"):
        outfeed.write({"y": 1.0})


def scaled_loop(batches, outfeed, is_write_last=True):
    """Return a loop of four iterations that halve the weight, unless their batch overflows."""
    with v1.variable_scope("", use_resource=True):
        step, weight = v1.train.get_or_create_global_step(), v1.get_variable("w", initializer=1.0)
        optimizer = with_loss_scale(v1.train.GradientDescentOptimizer(0.25))
    take = next_of(tf.data.Dataset.from_tensor_slices(batches))

    def body(done):
        with tf.control_dependencies([done]):
            loss = tf.square(weight.read_value() * take())
            actions = [
                lambda: optimizer.minimize(loss, step),
                lambda: outfeed.write({"loss": loss}),
            ]
            first, second = actions if is_write_last else actions[::-1]
            with tf.control_dependencies([first()]), tf.control_dependencies([second()]):
                return done + 1

    return tf.while_loop(lambda done: done < 4, body, [0], parallel_iterations=1)


def test_the_writes_of_updates_that_a_loss_scaler_skips_are_in_no_row():
    outfeed, bad = Outfeed(5), 1e30
    loop = scaled_loop([bad, 1, 1, bad, bad, bad, bad, bad, 1, bad, 1, 1, bad, 1], outfeed)
    hook, history = tracked(outfeed)
    run(loop, 4, hook)
    assert_steps(history, 6)


def test_a_write_before_an_update_that_is_skipped_is_an_error():
    outfeed = Outfeed(4)
    loop = scaled_loop([1, 1, 1, 1e18], outfeed, is_write_last=False)
    with pytest.raises(ValueError, match="written 4 times.*rose by 3.*after the update"):
        run(loop, 1, tracked(outfeed)[0])
