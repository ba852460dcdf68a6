"""Writes an Orbax checkpoint from `Leaf` objects. Importing this module takes seconds.

Orbax's checkpointers take only live arrays, and make all processes meet at barriers. So its handler
is used directly: each process calls `write_part` by itself, and process 0 then calls `finish`.

Each process writes a database in a folder of its own, and `finish` merges their indexes. At a URL
process 0 cannot see the others' folders, so they send it their indexes as notes. For that, the
arrays' data is kept out of the index's files, in two folders beside them.
"""

from __future__ import annotations

import itertools
import json
import math
import pickle
import time
from pathlib import Path
from typing import Any, Iterator, Sequence

import jax
import orbax.checkpoint as ocp
import tensorstore  # type: ignore[import-not-found]
from etils import epath  # type: ignore[import-not-found]

from stepsignal.adapters.jax import regions
from stepsignal.adapters.jax.leaves import Leaf, on_host, size_of
from stepsignal.staging.controls import WrittenPart

_CHUNK_BYTES = 8 * 2**20
#: A batch of chunks is held in memory, compressed, until all of it is on the disk.
_BATCHES = 16
_SMALLEST_BATCH_BYTES = 32 * 2**20
#: The folders for the data of the arrays that are split into shards, and for that of the others.
_SPLIT, _WHOLE = "split", "whole"


def write_part(tree: Any, path: str) -> WrittenPart:
    """Write this process's shards of a tree of `Leaf` objects."""
    own_folder = Path(path, f"ocdbt.process_{jax.process_index()}")
    if own_folder.exists():
        raise ValueError(f"{path} already exists; save to a new path")
    own_folder.parent.mkdir(parents=True, exist_ok=True)
    _handler().save(epath.Path(own_folder.parent.absolute()), args=ocp.args.PyTreeSave(tree))
    index = {
        file.relative_to(path).as_posix(): file.read_bytes()
        for file in _files_below(own_folder)
        if jax.process_index() and file.parent.name not in (_SPLIT, _WHOLE)
    }
    split = _files_below(own_folder / _SPLIT)
    regions.describe(own_folder, split, jax.tree_util.tree_leaves(tree))
    files = [str(file) for file in _files_below(own_folder)]
    return WrittenPart(files, pickle.dumps(index), on_demand=[str(file) for file in split])


def _files_below(folder: Path) -> list[Path]:
    return [file for file in folder.rglob("*") if file.is_file()]


def finish(path: str, notes: Sequence[bytes]) -> None:
    """Join the parts of all processes into one checkpoint."""
    index = {Path(path, name): data for note in notes for name, data in pickle.loads(note).items()}
    unseen = [file for file in index if not file.exists()]
    for file in unseen:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(index[file])
    _handler().finalize(epath.Path(Path(path).absolute()))
    for file in unseen:  # each process uploads its own files
        file.unlink()
    # Orbax's checkpointers add these two files, and its loaders look for them.
    reader, now = ocp.StandardCheckpointHandler, time.time_ns()
    metadata = {
        "item_handlers": f"{reader.__module__}.{reader.__qualname__}",
        "init_timestamp_nsecs": now,
        "commit_timestamp_nsecs": now,
    }
    Path(path, "_CHECKPOINT_METADATA").write_text(json.dumps(metadata))
    Path(path, "commit_success.txt").touch()


def _handler() -> Any:
    # The second handler is never used, but Orbax warns if it is missing.
    handlers = (Leaf, _LeafHandler()), (jax.Array, ocp.type_handlers.ArrayHandler())
    registry = ocp.type_handlers.create_type_handler_registry(*handlers)
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)


class _LeafHandler(ocp.type_handlers.NumpyHandler):
    """Stores a `Leaf` as a NumPy array, which Orbax can restore onto any devices."""

    async def serialize(
        self, values: Sequence[Leaf], infos: Sequence[Any], args: object = None
    ) -> list[Any]:
        limit = max(size_of(values) // _BATCHES, _SMALLEST_BATCH_BYTES)
        # The smallest chunks lie in the index, which each batch writes anew. So they come last.
        pairs = sorted(zip(values, infos), key=lambda pair: -size_of(pair[:1]))
        for is_split in (True, False):  # a batch can write into only one folder
            await _write([pair for pair in pairs if pair[0].is_split == is_split], limit)
        return []


async def _write(pairs: list[tuple[Leaf, Any]], limit: int) -> None:
    """Write leaves, each with Orbax's details of it, in batches of about ``limit`` bytes."""
    batch, size = tensorstore.Transaction(atomic=True), 0
    for leaf, info in pairs:
        store = await _open(leaf, info, batch)
        for target, chunk in _chunks(leaf, store):
            target = target.with_transaction(batch)
            await target.write(chunk, can_reference_source_data_indefinitely=True)
            size += chunk.nbytes
            if size >= limit:
                await batch.commit_async()
                batch, size = tensorstore.Transaction(atomic=True), 0
    await batch.commit_async()


async def _open(leaf: Leaf, info: Any, batch: Any) -> Any:
    """Return the store of a leaf in this process's folder. Process 0 adds its description."""
    rank = jax.process_index()
    spec = ocp.type_handlers.get_json_tspec_write(
        info,
        use_ocdbt=True,
        global_shape=leaf.shape,
        local_shape=_chunk_shape(leaf),
        dtype=leaf.dtype,
        process_index=rank,
    )
    spec.setdefault("dtype", leaf.dtype.name)
    spec["kvstore"]["value_data_prefix"] = f"{_SPLIT if leaf.is_split else _WHOLE}/"
    if rank == 0:
        await tensorstore.open(spec, create=True, context=info.ts_context, transaction=batch)
    return await tensorstore.open(spec, open=True, assume_metadata=True, context=info.ts_context)


def _chunk_shape(leaf: Leaf) -> tuple[int, ...]:
    """Return the shape of a leaf's chunks. No chunk reaches from one shard into another."""
    # A shard that pmap has made lacks the first axis.
    shape = [1] * (len(leaf.shape) - len(leaf.shard_shape)) + list(leaf.shard_shape)
    for axis, whole_length in enumerate(leaf.shape):
        is_split = shape[axis] < whole_length
        while shape[axis] > 1 and math.prod(shape) * leaf.dtype.itemsize > _CHUNK_BYTES:
            if is_split and shape[axis] % 2:
                break
            shape[axis] = math.ceil(shape[axis] / 2)
    return tuple(max(length, 1) for length in shape)


def _chunks(leaf: Leaf, store: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each chunk of a leaf's shards, after its place in the store."""
    for index, shard in zip(leaf.indexes, leaf.shards):
        array, region = on_host(shard), store[index][tensorstore.d[:].translate_to[0]]
        steps = _chunk_shape(leaf)[len(leaf.shape) - array.ndim :]
        along_axes = (
            [slice(start, min(start + step, length)) for start in range(0, length, step)]
            for length, step in zip(array.shape, steps)
        )
        for where in itertools.product(*along_axes):
            yield region[where], array[(*where, ...)]
