"""Every private name of TensorFlow that the adapter uses, with what needs it."""

import stepsignal as ss

#: For each, an action that is refused without it, and whether recording gives a warning.
SESSION_NAMES = {
    "_hooks": ("Snapshot", True),
    "_save_path": ("Snapshot", True),
    "_listeners": ("Resume", True),
    "_get_saver": ("Snapshot", False),
    "_timer": ("Snapshot", False),
    "_unsafe_unfinalize": ("Snapshot", False),
    "_last_step": ("Resume", False),
    "_true_graph": ("OptimizerSettings", False),
    "_false_graph": ("OptimizerSettings", False),
    "_body_graph": ("OptimizerSettings", False),
    "_read_only_resource_inputs": (None, False),
}
#: For each, an action that `TensorFlowControls` refuses without it. None means only a warning.
EAGER_NAMES = {
    "context": "Snapshot",  # of the module tensorflow.python.eager.context
    "_seed": "Snapshot",
    "_rng": "Resume",
    "_learning_rate": "Decay",
    "_iterations": "Rollback",
    "_var_key": "Rollback",
    "_index_dict": "Rollback",  # Keras 2
    "_trainable_variables_indices": "Rollback",  # Keras 3
    "_model_variables_moving_average": "Rollback",
    "list_function_names": None,
    "get_function_def": None,
}
#: `DistributedGroup` cannot be made without these.
GROUP_NAMES = [
    "_num_workers",
    "_task_type",
    "_id_in_cluster",
    "coordination_service",
    "get_task_states",
    "set_config_key_value",
    "get_config_key_value",
    "delete_config_key_value",
]
#: These are keys in a checkpoint. Without one, a branch to another kind of rate fails to load.
CHECKPOINT_NAMES = ["_trainable_variables", "_variables"]
#: These are read from the stack, and are public arguments of `Estimator.evaluate`.
ESTIMATOR_ARGUMENTS = ["self", "input_fn", "checkpoint_path", "name"]


def action_called(name, folder):
    return {
        "Snapshot": ss.Snapshot(folder / "snapshot", ss.Every(1, at_start=True)),
        "Resume": ss.Resume(folder / "snapshot"),
        "Decay": ss.Decay("lr", 0.5, ss.At(1)),
        "Rollback": ss.Rollback(folder / "snapshot", ss.Spike()),
    }[name]
