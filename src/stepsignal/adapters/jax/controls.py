"""Saves, loads and steers a dict of pytrees, through Orbax."""

from __future__ import annotations

import json
import numbers
from collections.abc import MutableMapping
from functools import reduce
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import jax
import numpy as np

from stepsignal.adapters.replaying import ReplayingControls, non_finite_among
from stepsignal.adapters.settings import SCHEDULED, SHORT_NAMES, chosen_optimizers, unknown_setting
from stepsignal.arrays.jax import on_its_devices
from stepsignal.support.extras import require

_WEIGHTS = ("params", "model", "weights", "variables", "batch_stats")


class JaxControls(ReplayingControls):
    """Controls over ``state``: a dict of pytrees, which the loop reads and writes at each step.

    Args:
        weights: The keys under which the model lies, at any depth. `RestoreWeights` needs them.
    """

    def __init__(self, state: dict[str, Any], weights: Sequence[str] = _WEIGHTS) -> None:
        require("orbax", extra="orbax")
        if not isinstance(state, MutableMapping):
            raise TypeError(f"state must be a dict of pytrees, got {type(state).__name__}")
        super().__init__(state)
        self.state = state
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
            path: SHORT_NAMES.get(_name(path[-1]), _name(path[-1]))
            for path, leaf in self._leaves()
            if (len(path) == 1 or _name(path[-2]) == "hyperparams") and _is_float_scalar(leaf)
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
        return reduce(_child, self._paths_of(name)[0], self.state)

    def device_bytes(self) -> int | None:
        sizes: Any = [
            (device.memory_stats() or {}).get("bytes_in_use") for device in jax.local_devices()
        ]
        return None if None in sizes else sum(sizes)

    def _update(self, function: Any, *others: Any) -> None:
        self.state.update(jax.tree_util.tree_map_with_path(function, self._trees(), *others))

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
            path: ".".join([*(_name(key) for key in path[:-2]), name])
            for path, name in self._settings().items()
            if len(path) > 1 or name in SCHEDULED
        }

    def find_non_finite(self) -> Mapping[str, float]:
        found = self._all_non_finite().items()
        return {name: value for name, value in found if name not in self._placeholders}

    def _all_non_finite(self) -> Mapping[str, float]:
        return non_finite_among(
            (jax.tree_util.keystr(path), part)
            for path, leaf in self._leaves()
            if hasattr(leaf, "dtype") and not _is_key(leaf)
            for part in (
                [shard.data for shard in leaf.addressable_shards] if _is_spread(leaf) else [leaf]
            )
        )

    def is_sharded(self) -> bool:
        return bool(
            jax.process_count() > 1
        )  # Orbax needs every process, even if nothing is sharded

    def save(self, path: str) -> None:
        if self.is_sharded():
            raise ValueError("JAX's processes must save together; pass group=DistributedGroup()")
        self.save_part(path)

    def save_part(self, path: str) -> None:
        with _checkpointer() as checkpointer:  # closing it waits for the write to finish
            checkpointer.save(path, jax.tree_util.tree_map(_savable, self._trees()))
        if jax.process_index():
            return
        kinds = {jax.tree_util.keystr(where): _kind_of(leaf) for where, leaf in self._leaves()}
        _kinds_file(path).write_text(json.dumps(kinds))
        self._save_random(path)

    def _restore(self, path: str, is_wanted: Callable[[Any], bool]) -> None:
        """Load the leaves whose paths ``is_wanted`` accepts.

        Each leaf gets the type that it was saved with. A sum that starts as the int 0, for example,
        is a float by the time it is saved.
        """
        kinds = json.loads(_kinds_file(path).read_bytes())

        def kind_at(where: Any) -> _Kind:
            name = jax.tree_util.keystr(where)
            if name not in kinds:
                raise ValueError(f"{path} lacks state{name}")
            return _Kind(*kinds[name])

        def restored(where: Any, leaf: Any, saved: Any) -> Any:
            return _like(leaf, saved, kind_at(where)) if is_wanted(where) else leaf

        target = jax.tree_util.tree_map_with_path(
            lambda where, leaf: _target(leaf, kind_at(where)), self._trees()
        )
        with _checkpointer() as checkpointer:
            self._update(restored, checkpointer.restore(path, target))

    def load(self, path: str) -> None:
        self._restore(path, lambda where: True)
        self._load_random(path)

    def load_weights(self, path: str) -> None:
        self._restore(path, self._is_weight)

    def roll_back(self, path: str) -> None:
        leaves = dict(self._leaves())
        steered = [where for paths in self._paths.values() for where in paths]
        settings = self._settings()
        adams = {where[:-1] for where in _prefixes(leaves) if _name(where[-1]) in ("mu", "nu")}

        def is_running_state(where: Any) -> bool:
            leaf = leaves[where]
            if self._is_weight(where):
                return True
            name = SHORT_NAMES.get(_name(where[-1]), _name(where[-1]))
            if where in steered or (where in settings and len(where) > 1) or _is_key(leaf):
                return False
            if np.ndim(leaf) == 0:
                if _is_float_scalar(leaf):
                    return name not in SCHEDULED
                # A schedule's count is not rolled back, but Adam's count belongs with its moments.
                return where[:-1] in adams
            # Integers may be an order of the data, or an older kind of random key.
            return bool(jax.dtypes.issubdtype(leaf.dtype, np.inexact))

        self._restore(path, is_running_state)

    def _is_weight(self, path: Any) -> bool:
        """Return whether the leaf at this path belongs to the model.

        A leaf of an optimizer's state does not, even where that state mirrors the model's names.
        """
        names = list(map(_name, path))
        start = next((index for index, name in enumerate(names) if name in self._weights), None)
        return start is not None and not any("opt" in name for name in names[:start])

    def why_unable(self, operation: str) -> str | None:
        if operation == "gradient_norms":
            return super().why_unable(operation)
        if operation != "load_weights" or any(self._is_weight(path) for path, _ in self._leaves()):
            return None
        return (
            f"the state has none of {sorted(self._weights)}; pass JaxControls(state, weights=...)"
        )


def _checkpointer() -> Any:
    from orbax.checkpoint import StandardCheckpointer  # it takes seconds to import

    return StandardCheckpointer()


def _scaled(leaf: Any, factor: float) -> Any:
    if isinstance(leaf, jax.Array):
        return on_its_devices(lambda array: array * factor, leaf)
    return leaf * factor


def _name(key: Any) -> str:
    return str(getattr(key, "key", getattr(key, "name", key)))


def _child(node: Any, key: Any) -> Any:
    if hasattr(key, "name"):
        return getattr(node, key.name)
    return node[key.idx if hasattr(key, "idx") else key.key]


def _prefixes(paths: Any) -> set[Any]:
    return {path[:end] for path in paths for end in range(1, len(path) + 1)}


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_float_scalar(leaf: Any) -> bool:
    if isinstance(leaf, numbers.Number):
        return isinstance(leaf, (float, np.floating))
    return not leaf.shape and bool(jax.dtypes.issubdtype(leaf.dtype, np.floating))


class _Kind(NamedTuple):
    """The type of a saved leaf. ``library`` is "jax", "array", "scalar" or "python"."""

    library: str
    dtype: str
    shape: Sequence[int]


def _kinds_file(path: str) -> Path:
    return Path(path).with_name("kinds.json")


def _is_spread(leaf: Any) -> bool:
    """Return whether parts of the array are on the devices of other processes."""
    return isinstance(leaf, jax.Array) and not leaf.is_fully_addressable


def _savable(leaf: Any) -> Any:
    """Return the leaf in a form that Orbax can save.

    With several processes, Orbax accepts an array that is local to one only as a NumPy array.
    """
    leaf = jax.random.key_data(leaf) if _is_key(leaf) else leaf
    stays_jax = isinstance(leaf, jax.Array) and (jax.process_count() == 1 or _is_spread(leaf))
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
    if _is_key(leaf):
        return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(leaf))
    if kind.library == "jax":
        is_placed = isinstance(saved, jax.Array) or not getattr(leaf, "committed", False)
        return jax.numpy.asarray(saved) if is_placed else jax.device_put(saved, leaf.sharding)
    array = np.asarray(saved)
    if kind.library == "python":
        return array.item()
    return array[()] if kind.library == "scalar" else array
