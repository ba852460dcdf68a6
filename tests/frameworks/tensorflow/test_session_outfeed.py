import pytest
import tensorflow as tf

import stepsignal as ss
from stepsignal.adapters.tensorflow import Outfeed, TrackerHook
from tf_model import Model, next_of, ones, quartering, run, session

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
