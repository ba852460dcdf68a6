"""Wraps the private names of TensorFlow that the adapter relies on.

A function called ``lack_for_...`` returns a sentence about a name that this release lacks, or None.
Whatever needs the name asks it before the first step. A step's row needs none of them.
"""

from __future__ import annotations

import inspect
import sys
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any, Callable, Iterator, Sequence

import tensorflow as tf

from stepsignal.adapters import private
from stepsignal.adapters.hooking import replace

v1 = tf.compat.v1
_TESTED = "1.15, 2.15 and 2.22"
_lacking = partial(private.lacking, tf, _TESTED)
_require = partial(private.require_names, tf, _TESTED)
_INNER_GRAPHS = {"If": ("_true_graph", "_false_graph"), "While": ("_body_graph",)}


def lack_for_reopening(graph: Any) -> str | None:
    return _lacking(graph, "_unsafe_unfinalize")


@contextmanager
def reopened(graph: Any) -> Iterator[None]:
    """Let ops be added to a graph, even if it has been finalized."""
    with ExitStack() as undo, graph.as_default():
        if graph.finalized:
            graph._unsafe_unfinalize()
            undo.callback(graph.finalize)
        yield


def starting_session() -> tuple[Any, dict[str, Any]]:
    """Return the monitored session that is starting, and the arguments of any Estimator's call.

    Call this from a hook's ``begin``. TensorFlow shows a hook neither of the two, so they are
    looked up in the callers' frames, of which only those of public functions are read.
    """
    kinds = v1.train.MonitoredSession, v1.train.SingularMonitoredSession
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), kinds)
    ):
        frame = frame.f_back
    monitored = None if frame is None else frame.f_locals["self"]
    while frame and frame.f_globals.get("__name__", "").startswith("tensorflow"):
        is_estimators = frame.f_globals["__name__"].startswith("tensorflow_estimator")
        if is_estimators and frame.f_code.co_name in ("train", "evaluate", "predict"):
            return monitored, dict(frame.f_locals)
        frame = frame.f_back
    return monitored, {}


def lack_for_hooks(monitored: Any) -> str | None:
    return _lacking(monitored, "_hooks")


def hooks_of(monitored: Any) -> list[Any]:
    return list(monitored._hooks)


def set_hooks(monitored: Any, hooks: list[Any]) -> None:
    """Give a starting session other hooks for good. Its loop over ``begin`` keeps the old list."""
    replace(ExitStack(), monitored, "_hooks", hooks)


def lack_for_last_step() -> str | None:
    return _lacking(v1.train.StopAtStepHook(1), "_last_step")


def last_step_of(stop_hook: Any) -> Any:
    return getattr(stop_hook, "_last_step", None)  # a subclass may have its own


class SaverHook:
    """The private side of a ``CheckpointSaverHook``."""

    def __init__(self, hook: Any) -> None:
        self._hook = hook
        self.lack_for_listening = _lacking(hook, "_save_path", "_listeners")
        self.lack_for_saving = _lacking(hook, "_get_saver", "_timer")

    def prefix(self) -> str:
        """Return the path to which the saver adds the step."""
        return str(self._hook._save_path)

    def saver(self) -> Any:
        return self._hook._get_saver()

    def count_from(self, step: int) -> None:
        """Let the hook count the steps to its next save from this one."""
        self._hook._timer.update_last_triggered_step(step)

    def listen_first(self, undo: ExitStack, listener: Any) -> None:
        """Add a listener, ahead of the one that evaluates."""
        self._hook._listeners.insert(0, listener)
        undo.callback(self._hook._listeners.remove, listener)


def lack_for_inner_graphs(op: Any) -> str | None:
    return _lacking(op, *_INNER_GRAPHS.get(op.type, ()))


def inner_graphs(op: Any) -> list[Any]:
    """Return the graphs that can be seen inside a branch or a loop of the new control flow."""
    return [getattr(op, name) for name in _INNER_GRAPHS.get(op.type, ()) if hasattr(op, name)]


def read_only_inputs(op: Any) -> Any:
    """Return the indices of the variables that a call only reads, as far as that is known."""
    try:
        return op.get_attr("_read_only_resource_inputs")
    except ValueError:
        return ()


def eager_context() -> Any:
    """Return the context of eager execution, which is also the coordination service's client."""
    module = sys.modules.get("tensorflow.python.eager.context")
    return getattr(module, "context", object)()  # a bare object lacks each name that is checked


def rank_and_size(strategy: Any) -> tuple[int, int]:
    """Return this process's rank among the workers that train in lockstep, and their number."""
    apis = v1.distribute.experimental, tf.compat.v2.distribute.experimental
    if not any(isinstance(strategy, api.MultiWorkerMirroredStrategy) for api in apis):
        return 0, 1
    extended = strategy.extended
    _require(extended, "_num_workers", "_task_type", "_id_in_cluster")
    if extended._num_workers == 1 or extended._task_type == "evaluator":
        return 0, 1
    return extended._id_in_cluster, extended._num_workers


def may_have_workers() -> bool:
    return getattr(eager_context(), "coordination_service", "unknown") is not None


def coordinated_jobs() -> list[tuple[str, int]]:
    """Return the name and size of each of the cluster's jobs, in the order of the ranks."""
    client = eager_context()
    _require(client, "set_config_key_value", "get_config_key_value", "delete_config_key_value")
    _require(client, "coordination_service", "get_task_states")
    jobs = getattr(client.coordination_service, "coordinated_job_list", ())
    if not (jobs and v1.executing_eagerly_outside_functions()):
        raise RuntimeError(
            "DistributedGroup needs the coordination service that MultiWorkerMirroredStrategy "
            "starts under eager execution; in a session, use stepsignal.adapters.mpi"
        )
    return sorted((job.name, job.num_tasks) for job in jobs)  # "chief", then "worker"


def lack_for_seeds() -> str | None:
    eager = eager_context()
    return _lacking(eager, "_seed") or (None if eager._seed is None else _lacking(eager, "_rng"))


def eager_seeds() -> tuple[int, Any] | None:
    """Return the global seed and the generator that seeds each eager op, or None if unseeded."""
    eager = eager_context()
    return None if eager._seed is None else (int(eager._seed), eager._rng)


def lack_for_functions() -> str | None:
    return _lacking(eager_context(), "list_function_names", "get_function_def")


def traced_functions() -> dict[str, Callable[[], Any]]:
    """Return, by name, a function that fetches the definition of each live ``tf.function``."""
    eager = eager_context()
    return {name: partial(eager.get_function_def, name) for name in eager.list_function_names()}


def lack_for_settings(optimizer: Any) -> str | None:
    """Only the optimizers of Keras 2.11 and later hide their rate, and only some their count."""
    if not hasattr(optimizer, "use_ema"):
        return None
    count = () if hasattr(optimizer.iterations, "assign") else ("_iterations",)
    return _lacking(optimizer, "_learning_rate", *count)


def given_rate(optimizer: Any) -> Any:
    """Return the rate as it was given. Under a schedule, the public one is the current value."""
    rate = getattr(optimizer, "_learning_rate", None)
    return getattr(optimizer, "learning_rate", None) if rate is None else rate


def update_count(optimizer: Any) -> Any:
    """Return the counter that schedules read. Under accumulation, the public one is a quotient."""
    count = getattr(optimizer, "_iterations", None)
    return getattr(optimizer, "iterations", None) if count is None else count


#: In a checkpoint, the names that releases of Keras give an optimizer's fixed rate and its count.
SAVED_RATES = "_learning_rate", "learning_rate"
SAVED_COUNTS = "_iterations", "iterations", "iter"
#: The name that Keras 3 gives there to the weights that an optimizer is built for.
SAVED_WEIGHTS = "_trainable_variables"


def as_saved_optimizer(variables: list[Any], **parts: Any) -> Any:
    """Return an object that a checkpoint takes for an optimizer of Keras 3 with these variables."""
    return tf.train.Checkpoint(_variables=variables, **parts)


def lack_for_averages(optimizer: Any) -> str | None:
    if not getattr(optimizer, "use_ema", False):
        return None
    base = next(kind for kind in type(optimizer).__mro__ if "keras" in kind.__module__)
    return _lack_for_averages(base.__module__.partition(".")[0])


@lru_cache(None)
def _lack_for_averages(keras: str) -> str | None:
    """An optimizer has these names only once it is built, so a small one is built to see them."""
    probe = sys.modules[keras].optimizers.SGD(use_ema=True, name="stepsignal")
    probe.build([tf.Variable(0.0)])
    return _lacking(probe, "_var_key", _index_name(probe), "_model_variables_moving_average")


def _index_name(optimizer: Any) -> str:
    return "_index_dict" if hasattr(optimizer, "_index_dict") else "_trainable_variables_indices"


def averages_of(optimizer: Any, weights: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Return each weight that the optimizer averages, paired with its average."""
    if not getattr(optimizer, "use_ema", False):
        return []
    indices = getattr(optimizer, _index_name(optimizer))
    found = [(weight, indices.get(optimizer._var_key(weight))) for weight in weights]
    averages = optimizer._model_variables_moving_average
    return [(weight, averages[index]) for weight, index in found if index is not None]
