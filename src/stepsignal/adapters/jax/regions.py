"""Tells which process has written which shards, so that a load downloads only what it needs.

A *region* is the place of a shard in its array, as a start and a stop along each axis.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Iterable, Sequence

import jax
from jax.tree_util import keystr, tree_leaves_with_path

from stepsignal.adapters.jax.leaves import Leaf
from stepsignal.storage.snapshots.downloads import fetch_on_demand

_FILE = "regions.json"


def describe(own_folder: Path, files: Sequence[Path], leaves: Iterable[Leaf]) -> None:
    """Note in a process's folder that these files hold its shards of the split leaves."""
    if files:
        regions = {
            keystr(leaf.where): [_region(index, leaf.shape) for index in leaf.indexes]
            for leaf in leaves
            if leaf.is_split
        }
        names = [file.relative_to(own_folder).as_posix() for file in files]
        (own_folder / _FILE).write_text(json.dumps({"files": names, "regions": regions}))


def fetch_needed(path: str, target: Any) -> None:
    """Download the shards of each process that has written some of what this one restores."""
    needed = {keystr(where): _own_regions(leaf) for where, leaf in tree_leaves_with_path(target)}
    for file in Path(path).glob(f"*/{_FILE}"):
        part = json.loads(file.read_bytes())
        if any(
            _overlap(written, own)
            for name, regions in part["regions"].items()
            for written in regions
            for own in needed.get(name, ())
        ):
            for name in part["files"]:
                fetch_on_demand(str(file.parent / name))


def _own_regions(leaf: Any) -> list[list[tuple[int, int]]]:
    """Return the regions that this process reads of a leaf. It reads all of a NumPy array."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return [[(0, length) for length in leaf.shape]]
    indexes = leaf.sharding.addressable_devices_indices_map(leaf.shape).values()
    return [_region(index, leaf.shape) for index in indexes]


def _region(index: Sequence[Any], shape: Sequence[int]) -> list[tuple[int, int]]:
    # A shard that pmap has made has a number in place of its first slice.
    return [
        along.indices(length)[:2] if isinstance(along, slice) else (along, along + 1)
        for along, length in zip(index, shape)
    ]


def _overlap(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in zip(one, other))
