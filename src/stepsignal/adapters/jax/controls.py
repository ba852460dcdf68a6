"""Saves, loads and steers a dict of pytrees, through Orbax."""

from __future__ import annotations

import numbers
from collections.abc import MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any, Callable, Mapping, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from stepsignal.adapters.jax import schedules, storage
from stepsignal.adapters.jax.leaves import find_non_finite, local_shards
from stepsignal.adapters.jax.trees import is_key, leaf_at, names_in, updated
from stepsignal.adapters.replaying import ReplayingControls
from stepsignal.adapters.settings import SCHEDULED, SHORT_NAMES, chosen_optimizers, unknown_setting
from stepsignal.arrays.jax import on_its_devices
from stepsignal.layers.protocols import ExpectsPosition, Position
from stepsignal.staging.buffers import HostBuffers
from stepsignal.staging.controls import Staged, StagingControls, WrittenPart, failed_write
from stepsignal.support.extras import require
from stepsignal.support.memory import NoRoomError

_WEIGHTS = ("params", "model", "weights", "variables", "batch_stats")


class JaxControls(ReplayingControls, StagingControls, ExpectsPosition):
    """Controls over ``state``: a dict of pytrees, which the loop reads and writes at each step.

    Modules and optimizers of Flax NNX are changed in place, so the loop may keep its own names.

    A snapshot's ``model`` is an Orbax checkpoint, in which random keys are stored as their
    ``key_data``. These controls cannot tell which arrays are trained, so any that becomes NaN or
    infinite blocks a save. Keep masks as booleans.

    A rollback takes back all floats and Adam's count, but not "lr", "eps", "weight_decay", injected
    hyperparameters, or what a `Decay` names. In a branch, an optax schedule may replace a fixed
    rate, and all other leaves must be the parent's.

    JAX keeps the pinned memory of a save's copy, which then counts as used. If later saves of a
    very large state make the loop wait, pass ``background=True`` to `Snapshot`.

    Args:
        weights: The keys under which the model lies, at any depth. `RestoreWeights` needs them.
    """

    def __init__(self, state: dict[str, Any], weights: Sequence[str] = _WEIGHTS) -> None:
        require("orbax", extra="orbax")
        if not isinstance(state, MutableMapping):
            raise TypeError(f"state must be a dict of pytrees, got {type(state).__name__}")
        super().__init__(state)
        self.state = state
        #: The step of the snapshot that is being resumed from.
        self._step: int | None = None
        self._paths: dict[str, list[Any]] = {}
        self._weights = {weights} if isinstance(weights, str) else set(weights)
        for path, leaf in self._leaves():
            if not isinstance(leaf, (jax.Array, np.ndarray, np.generic, int, float)):
                name = jax.tree_util.keystr(path)
                raise TypeError(f"state{name} cannot be saved: use arrays or numbers, got {leaf!r}")
        #: An array that is not finite from the start is a mask or a placeholder, not a weight.
        self._placeholders = set(self._all_non_finite())

    def _trees(self) -> dict[str, Any]:
        return {name: tree for name, tree in self.state.items() if name not in self._generators}

    def _leaves(self) -> list[tuple[Any, Any]]:
        return list(jax.tree_util.tree_leaves_with_path(self._trees()))

    def _settings(self) -> dict[Any, str]:
        """Return the name of each setting, by its path in the state.

        The settings are the float scalars at the top of the state, and the ones that
        ``optax.inject_hyperparams`` has made.
        """
        return {
            path: _last_name(path)
            for path, leaf in self._leaves()
            if names_in(path)[-2:-1] in ((), ("hyperparams",)) and _is_float_scalar(leaf)
        }

    def _paths_of(self, name: str) -> list[Any]:
        """Return the paths of a setting. In "critic.lr", the first part is a key of the state."""
        if name not in self._paths:  # they are cached, since `get` is called at each step
            owners, setting = chosen_optimizers(name, {str(key): key for key in self._trees()})
            settings = {
                path: leaf_name
                for path, leaf_name in self._settings().items()
                if path[0].key in owners
            }
            paths = [
                path for path in settings if settings[path] == SHORT_NAMES.get(setting, setting)
            ]
            if not paths:
                raise unknown_setting(setting, set(settings.values()))
            self._paths[name] = paths
        return self._paths[name]

    def scale(self, name: str, factor: float) -> None:
        paths = self._paths_of(name)
        self._update(lambda path, leaf: _scaled(leaf, factor) if path in paths else leaf)

    def get(self, name: str) -> Any:
        return leaf_at(self.state, self._paths_of(name)[0])

    def device_bytes(self) -> int | None:
        sizes: Any = [
            (device.memory_stats() or {}).get("bytes_in_use") for device in jax.local_devices()
        ]
        return None if None in sizes else sum(sizes)

    def _update(self, function: Callable[[Any, Any], Any]) -> None:
        trees = self._trees()
        self.state.update(updated(trees, jax.tree_util.tree_map_with_path(function, trees)))

    def learning_rates(self) -> Sequence[float]:
        settings = self._settings()
        return [float(leaf) for path, leaf in self._leaves() if settings.get(path) == "lr"]

    def optimizer_settings(self) -> Mapping[str, Any]:
        names = self._optimizer_setting_names()
        return {names[path]: float(leaf) for path, leaf in self._leaves() if path in names}

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        names = self._optimizer_setting_names()

        def changed(path: Any, leaf: Any) -> Any:
            return _scaled(leaf, 0) + settings[names[path]] if names.get(path) in settings else leaf

        self._update(changed)

    def _optimizer_setting_names(self) -> dict[Any, str]:
        """Return the full name of each optimizer setting, by its path.

        Other floats at the top of the state, such as a running sum, are left out.
        """
        return {
            path: ".".join([*names_in(path)[:-2], name])
            for path, name in self._settings().items()
            if len(names_in(path)) > 1 or name in SCHEDULED
        }

    def find_non_finite(self) -> Mapping[str, float]:
        return _without(self._placeholders, self._all_non_finite)

    def _all_non_finite(self) -> Mapping[str, float]:
        return find_non_finite(
            (path, local_shards(leaf))
            for path, leaf in self._leaves()
            if hasattr(leaf, "dtype") and not is_key(leaf)
        )

    def is_sharded(self) -> bool:
        # Orbax restores on all processes together, even if nothing is sharded.
        return bool(jax.process_count() > 1)

    def save(self, path: str) -> None:
        self._check_alone()
        self.save_part(path)

    def copy_state(self, buffers: HostBuffers) -> Staged | None:
        self._check_alone()
        if type(self).save_part is not JaxControls.save_part:
            return None  # `save` calls that method, which may write more than the copy has
        staged = self._copy_part(buffers)

        def write(path: str) -> None:
            staged.write(path)
            storage.finish(path)

        return Staged(write, staged.find_non_finite)

    def _check_alone(self) -> None:
        if self.is_sharded():
            raise ValueError("JAX's processes must save together; pass group=DistributedGroup()")

    def save_part(self, path: str) -> None:
        notes = _gathered(_run_together(partial(self._write_part_now, path)).note)
        _run_together(lambda: storage.finish(path, notes) if jax.process_index() == 0 else None)

    def begin_save_part(self, path: str, buffers: HostBuffers) -> Staged:
        try:
            with suppress(NoRoomError):
                return self._copy_part(buffers)
            written = self._write_part_now(path)
        except Exception as error:
            return failed_write(error)
        return Staged(lambda path: written, finish=storage.finish)

    def _copy_part(self, buffers: HostBuffers) -> Staged:
        saving = storage.Saving(self._trees())
        saving.copy_into(buffers)
        write = partial(_write_part, saving, self._copy_random())
        check = partial(_without, self._placeholders, saving.find_non_finite)
        return Staged(write, check, storage.finish)

    def _write_part_now(self, path: str) -> WrittenPart:
        return _write_part(storage.Saving(self._trees()), self._copy_random(), path)

    def _restore(self, path: str, is_wanted: Callable[[Any, Any], bool]) -> dict[Any, Any]:
        """Load the leaves that ``is_wanted`` accepts, and return all that were saved, by path.

        ``is_wanted`` is given a path and the present leaf.
        """
        saved = storage.load(self._trees(), path, may_differ=schedules.is_count)
        self._update(
            lambda where, leaf: saved[where] if where in saved and is_wanted(where, leaf) else leaf
        )
        return saved

    def expect_position(self, position: Position) -> None:
        self._step = position.step

    def load(self, path: str) -> None:
        step, self._step = self._step, None
        saved = self._restore(path, lambda where, leaf: True)

        def placed(where: Any, leaf: Any) -> Any:
            return (
                leaf
                if where in saved
                else _scaled(leaf, 0) + schedules.count_for(where, saved, step)
            )

        self._update(placed)
        self._load_random(path)

    def load_weights(self, path: str) -> None:
        self._restore(path, lambda where, leaf: self._is_weight(where))

    def roll_back(self, path: str) -> None:
        kept = {where for paths in self._paths.values() for where in paths}
        kept.update(where for where in self._settings() if len(names_in(where)) > 1)
        adams = {
            names[:index]
            for names in (names_in(where) for where, _ in self._leaves())
            for index, name in enumerate(names)
            if name in ("mu", "nu")
        }

        def is_running_state(where: Any, leaf: Any) -> bool:
            if self._is_weight(where):
                return True
            if where in kept or is_key(leaf):
                return False
            if _is_float_scalar(leaf):
                return _last_name(where) not in SCHEDULED
            if np.ndim(leaf) == 0:
                # A schedule's count is not rolled back, but Adam's count belongs with its moments.
                return names_in(where)[:-1] in adams
            # Integers may be an order of the data, or an older kind of random key.
            return bool(jax.dtypes.issubdtype(leaf.dtype, np.inexact))

        self._restore(path, is_running_state)

    def _is_weight(self, path: Any) -> bool:
        """Return whether the leaf at this path belongs to the model.

        A leaf of an optimizer's state does not, even where that state mirrors the model's names.
        Nor does the random state that an NNX module keeps.
        """
        names = names_in(path)
        start = next((index for index, name in enumerate(names) if name in self._weights), None)
        is_of_optimizer = any("opt" in name for name in names[:start])
        return start is not None and not is_of_optimizer and "rngs" not in names

    def why_unable(self, operation: str) -> str | None:
        if operation == "gradient_norms":
            return super().why_unable(operation)
        if operation == "save":
            storage.writer()  # so that Orbax is imported before training, and not during a save
        if operation != "load_weights" or any(self._is_weight(path) for path, _ in self._leaves()):
            return None
        return (
            f"the state has none of {sorted(self._weights)}; pass JaxControls(state, weights=...)"
        )


def _write_part(
    saving: storage.Saving, write_random: Callable[[str], object], path: str
) -> WrittenPart:
    part = saving.write(path)
    if jax.process_index() == 0:
        write_random(path)
    return part


def _run_together(work: Callable[[], Any]) -> Any:
    """Do the work on all processes, and wait for them. If it fails on one, all raise."""
    is_done = np.array(False)
    try:
        result = work()
        is_done = np.array(True)
    finally:
        if jax.process_count() > 1:
            is_done = multihost_utils.process_allgather(is_done)
    if not is_done.all():
        raise RuntimeError("another rank has failed to write its part of the model")
    return result


def _gathered(note: bytes) -> list[bytes]:
    """Return the note of each process."""
    if jax.process_count() == 1:
        return [note]
    lengths = multihost_utils.process_allgather(np.array(len(note)))
    rows = multihost_utils.process_allgather(np.frombuffer(note.ljust(lengths.max()), np.uint8))
    return [row[:length].tobytes() for row, length in zip(rows, lengths)]


def _without(names: set[str], find: Callable[[], Mapping[str, float]]) -> dict[str, float]:
    return {name: value for name, value in find().items() if name not in names}


def _scaled(leaf: Any, factor: float) -> Any:
    if isinstance(leaf, jax.Array):
        return on_its_devices(lambda array: array * factor, leaf)
    return leaf * factor


def _last_name(path: Any) -> str:
    name = names_in(path)[-1]
    return SHORT_NAMES.get(name, name)


def _is_float_scalar(leaf: Any) -> bool:
    if isinstance(leaf, numbers.Number):
        return isinstance(leaf, (float, np.floating))
    return not leaf.shape and bool(jax.dtypes.issubdtype(leaf.dtype, np.floating))
