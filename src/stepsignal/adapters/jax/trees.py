"""Reads and changes pytrees. The objects of Flax NNX among them are changed in place."""

from __future__ import annotations

import sys
from functools import reduce
from typing import Any

import jax
from jax.tree_util import GetAttrKey, tree_leaves, tree_map


def names_in(path: Any) -> tuple[str, ...]:
    """Return the names along a leaf's path. An NNX variable stands for the value that it holds."""
    return tuple(str(getattr(key, "key", getattr(key, "name", key))) for key in _to_variable(path))


def leaf_at(trees: Any, path: Any) -> Any:
    return tree_leaves(reduce(_child, _to_variable(path), trees))[0]


def _to_variable(path: Any) -> Any:
    return path[:-1] if path[-1] == GetAttrKey("value") else path


def _child(node: Any, key: Any) -> Any:
    if hasattr(key, "name"):
        return getattr(node, key.name)
    return node[key.idx if hasattr(key, "idx") else key.key]


def updated(trees: Any, new: Any) -> Any:
    """Return the trees with the leaves of ``new``. The loop's NNX objects stay, and take them."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return new
    kinds = nnx.Variable, getattr(nnx, "Pytree", None) or nnx.Object

    def update(old: Any, changed: Any) -> Any:
        if not isinstance(old, kinds):
            return changed
        nnx.update(old, changed if isinstance(old, nnx.Variable) else nnx.state(changed))
        return old

    return tree_map(update, trees, new, is_leaf=lambda node: isinstance(node, kinds))


def without_nnx_lists(trees: Any) -> Any:
    """Return the trees with a plain list for each ``nnx.List``, which Orbax cannot read back."""
    kind = getattr(sys.modules.get("flax.nnx"), "List", ())

    def plain(node: Any) -> Any:
        if not isinstance(node, kind):
            return node
        items = tree_leaves(node, is_leaf=lambda item: item is not node)
        return [without_nnx_lists(item) for item in items if tree_leaves(item)]

    return tree_map(plain, trees, is_leaf=lambda node: isinstance(node, kind))


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_spread(leaf: Any) -> bool:
    """Return whether parts of the array are on the devices of other processes."""
    return isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
