"""The private names of TensorFlow that the adapter relies on."""

from __future__ import annotations

import inspect
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.eager import context

from stepsignal.adapters.hooking import require_names

_TESTED = "1.15, 2.15 and 2.22"


def check(graph: Any) -> None:
    require_names(tf, _TESTED, graph, "_unsafe_unfinalize")
    require_names(tf, _TESTED, tf.Operation, "_get_control_flow_context")


@contextmanager
def reopened(graph: Any) -> Iterator[None]:
    """Let ops be added to a graph that a session has made final."""
    was_final = graph.finalized
    graph._unsafe_unfinalize()
    try:
        with graph.as_default():
            yield
    finally:
        if was_final:
            graph.finalize()


def eager_seeds() -> tuple[int, Any] | None:
    """The global seed, if one is set, and the generator that gives each eager op its own."""
    eager = context.context()
    require_names(tf, _TESTED, eager, "_seed")
    if eager._seed is None:
        return None
    require_names(tf, _TESTED, eager, "_rng")
    return int(eager._seed), eager._rng


def place_among_workers(strategy: Any) -> tuple[int, int]:
    """This process's rank among those that train in step, and their number."""
    extended: Any = getattr(strategy, "extended", None)
    if "CollectiveAllReduceExtended" not in [kind.__name__ for kind in type(extended).__mro__]:
        return 0, 1
    require_names(tf, _TESTED, extended, "_num_workers", "_task_type")
    if extended._num_workers == 1 or extended._task_type == "evaluator":
        return 0, 1
    require_names(tf, _TESTED, extended, "_id_in_cluster")
    return extended._id_in_cluster, extended._num_workers


def coordinator() -> Any:
    """The client of the service that ``MultiWorkerMirroredStrategy`` starts."""
    return context.context()


def has_coordinator() -> bool:
    return getattr(coordinator(), "coordination_service", None) is not None


def coordinated_jobs() -> list[tuple[str, int]]:
    """The name and size of each, in the order of the ranks."""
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
    """From ``begin``: return the session, and the variables of any Estimator that runs it.

    TensorFlow shows a hook neither, so they are looked up among the callers.
    """
    kinds = tf.compat.v1.train.MonitoredSession, tf.compat.v1.train.SingularMonitoredSession
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), kinds)
    ):
        frame = frame.f_back
    monitored = frame and frame.f_locals["self"]
    variables: dict[str, Any] = {}
    while frame and frame.f_globals.get("__name__", "").startswith("tensorflow"):
        if frame.f_globals["__name__"].startswith("tensorflow_estimator"):
            variables = {**frame.f_locals, **variables}
            if frame.f_code.co_name in ("train", "evaluate", "predict"):
                break  # any further ones are of the training that has begun this evaluation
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
    """The caller's own list stays as it is, and ``begin`` goes on through that."""
    monitored._hooks = hooks


def last_step_of(stop_hook: Any) -> Any:
    return getattr(stop_hook, "_last_step", None)  # a subclass may have its own


def saver_of(saver_hook: Any) -> tuple[Any, str]:
    """Its ``Saver``, and the path to which that adds the step."""
    return saver_hook._get_saver(), saver_hook._save_path


def listen_first(undo: ExitStack, saver_hook: Any, listener: Any) -> None:
    """Ahead of the one that evaluates."""
    listeners = saver_hook._listeners
    listeners.insert(0, listener)
    undo.callback(listeners.remove, listener)


def traced_functions() -> dict[str, Callable[[], Any]]:
    """By name, what fetches the definition of each live ``tf.function``. 1.15 cannot list them."""
    eager = context.context()
    names = eager.list_function_names() if hasattr(eager, "list_function_names") else ()
    return {name: partial(eager.get_function_def, name) for name in names}


def control_flow_context(op: Any) -> Any:
    return op._get_control_flow_context()


def inner_graphs(op: Any) -> list[Any]:
    """Those of a branch or a loop in the new control flow."""
    graphs = (getattr(op, name, None) for name in ("_true_graph", "_false_graph", "_body_graph"))
    return [graph for graph in graphs if graph is not None]


def given_rate(optimizer: Any) -> Any:
    """Of a schedule, ``learning_rate`` may be just one value."""
    rate = getattr(optimizer, "_learning_rate", None)
    return getattr(optimizer, "learning_rate", None) if rate is None else rate


def update_count(optimizer: Any) -> Any:
    """The variable that schedules go by. Under accumulation, ``iterations`` is a quotient."""
    count = getattr(optimizer, "_iterations", None)
    return getattr(optimizer, "iterations", None) if count is None else count


def averages_of(optimizer: Any, weights: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each weight that the optimizer averages, with its average."""
    if not getattr(optimizer, "use_ema", False):
        return []
    places = "_index_dict" if hasattr(optimizer, "_index_dict") else "_trainable_variables_indices"
    require_names(tf, _TESTED, optimizer, "_var_key", places, "_model_variables_moving_average")
    found = [(one, getattr(optimizer, places).get(optimizer._var_key(one))) for one in weights]
    averages = optimizer._model_variables_moving_average
    return [(one, averages[place]) for one, place in found if place is not None]


def read_only_inputs(op: Any) -> Any:
    try:
        return op.get_attr("_read_only_resource_inputs")
    except ValueError:
        return ()
