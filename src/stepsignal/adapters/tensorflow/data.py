"""Gives a ``tf.data`` pipeline the training step: the live one, or each batch's exact one."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import tensorflow as tf

from stepsignal.adapters.tensorflow.graph import ancestors, v1
from stepsignal.progress.live import LiveProgress
from stepsignal.support import checks
from stepsignal.support.errors import logger


def step_tensor(progress: LiveProgress) -> Any:
    """Return the step as an int64 scalar.

    Call this inside the function given to ``filter`` or ``map``.
    """
    checks.instance("progress", progress, LiveProgress)
    step = tf.numpy_function(lambda: np.int64(progress.step), [], tf.int64)
    return tf.reshape(step, [])


def curriculum(
    dataset: Any,
    keep: Callable[[Any, Any], Any],
    *,
    batch_size: int,
    start_step: Any = 0,
    max_rejections: int = 100_000,
    replay: bool | None = None,
) -> Any:
    """Cycle through ``dataset``, and yield the examples for which ``keep(example, step)`` holds.

    Batch the result by ``batch_size``: ``step`` is then the number of steps completed when that
    batch is trained on. It is an error if ``keep`` rejects ``max_rejections`` examples in a row.

    With ``replay``, a later ``start_step`` gives the same batches as a run from step 0 would,
    because ``keep`` is also called for the steps before it. Without ``replay``, that step begins
    at the first example. By default, it replays if ``start_step`` is a tensor and not a number.
    """
    checks.instance("dataset", dataset, tf.compat.v2.data.Dataset)
    checks.function("keep", keep)
    checks.whole_number("batch_size", batch_size, 1)
    checks.whole_number("max_rejections", max_rejections, 1)
    if not tf.is_tensor(start_step):
        checks.whole_number("start_step", start_step, 0)
        if start_step and replay is None:
            logger.warning(
                "the curriculum begins step %d at the dataset's first example; pass replay=True "
                "to go on after a resume, or replay=False if this is meant",
                start_step,
            )
    replay = bool(tf.is_tensor(start_step)) if replay is None else replay
    checks.instance("replay", replay, bool)

    def judge(state: Any, example: Any) -> Any:
        position, rejections, start = state
        step = position // batch_size
        kept = tf.reshape(tf.cast(keep(example, step), tf.bool), [])
        rejections = tf.where(kept, tf.zeros_like(rejections), rejections + 1)
        is_stuck, is_due = rejections >= max_rejections, position >= start
        message = f"keep rejected {max_rejections} examples in a row at step"
        with _unless(tf.logical_and(is_stuck, is_due), message, step):
            # Data that does not fit an earlier step was not trained on then, so the replay ends.
            position = tf.where(is_stuck, start, position + tf.cast(kept, tf.int64))
            verdict = tf.logical_and(kept, is_due), example
            return (position, rejections % max_rejections, start), verdict

    start = tf.cast(tf.convert_to_tensor(start_step), tf.int64) * batch_size
    if not tf.executing_eagerly():
        v1.add_to_collection(_Start, start)
    zero = tf.constant(0, tf.int64)
    first_position = zero if replay else start
    state = (first_position, zero, start)
    examples = _cycle(dataset)
    if hasattr(examples, "scan"):
        judged = examples.scan(state, judge)
    else:
        judged = examples.apply(tf.data.experimental.scan(state, judge))
    return judged.filter(lambda kept, example: kept).map(lambda kept, example: example)


class _Start:
    """The key of the graph collection that holds each curriculum's start position.

    Unlike a string key, it stays out of saved graphs.
    """


def curricula_in(graph: Any) -> list[Any]:
    """Return the iterator initializers that start a curriculum, except any that need a feed."""
    starts = {start.op for start in graph.get_collection(_Start)}
    if not starts:
        return []
    found = []
    for op in graph.get_operations():
        if op.type != "MakeIterator":
            continue
        needed = ancestors([op])
        if starts & needed and not any(ancestor.type == "Placeholder" for ancestor in needed):
            found.append(op)
    return found


def _cycle(dataset: Any) -> Any:
    """Repeat the dataset for ever. Raise if a pass is empty, where ``repeat`` ends silently."""

    def fail(index: Any) -> Any:
        with _unless(index >= 0, "the curriculum's dataset is empty, or cannot start again"):
            return tf.identity(index)

    failing = tf.data.Dataset.zip((tf.data.Dataset.range(1).map(fail), dataset))
    return dataset.repeat().concatenate(failing.map(lambda index, example: example))


def _unless(failed: Any, *message: Any) -> Any:
    """Return a context whose ops run after a check, which raises ``message`` if ``failed``."""
    check = tf.raw_ops.Assert(condition=tf.logical_not(failed), data=list(message))
    return tf.control_dependencies([check])
