"""Wraps the private names of TensorFlow that the adapter relies on."""

from __future__ import annotations

import inspect
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.eager import context

from stepsignal.adapters.private import require_names

_TESTED = "1.15, 2.15 and 2.22"


def check(graph: Any) -> None:
    require_names(tf, _TESTED, graph, "_unsafe_unfinalize")
    require_names(tf, _TESTED, tf.Operation, "_get_control_flow_context")


@contextmanager
def reopened(graph: Any) -> Iterator[None]:
    """Let ops be added to a graph that a session has finalized."""
    was_final = graph.finalized
    graph._unsafe_unfinalize()
    try:
        with graph.as_default():
            yield
    finally:
        if was_final:
            graph.finalize()


def eager_seeds() -> tuple[int, Any] | None:
    """Return the global seed and the generator that seeds each eager op, or None if unseeded."""
    eager = context.context()
    require_names(tf, _TESTED, eager, "_seed")
    if eager._seed is None:
        return None
    require_names(tf, _TESTED, eager, "_rng")
    return int(eager._seed), eager._rng


def rank_and_size(strategy: Any) -> tuple[int, int]:
    """Return this process's rank among the workers that train in lockstep, and their number."""
    extended: Any = getattr(strategy, "extended", None)
    if "CollectiveAllReduceExtended" not in [kind.__name__ for kind in type(extended).__mro__]:
        return 0, 1
    require_names(tf, _TESTED, extended, "_num_workers", "_task_type")
    if extended._num_workers == 1 or extended._task_type == "evaluator":
        return 0, 1
    require_names(tf, _TESTED, extended, "_id_in_cluster")
    return extended._id_in_cluster, extended._num_workers


def coordinator() -> Any:
    """Return the client of the service that ``MultiWorkerMirroredStrategy`` starts."""
    return context.context()


def has_coordinator() -> bool:
    return getattr(coordinator(), "coordination_service", None) is not None


def coordinated_jobs() -> list[tuple[str, int]]:
    """Return the name and size of each of the cluster's jobs, in the order of the ranks."""
    client = coordinator()
    names = (f"{verb}_config_key_value" for verb in ("set", "get", "delete"))
    require_names(tf, _TESTED, client, "coordination_service", "get_task_states", *names)
    jobs = getattr(client.coordination_service, "coordinated_job_list", ())
    if not (jobs and tf.compat.v1.executing_eagerly_outside_functions()):
        raise RuntimeError(
            "DistributedGroup needs the coordination service that MultiWorkerMirroredStrategy "
            "starts under eager execution; in a session, use stepsignal.adapters.mpi"
        )
    return sorted((job.name, job.num_tasks) for job in jobs)  # "chief", then "worker"


def starting_session() -> tuple[Any, dict[str, Any]]:
    """Return the monitored session that is starting, and the locals of any Estimator running it.

    Call this from a hook's ``begin``. TensorFlow shows a hook neither of the two, so they are
    looked up in the callers' frames.
    """
    kinds = tf.compat.v1.train.MonitoredSession, tf.compat.v1.train.SingularMonitoredSession
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), kinds)
    ):
        frame = frame.f_back
    monitored = None if frame is None else frame.f_locals["self"]
    variables: dict[str, Any] = {}
    while frame and frame.f_globals.get("__name__", "").startswith("tensorflow"):
        if frame.f_globals["__name__"].startswith("tensorflow_estimator"):
            variables = {**frame.f_locals, **variables}
            if frame.f_code.co_name in ("train", "evaluate", "predict"):
                break  # any outer frames are of the training that began this evaluation
        frame = frame.f_back
    return monitored, variables


def hooks_of(monitored: Any) -> list[Any]:
    require_names(tf, _TESTED, monitored, "_hooks")
    for hook in monitored._hooks:
        if isinstance(hook, tf.compat.v1.train.CheckpointSaverHook):
            require_names(tf, _TESTED, hook, "_get_saver", "_save_path", "_listeners")
    require_names(tf, _TESTED, tf.compat.v1.train.StopAtStepHook(1), "_last_step")
    return list(monitored._hooks)


def set_hooks(monitored: Any, hooks: list[Any]) -> None:
    """Give a starting session a new list of hooks.

    The caller's own list is not changed, and the session's loop over ``begin`` continues through
    that list.
    """
    monitored._hooks = hooks


def last_step_of(stop_hook: Any) -> Any:
    return getattr(stop_hook, "_last_step", None)  # a subclass may have its own


def saver_of(saver_hook: Any) -> tuple[Any, str]:
    """Return the hook's ``Saver``, and the path prefix to which the saver adds the step."""
    return saver_hook._get_saver(), saver_hook._save_path


def listen_first(undo: ExitStack, saver_hook: Any, listener: Any) -> None:
    """Add a listener to a saver hook, ahead of the listener that evaluates."""
    listeners = saver_hook._listeners
    listeners.insert(0, listener)
    undo.callback(listeners.remove, listener)


def traced_functions() -> dict[str, Callable[[], Any]]:
    """Return, by name, a function that fetches the definition of each live ``tf.function``.

    TensorFlow 1.15 cannot list them, so there the result is empty.
    """
    eager = context.context()
    names = eager.list_function_names() if hasattr(eager, "list_function_names") else ()
    return {name: partial(eager.get_function_def, name) for name in names}


def control_flow_context(op: Any) -> Any:
    return op._get_control_flow_context()


def inner_graphs(op: Any) -> list[Any]:
    """Return the graphs inside a branch or a loop of TensorFlow 2's control flow."""
    graphs = (getattr(op, name, None) for name in ("_true_graph", "_false_graph", "_body_graph"))
    return [graph for graph in graphs if graph is not None]


def given_rate(optimizer: Any) -> Any:
    """Return the learning rate as it was given.

    Under a schedule, the public ``learning_rate`` may be just the current value.
    """
    rate = getattr(optimizer, "_learning_rate", None)
    return getattr(optimizer, "learning_rate", None) if rate is None else rate


def update_count(optimizer: Any) -> Any:
    """Return the counter variable that schedules read.

    Under gradient accumulation, the public ``iterations`` is only a quotient of it.
    """
    count = getattr(optimizer, "_iterations", None)
    return getattr(optimizer, "iterations", None) if count is None else count


def averages_of(optimizer: Any, weights: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Return each weight that the optimizer averages, paired with its average."""
    if not getattr(optimizer, "use_ema", False):
        return []
    table = "_index_dict" if hasattr(optimizer, "_index_dict") else "_trainable_variables_indices"
    require_names(tf, _TESTED, optimizer, "_var_key", table, "_model_variables_moving_average")
    indices = getattr(optimizer, table)
    found = [(weight, indices.get(optimizer._var_key(weight))) for weight in weights]
    averages = optimizer._model_variables_moving_average
    return [(weight, averages[index]) for weight, index in found if index is not None]


def read_only_inputs(op: Any) -> Any:
    try:
        return op.get_attr("_read_only_resource_inputs")
    except ValueError:
        return ()
