"""A branch has the parent's running state, and the rate or the schedule of the script's graph."""

import pytest
import tensorflow as tf

import stepsignal as ss
from stepsignal.adapters.tensorflow import TrackerHook
from tf_model import session, v1


def train(folder, rate_at, steps, model_dir=None, **options):
    """Every gradient is -1. Return the weight."""
    with tf.Graph().as_default():
        step, weight = v1.train.get_or_create_global_step(), v1.get_variable("w", initializer=0.0)
        loss = -weight
        update = v1.train.MomentumOptimizer(rate_at(step), 0.5).minimize(loss, step)
        hook = TrackerHook(
            ss.Tracker(ss.defaults(folder, **options), total_steps=steps), {"loss": loss}
        )
        with session(hook, checkpoint_dir=model_dir and str(model_dir)) as monitored:
            while not monitored.should_stop():
                monitored.run(update)
    (checkpoint,) = folder.glob(f"snapshots/{steps}/model.ckpt.index")
    return tf.train.load_variable(str(checkpoint.with_suffix("")), "w")


def test_a_constant_is_replaced_by_a_schedule_over_a_variable(tmp_path):
    def halving(step):
        base = v1.get_variable("lr", initializer=2.0, trainable=False)
        return v1.train.exponential_decay(base, step, 1, 0.5)

    assert train(tmp_path / "a", lambda step: 1.0, 2) == 1 + 1.5
    options = {"start_from": tmp_path / "a", "model_dir": tmp_path / "own"}
    assert train(tmp_path / "b", halving, 3, **options) == 2.5 + 1.75 / 2
    assert train(tmp_path / "b", halving, 4, **options) == 2.5 + 1.75 / 2 + 1.875 / 4


def test_the_parents_folder_of_checkpoints_is_refused(tmp_path):
    train(tmp_path / "a", lambda step: 1.0, 2, tmp_path / "own")
    with pytest.raises(ValueError, match="give the trainer a new folder"):
        train(tmp_path / "b", lambda step: 2.0, 3, tmp_path / "own", start_from=tmp_path / "a")


def test_the_error_for_a_graph_of_another_shape_names_before_load(tmp_path):
    def with_another_weight(step):
        v1.get_variable("new", initializer=0.0)
        return 1.0

    train(tmp_path, lambda step: 1.0, 1)
    with pytest.raises(ValueError, match=r"(?s)NotFoundError.*before_load=function"):
        train(tmp_path, with_another_weight, 2)
