import numpy as np
import pytest
import tensorflow as tf

import stepsignal as ss
from helpers import check_page, recorded, run_python
from stepsignal.adapters.tensorflow import Outfeed, curriculum, step_tensor
from tf_model import ones, quartering


def test_tensors_and_variables_are_values():
    history, weight = ss.History(), tf.Variable([1.0, 2.0])
    with ss.Tracker([history]) as tracker:
        tracker.record(
            weight=weight,
            big=tf.constant(2**62 + 1, tf.int64),
            brain=tf.constant([1.5], tf.bfloat16),
            text=tf.constant("é"),
        )
        weight.scatter_nd_update([[0]], [9.0])
    window = history.window()
    assert [window[name][0].tolist() for name in window.names] == [[1, 2], 2**62 + 1, [1.5], "é"]
    assert window["brain"].dtype == np.float32


def test_a_traced_tensor_is_refused():
    with pytest.raises(TypeError, match="'x'.*graph tensor"):
        tf.function(lambda x: recorded({"x": x}), autograph=False)(tf.constant(1.0))


def test_values_on_another_device_are_held_until_the_window_closes(tmp_path):
    code = """
    import os
    os.environ["TF_XLA_FLAGS"] = "--tf_xla_enable_xla_devices"
    import tensorflow as tf
    import stepsignal as ss
    from stepsignal.arrays.tensorflow import hold
    from stepsignal.arrays.pending import Pending

    history = ss.History()
    with tf.device("/device:XLA_CPU:0"), ss.Tracker([history]) as tracker:
        weight = tf.Variable(1.0)
        assert type(hold(weight)) is Pending
        for _ in range(3):
            tracker.record(weight=weight, double=weight * 2)
            weight.assign_add(1.0)
    assert history.window()["weight"].tolist() == [1, 2, 3]
    assert history.window()["double"].tolist() == [2, 4, 6]
    """
    result = run_python(code, tmp_path)
    assert result.returncode == 0, result.stderr


class Trainer(tf.Module):
    def __init__(self, capacity):
        self.weight = tf.Variable(1.0, dtype=tf.float64)
        self.outfeed = Outfeed(capacity)

    def loop(self, count, next_scale=lambda: 1.0):
        for _ in tf.range(count):
            loss = tf.square(self.weight * next_scale())
            self.weight.assign(loss / self.weight / 2)
            self.outfeed.write({"loss": loss, "small": loss < 0.1})


@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
def test_every_inner_step_arrives(mode, tmp_path):
    trainer, history = Trainer(5), ss.History()
    loop = trainer.loop if mode == "eager" else tf.function(trainer.loop, jit_compile=mode == "xla")
    with ss.Tracker([history]) as tracker:
        for count in (4, 0, 5, 3):
            loop(tf.constant(count))
            assert trainer.outfeed.record(tracker) == count
        loop(tf.constant(6))
        with pytest.raises(ValueError, match="at least 6"):
            trainer.outfeed.record(tracker)
    assert history.window()["loss"].tolist() == quartering(1, 12) + quartering(14, 18)
    assert history.window()["small"].tolist()[:3] == [False, False, True]
    saved = tf.train.Checkpoint(trainer=trainer).save(str(tmp_path / "saved"))
    assert [name for name, _ in tf.train.list_variables(saved) if "trainer" in name] == [
        "trainer/weight/.ATTRIBUTES/VARIABLE_VALUE"
    ]


def test_a_loop_that_the_input_cuts_short_keeps_its_steps():
    trainer, history, data = Trainer(4), ss.History(), iter(ones(6))
    loop = tf.function(lambda: trainer.loop(4, data.get_next))
    with ss.Tracker([history]) as tracker, pytest.raises(tf.errors.OutOfRangeError):
        while True:
            try:
                loop()
            finally:
                trainer.outfeed.record(tracker)
    assert history.window()["loss"].tolist() == quartering(1, 6)


def test_the_step_is_live_and_the_curriculum_exact_in_an_eager_pipeline():
    progress = ss.LiveProgress()
    kept = curriculum(tf.data.Dataset.range(99), tf.equal, batch_size=1, start_step=tf.constant(2))
    dataset = kept.map(lambda x: (x, step_tensor(progress))).take(60)
    with ss.Tracker([progress], start_step=2) as tracker:
        for x, seen in dataset:
            assert int(seen) <= int(x) == tracker.step == int(step_tensor(progress))
            tracker.record()
    assert int(seen) > 2


def test_the_example_in_the_manual(tmp_path):
    check_page("docs/tensorflow.md", tmp_path, "Eager loops", eager=10)
