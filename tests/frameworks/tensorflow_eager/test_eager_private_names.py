"""What becomes of an eager loop if a release of TensorFlow renames one of its private names."""

from importlib import import_module

import pytest
import tensorflow as tf

import stepsignal as ss
from renaming import gone, renamed
from tf_private import EAGER_NAMES, GROUP_NAMES, action_called

IS_KERAS_3 = hasattr(tf.keras, "ops")
OF_OTHER_KERAS = ["_index_dict"] if IS_KERAS_3 else ["_trainable_variables_indices", "_iterations"]


def train(*callbacks):
    tf.random.set_seed(0)
    adapter, history = import_module("stepsignal.adapters.tensorflow"), ss.History()
    accumulation = {"gradient_accumulation_steps": 2} if IS_KERAS_3 else {}
    optimizer = tf.keras.optimizers.SGD(0.25, use_ema=True, **accumulation)
    controls = adapter.TensorFlowControls(weight=tf.Variable(1.0), optimizer=optimizer)
    with ss.Tracker([history, *callbacks], controls=controls) as tracker:
        for number in tracker.steps(range(2)):
            tracker.record(loss=tf.constant(number))
    return [row["loss"] for row in history.window().rows()]


@pytest.mark.parametrize("name", sorted(EAGER_NAMES.keys() - OF_OTHER_KERAS))
def test_recording_goes_on_and_the_action_is_refused(name, tmp_path, caplog):
    action = EAGER_NAMES[name]
    with renamed(name):
        assert train() == [0, 1]
        if action is None:
            for _ in range(2):
                train(action_called("Resume", tmp_path), action_called("Snapshot", tmp_path))
            assert caplog.text.count(gone(name)) == 1
        else:
            said = {"context": "_seed", "_index_dict": "_trainable_variables_indices"}
            lacking = said.get(name, gone(name))
            with pytest.raises(ValueError, match=f"{action} cannot work.*{lacking}"):
                train(action_called(action, tmp_path))
            assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", GROUP_NAMES)
def test_only_a_group_needs_the_names_of_the_cluster(name):
    with renamed(name):
        assert train() == [0, 1]
        internals = import_module("stepsignal.adapters.tensorflow.internals")
        # This strategy has no cluster, so the second question of a group is asked by hand.
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        with pytest.raises(RuntimeError, match=gone(name)):
            import_module("stepsignal.adapters.tensorflow").DistributedGroup(strategy)
            internals.coordinated_jobs()
