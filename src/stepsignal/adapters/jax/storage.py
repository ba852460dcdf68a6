"""Writes pytrees through Orbax, and reads each leaf back as the type that it was saved with."""

from __future__ import annotations

import json
from importlib import import_module
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence

import jax
import numpy as np
from jax.tree_util import (
    keystr,
    tree_flatten_with_path,
    tree_leaves,
    tree_leaves_with_path,
    tree_map_with_path,
)

from stepsignal.adapters.jax import regions
from stepsignal.adapters.jax.leaves import Leaf, copy_shards, find_non_finite
from stepsignal.adapters.jax.trees import is_key, is_spread, without_nnx_lists
from stepsignal.staging.buffers import HostBuffers
from stepsignal.staging.controls import WrittenPart


class Saving:
    """What this process writes of the trees. It reads their arrays until `copy_into` is called."""

    def __init__(self, trees: Any) -> None:
        pairs, self._structure = tree_flatten_with_path(trees)
        self._leaves = [Leaf(where, value) for where, value in pairs]

    def copy_into(self, buffers: HostBuffers) -> None:
        copy_shards(self._leaves, buffers)

    def find_non_finite(self) -> dict[str, float]:
        numbers = (leaf for leaf in self._leaves if leaf.library != "python")
        return find_non_finite((leaf.where, leaf.shards) for leaf in numbers)

    def write(self, path: str) -> WrittenPart:
        """Write this process's part without talking to any other."""
        tree = without_nnx_lists(self._structure.unflatten(self._leaves))
        part: WrittenPart = writer().write_part(tree, path)
        if jax.process_index() == 0:
            kinds = {
                keystr(leaf.where): _Kind(leaf.library, leaf.dtype.name, leaf.shape)
                for leaf in self._leaves
            }
            _kinds_file(path).write_text(json.dumps(kinds))
        return part


def finish(path: str, notes: Sequence[bytes] = ()) -> None:
    """Make the checkpoint whole. Process 0 calls this once all processes have written."""
    writer().finish(path, notes)


def writer() -> Any:
    """Return the module that writes. It imports Orbax, which takes seconds."""
    return import_module("stepsignal.adapters.jax.writer")


def load(trees: Any, path: str, may_differ: Callable[[str], bool]) -> dict[Any, Any]:
    """Return the saved value of each leaf of the trees, by its path.

    Its type may differ from the leaf's: a sum that starts as the int 0 is a float once it is saved.
    ``may_differ`` takes a path as text, and says whether the trees or the file may lack that leaf.
    """
    kinds = json.loads(_kinds_file(path).read_bytes())
    present = {keystr(where) for where, _ in tree_leaves_with_path(trees)}
    lacking = sorted(name for name in present - kinds.keys() if not may_differ(name))
    if lacking:
        raise ValueError(f"{path} lacks state{lacking[0]}")
    differing = present ^ kinds.keys()
    trees = tree_map_with_path(lambda where, leaf: leaf if keystr(where) in kinds else None, trees)

    def kind_at(where: Any) -> _Kind:
        return _Kind(*kinds[keystr(where)])

    target = tree_map_with_path(lambda where, leaf: _target(leaf, kind_at(where)), trees)
    regions.fetch_needed(path, target)
    is_partial = bool(differing) and all(map(may_differ, differing))
    values = tree_leaves(_restore(path, without_nnx_lists(target), is_partial))
    pairs = zip(tree_leaves_with_path(trees), values)
    return {where: _like(leaf, saved, kind_at(where)) for (where, leaf), saved in pairs}


def _restore(path: str, target: Any, is_partial: bool) -> Any:
    import orbax.checkpoint as ocp  # it takes seconds to import

    if not is_partial:
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(path, target)
    # Only with ``transforms`` does Orbax accept an empty node in place of one with leaves.
    arguments = ocp.checkpoint_utils.construct_restore_args(target)
    restore = ocp.args.PyTreeRestore(target, restore_args=arguments, transforms={})
    return ocp.PyTreeCheckpointer().restore(path, args=restore)


class _Kind(NamedTuple):
    """The type of a saved leaf. ``library`` is "jax", "array", "scalar" or "python"."""

    library: str
    dtype: str
    shape: Sequence[int]


def _kinds_file(path: str) -> Path:
    return Path(path).with_name("kinds.json")


def _restorable(leaf: Any) -> Any:
    """Return the leaf in a form that Orbax can restore.

    With several processes, Orbax accepts an array that is local to one only as a NumPy array.
    """
    leaf = jax.random.key_data(leaf) if is_key(leaf) else leaf
    stays_jax = isinstance(leaf, jax.Array) and (jax.process_count() == 1 or is_spread(leaf))
    return leaf if stays_jax else np.asarray(leaf)


def _target(leaf: Any, kind: _Kind) -> Any:
    """Return the description from which Orbax learns how to restore this leaf."""
    array, dtype = _restorable(leaf), jax.numpy.dtype(kind.dtype)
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
