"""Places an optax schedule that a snapshot lacks.

A schedule is code, and its only state is a count of updates. A fixed rate has no such count, so the
state of an optimizer gains or loses that leaf when the script replaces one with the other.
"""

from __future__ import annotations

from itertools import takewhile
from typing import Any, Mapping

from jax.tree_util import keystr


def is_count(name: str) -> bool:
    """Return whether a leaf's path, as text, is that of a count in a state of optax.

    Under Flax NNX the count is a variable, whose leaf is its ``value``.
    """
    return name.endswith((".count", ".count.value"))


def count_for(where: Any, saved: Mapping[Any, Any], step: int | None) -> int:
    """Return the nearest saved count under the same key of the state, such as Adam's, or ``step``.

    That count is the better one, since a step may make several updates, or none.
    """

    def shared_keys(path: Any) -> int:
        return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(path, where))))

    counts = [path for path in saved if is_count(keystr(path)) and shared_keys(path)]
    if counts:
        return int(saved[max(counts, key=shared_keys)])
    if step is None:
        raise ValueError(f"the snapshot lacks state{keystr(where)}; pass it as start_from")
    return step
