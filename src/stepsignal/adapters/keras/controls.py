"""Saves, loads and steers a Keras model."""

from __future__ import annotations

import json
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np

from stepsignal.adapters.hooking import replace
from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.accumulation import MicroBatches
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.keras.neighbours import Neighbours
from stepsignal.adapters.keras.optimizers import Optimizers
from stepsignal.adapters.keras.settings import Settings
from stepsignal.adapters.keras.workers import Workers
from stepsignal.adapters.moments import fit_moments_to_count
from stepsignal.adapters.replaying import ReplayingControls, non_finite_among
from stepsignal.adapters.settings import constant_setting, settings_in_config, unknown_setting
from stepsignal.layers.protocols import KnowsWeights
from stepsignal.support.json_safe import decode, encode

_SEEDS, _STATE, _ARRAYS = "seeds.json", "keras.json", "keras.npz"
_OUT_OF_REACH = "keep the Keras optimizers that train_step uses as attributes of the model"


class KerasControls(ReplayingControls, KnowsWeights):
    """The controls for a Keras model, its optimizers, and the state of Keras's own callbacks."""

    def __init__(self, library: Library, model: Any, callbacks: Sequence[Any]) -> None:
        super().__init__({})
        self._library, self._unsynced = library, model
        self.optimizers = Optimizers(library, model)
        self.micro_batches = MicroBatches(library, self.optimizers)
        self.neighbours = Neighbours(library, callbacks)
        self.workers = Workers(library, model)
        self._settings = Settings(library, model, self.optimizers)
        #: Whether Keras's running means may hold batches that a rollback has undone.
        self.has_rolled_back = False
        #: True while the model's metrics hold a validation's values instead of the epoch's.
        self.is_validated = False
        self._loaded_metrics: dict[str, Any] = {}

    @property
    def _model(self) -> Any:
        return self._library.synced(self._unsynced)

    def scale(self, name: str, factor: float) -> None:
        self._library.synced(self._unsynced)
        leaves, setting = self.optimizers.chosen(name)
        if setting != "learning_rate":
            values = (leaf.get_config().get(setting) for leaf in leaves)
            if any(isinstance(value, (float, np.floating)) for value in values):
                raise constant_setting(name, "Keras keeps only 'lr' in a variable")
            raise unknown_setting(name, ["lr"])
        if any(internals.rate_variable(leaf) is None for leaf in leaves):
            raise constant_setting(name, "give the optimizer a number instead of a schedule")
        if self.neighbours.named("LearningRateScheduler"):
            raise ValueError(f"LearningRateScheduler would overwrite {name!r}; use one of the two")
        if factor != 1 and self.optimizers.has_own_step and not self.optimizers.updates():
            message = f"{name!r} decays only in optimizers that have made no update"
            warnings.warn(f"{message}; {_OUT_OF_REACH}", stacklevel=2)
        for rate in self.optimizers.rates(leaves):
            rate.assign(rate * factor)

    def get(self, name: str) -> Any:
        return self._settings.get(name)

    def device_bytes(self) -> int | None:
        return self._library.device_bytes(self._unsynced)

    def snapshot_file_name(self) -> str:
        return "model.weights.h5"

    def learning_rates(self) -> Sequence[float]:
        self._library.synced(self._unsynced)
        return [float(self._library.to_numpy(rate)) for rate in self.optimizers.rates()]

    def set_learning_rates(self, rates: Sequence[float]) -> None:
        self._library.synced(self._unsynced)
        for variable, rate in zip(self.optimizers.rates(), rates):
            self._library.assign(variable, rate)

    def optimizer_settings(self) -> Mapping[str, Any]:
        self._library.synced(self._unsynced)
        found: dict[str, Any] = {}
        for name, optimizer in self._named_leaves().items():
            found.update(settings_in_config(name, optimizer))
        return found

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        """Set each fixed learning rate that ``settings`` names.

        A snapshot holds no other setting, so the others already are as the script has set them.
        """
        self._library.synced(self._unsynced)
        for name, optimizer in self._named_leaves().items():
            variable = internals.rate_variable(optimizer)
            if variable is not None and f"{name}.lr" in settings:
                self._library.assign(variable, settings[f"{name}.lr"])

    def _named_leaves(self) -> dict[str, Any]:
        """Return the optimizers named by index, since Keras's names vary between processes."""
        leaves = enumerate(self.optimizers.leaves())
        return {f"optimizer_{index}" if index else "optimizer": leaf for index, leaf in leaves}

    def weight_objects(self) -> Iterable[object]:
        return [self._unsynced, *self._unsynced.weights]

    def find_non_finite(self) -> Mapping[str, float]:
        weights = enumerate(self._model.weights)  # Keras's names vary between processes
        trained = set(map(id, self._model.trainable_weights))
        found = [
            (f"weights[{index}]", weight) for index, weight in weights if id(weight) in trained
        ]
        found += [(f"optimizer[{n}]", one) for n, one in enumerate(self.optimizers.variables())]
        return non_finite_among((name, self._library.ops.convert_to_numpy(v)) for name, v in found)

    def has_loss_scaler(self) -> bool:
        return self.optimizers.may_skip()

    def save(self, path: str) -> None:
        self.optimizers.build_compiled()
        with self.workers.saving():
            self._model.save_weights(path)
        self.save_beside(path)

    def is_sharded(self) -> bool:
        return self.workers.save_together()

    def save_part(self, path: str) -> None:
        with self.workers.own_path(path) as own:
            self.save(own)

    def load(self, path: str) -> None:
        self.build_for(path)
        self._load_file(path)
        self.load_beside(path)

    def load_weights(self, path: str) -> None:
        self.build_for(path)
        with self._keeping(self.optimizers.variables()):
            self._load_file(path)
        self.neighbours.keep_restored_weights()

    def roll_back(self, path: str) -> None:
        self._library.synced(self._unsynced)
        optimizers = self.optimizers
        state = _read(path, _STATE, {})
        sizes = state.get("sizes") or optimizers.sizes()
        stateless = optimizers.changed_since(sizes)
        with self._keeping(optimizers.counts_and_rates()):
            self._load_file(path, left_out=stateless)
            if state:
                self._load_optimizers(_read_arrays(path), sizes)
            optimizers.reinitialize(stateless)
            saved_counts = [(leaf, optimizers.batches_of(leaf)) for leaf in optimizers.leaves()]
        for leaf, saved_count in saved_counts:
            fit_moments_to_count(leaf, internals.batch_count(leaf), saved_count)
        optimizers.drop_gradients()
        optimizers.begin_averages()
        self.neighbours.match_swap_state(state.get("swapped", False))
        self.micro_batches.forget_losses()
        self.has_rolled_back = True

    def reset_non_finite_metrics(self) -> None:
        """Reset the metrics that hold a NaN or an infinity, after a rollback.

        Call it only before a batch. An epoch that ended with an empty mean would report a loss of
        0, which would count as the best.
        """
        self.has_rolled_back = False
        for metric in internals.all_metrics(self._library, self._model):
            if not all(
                np.isfinite(self._library.to_numpy(variable)).all() for variable in metric.variables
            ):
                metric.reset_state()

    def _load_file(self, path: str, left_out: Sequence[Any] = ()) -> None:
        """Load Keras's weights file, optimizers included, except for the objects in ``left_out``.

        Under Keras 2 the metrics are left out too, because loading fails on a metric that was made
        after the file was saved.
        """
        with ExitStack() as undo:
            metrics = self._model.metrics if self._library.is_keras_2 else ()
            for owner in (*left_out, *metrics):
                replace(undo, owner, "load_own_variables", lambda store: None)
            self._model.load_weights(path)

    @contextmanager
    def _keeping(self, variables: list[Any]) -> Iterator[None]:
        """Give these variables their present values again after the block."""
        values = list(map(self._library.to_numpy, variables))
        yield
        for variable, value in zip(variables, values):
            variable.assign(value)

    def why_unable(self, operation: str) -> str | None:
        if operation == "load" and not self._unsynced.built:
            return "the model has no weights yet; call model.build(...) before fit"
        if (
            operation in ("scale", "load", "get", "roll_back")
            and self.optimizers.has_torch_optimizer
        ):
            return f"train_step uses an optimizer of torch.optim; {_OUT_OF_REACH}"
        if operation in ("save", "load_weights") and self.workers.has_remote_shards():
            return "Keras cannot read weights that are split over JAX's processes; save with Orbax"
        return super().why_unable(operation)

    # What Keras's own file lacks

    def build_for(self, path: str) -> None:
        """Give the optimizers the variables that they had when ``path`` was saved."""
        self._library.synced(self._unsynced)
        self.optimizers.build(_read(path, _STATE, {}).get("optimizers"))

    def save_beside(self, path: str) -> None:
        """Save the random state, metrics and other state that Keras's file at ``path`` lacks."""
        to_numpy = self._library.to_numpy
        callbacks, arrays = self.neighbours.save()
        self._save_random(path)
        _write(path, _SEEDS, [to_numpy(variable).tolist() for variable in self._seeds()])
        unsaved = self.optimizers.variables_unsaved_by_keras()
        arrays = {**arrays, **{key: to_numpy(variable) for key, variable in unsaved.items()}}
        metrics = {} if self.is_validated else self._metric_variables()
        arrays.update(
            self._loaded_metrics or {key: to_numpy(variable) for key, variable in metrics.items()}
        )
        np.savez(Path(path).with_name(_ARRAYS), **{key: _plain(arrays[key]) for key in arrays})
        state = {
            "optimizers": self.optimizers.layout(),
            "sizes": self.optimizers.sizes(),
            "swapped": self.neighbours.is_swapped,
            "micro_batches": self.micro_batches.save(),
            "callbacks": callbacks,
        }
        _write(path, _STATE, state)

    def load_beside(self, path: str) -> None:
        """Load what `save_beside` has saved. The metrics wait for `restore_metrics`."""
        self._load_random(path)
        for variable, seed in zip(self._seeds(), _read(path, _SEEDS, ())):
            self._library.assign(variable, seed)
        state = _read(path, _STATE, {})
        if state:  # snapshots of release 0.1 lack this file
            arrays = _read_arrays(path)
            self._load_optimizers(arrays, state["sizes"])
            # BackupAndRestore builds the compiled optimizer, even one that never trains.
            was_compiled_unbuilt = state["optimizers"][:1] == [[]]
            first = 1 if was_compiled_unbuilt else 0
            if self.optimizers.sizes()[first:] != state["sizes"][first:]:
                warnings.warn(
                    "the optimizers have changed, so not all is restored; "
                    "give them the weights that they had, or use another folder",
                    stacklevel=2,
                )
            self._loaded_metrics = {key: arrays[key] for key in arrays if key.startswith("metric.")}
            self.neighbours.load(state["callbacks"], arrays)
            self.neighbours.match_swap_state(state["swapped"])
        self.micro_batches.load(state.get("micro_batches"))
        if internals.has_unsaved_randomness(self._library, self._model):
            message = "the state of Keras 2's random layers is not restored; Keras 3 keeps it"
            warnings.warn(message, stacklevel=2)

    def _load_optimizers(self, arrays: dict[str, Any], sizes: list[int]) -> None:
        for key, variable in self.optimizers.variables_unsaved_by_keras(sizes).items():
            self._library.assign(variable, arrays[key])

    def restore_metrics(self, in_epoch: bool, is_whole: bool) -> dict[str, Any]:
        """Put the loaded values into the metrics, if training resumes inside an epoch.

        Keras has just reset the metrics, but a resumed epoch's means must include its earlier
        batches. If those batches are the whole epoch, return the epoch's logs.
        """
        loaded, self._loaded_metrics = self._loaded_metrics, {}
        if not (loaded and in_epoch):
            return {}
        for key, variable in self._metric_variables().items():
            if key in loaded and loaded[key].shape == tuple(variable.shape):
                self._library.assign(variable, loaded[key])
        if not is_whole:
            return {}
        logs: dict[str, Any] = {}
        listed = {id(metric) for metric in self._model.metrics}
        for metric in internals.all_metrics(self._library, self._model):
            result = metric.result() if metric.variables else {}
            logs.update(result if isinstance(result, dict) else {metric.name: result})
            if id(metric) not in listed:  # Keras 2 resets this metric only once a step has run
                metric.reset_state()
        return logs

    def _metric_variables(self) -> dict[str, Any]:
        metrics = internals.all_metrics(self._library, self._model)
        return {
            f"metric.{metric.name}.{number}": variable
            for metric in reversed(metrics)
            for number, variable in enumerate(metric.variables)
        }

    def _seeds(self) -> list[Any]:
        """Return the seed variables of layers such as dropout.

        They are not weights, so Keras's file lacks them, and a pass over the data does not use
        them.
        """
        return [
            variable
            for variable in self._model.variables
            if variable.name == "seed_generator_state"
        ]

    def _random_state(self) -> dict[str, Any]:
        state = {}
        seed = internals.global_seed(self._library)
        if self._library.backend == "torch":
            state = _torch_random().random_state(self._torch_devices())
        return state if seed is None else {**state, "keras": self._library.to_numpy(seed).tolist()}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        if self._library.backend == "torch" and "cpu" in state:
            _torch_random().set_random_state(state, self._torch_devices())
        if "keras" in state:
            self._library.assign(internals.global_seed(self._library, make=True), state["keras"])

    def _torch_devices(self) -> Any:
        """Return the weights' devices. Dropout without a seed draws from its device's generator."""
        return _torch_random().devices_of(weight.value for weight in self._unsynced.weights)


def _write(path: str, name: str, value: Any) -> None:
    Path(path).with_name(name).write_text(json.dumps(encode(value, name)))


def _read(path: str, name: str, default: Any) -> Any:
    file = Path(path).with_name(name)
    return decode(json.loads(file.read_bytes())) if file.exists() else default


def _read_arrays(path: str) -> dict[str, Any]:
    with np.load(Path(path).with_name(_ARRAYS)) as file:
        return dict(file)


def _plain(array: Any) -> Any:
    """Return the array in a dtype that NumPy's files can hold, which bfloat16 is not."""
    return array.astype("float32") if array.dtype.kind == "V" else array


def _torch_random() -> Any:
    from stepsignal.adapters.torch import random_state

    return random_state
