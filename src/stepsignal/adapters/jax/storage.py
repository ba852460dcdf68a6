"""Writes pytrees through Orbax, and reads each leaf back as the type that it was saved with."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import jax
import numpy as np
from jax.tree_util import keystr, tree_leaves, tree_leaves_with_path, tree_map, tree_map_with_path

from stepsignal.adapters.jax.trees import is_key, is_spread, without_nnx_lists


def save(trees: Any, path: str) -> None:
    with _checkpointer() as checkpointer:  # closing it waits for the write to finish
        checkpointer.save(path, without_nnx_lists(tree_map(_savable, trees)))
    if jax.process_index() == 0:
        kinds = {keystr(where): _kind_of(leaf) for where, leaf in tree_leaves_with_path(trees)}
        _kinds_file(path).write_text(json.dumps(kinds))


def load(trees: Any, path: str) -> dict[Any, Any]:
    """Return the saved value of each leaf of the trees, by its path.

    Its type may differ from the leaf's: a sum that starts as the int 0 is a float once it is saved.
    """
    kinds = json.loads(_kinds_file(path).read_bytes())

    def kind_at(where: Any) -> _Kind:
        if keystr(where) not in kinds:
            raise ValueError(f"{path} lacks state{keystr(where)}")
        return _Kind(*kinds[keystr(where)])

    target = tree_map_with_path(lambda where, leaf: _target(leaf, kind_at(where)), trees)
    with _checkpointer() as checkpointer:
        values = tree_leaves(checkpointer.restore(path, without_nnx_lists(target)))
    pairs = zip(tree_leaves_with_path(trees), values)
    return {where: _like(leaf, saved, kind_at(where)) for (where, leaf), saved in pairs}


def _checkpointer() -> Any:
    from orbax.checkpoint import StandardCheckpointer  # it takes seconds to import

    return StandardCheckpointer()


class _Kind(NamedTuple):
    """The type of a saved leaf. ``library`` is "jax", "array", "scalar" or "python"."""

    library: str
    dtype: str
    shape: Sequence[int]


def _kinds_file(path: str) -> Path:
    return Path(path).with_name("kinds.json")


def _savable(leaf: Any) -> Any:
    """Return the leaf in a form that Orbax can save.

    With several processes, Orbax accepts an array that is local to one only as a NumPy array.
    """
    leaf = jax.random.key_data(leaf) if is_key(leaf) else leaf
    stays_jax = isinstance(leaf, jax.Array) and (jax.process_count() == 1 or is_spread(leaf))
    return leaf if stays_jax else np.asarray(leaf)


def _kind_of(leaf: Any) -> _Kind:
    kinds = {"jax": jax.Array, "array": np.ndarray, "scalar": np.generic, "python": object}
    array = _savable(leaf)
    library = next(name for name, kind in kinds.items() if isinstance(leaf, kind))
    return _Kind(library, array.dtype.name, array.shape)


def _target(leaf: Any, kind: _Kind) -> Any:
    """Return the description from which Orbax learns how to restore this leaf."""
    array, dtype = _savable(leaf), jax.numpy.dtype(kind.dtype)
    if isinstance(array, jax.Array) and kind.library == "jax":
        return jax.ShapeDtypeStruct(array.shape, dtype, sharding=array.sharding)
    return np.empty(array.shape or kind.shape, dtype)


def _like(leaf: Any, saved: Any, kind: _Kind) -> Any:
    """Return the saved value as the kind of leaf that it was, on the devices of ``leaf``."""
    if is_key(leaf):
        return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(leaf))
    if kind.library == "jax":
        is_placed = isinstance(saved, jax.Array) or not getattr(leaf, "committed", False)
        return jax.numpy.asarray(saved) if is_placed else jax.device_put(saved, leaf.sharding)
    array = np.asarray(saved)
    if kind.library == "python":
        return array.item()
    return array[()] if kind.library == "scalar" else array
