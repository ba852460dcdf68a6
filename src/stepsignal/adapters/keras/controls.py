"""Saves, loads and steers a Keras model."""

from __future__ import annotations

import json
import warnings
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np

from stepsignal.actions.capture import capture, take_whole
from stepsignal.adapters.hooking import replace
from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.accumulation import MicroBatches
from stepsignal.adapters.keras.copying import Copier
from stepsignal.adapters.keras.group import Workers
from stepsignal.adapters.keras.library import Library, storable
from stepsignal.adapters.keras.means import RunningMeans
from stepsignal.adapters.keras.neighbours import Neighbours
from stepsignal.adapters.keras.optimizers.settings import OUT_OF_REACH, SettingControls
from stepsignal.adapters.keras.weights_file import save_weights
from stepsignal.adapters.ranks import path_on_worker
from stepsignal.adapters.replaying import non_finite_among
from stepsignal.layers.attached import remade_later
from stepsignal.layers.protocols import Branches, KnowsWeights, TrainerState
from stepsignal.staging.buffers import HostBuffers
from stepsignal.staging.controls import Staged, StagingControls
from stepsignal.support.json_safe import decode, encode

_SEEDS, _STATE, _ARRAYS = "seeds.json", "keras.json", "keras.npz"
_OPERATIONS = ("scale", "get", "save", "load", "load_weights", "roll_back")


def controls_of(model: Any, callbacks: Sequence[Any] = ()) -> KerasControls:
    return remade_later(KerasControls(Library(model), model, callbacks), controls_of, model=model)


class KerasControls(SettingControls, StagingControls, KnowsWeights, Branches):
    """The controls for a Keras model, its optimizers, and the state of Keras's own callbacks."""

    #: What every rank adds to its part of a snapshot. The tracker's own list is for rank 0 alone.
    trainer_states: Sequence[TrainerState] = ()

    def __init__(self, library: Library, model: Any, callbacks: Sequence[Any]) -> None:
        super().__init__(library, model)
        self.micro_batches = MicroBatches(library, self.optimizers)
        self.means = RunningMeans(library, model)
        self.neighbours = Neighbours(library, model, callbacks)
        self.workers = Workers(library, model)
        self._copier = Copier(library, model, self.optimizers)
        self._lacks: dict[str, str | None] = {}

    def lack_for(self, operation: str) -> str | None:
        """Return a sentence about a private name that the operation needs and Keras lacks."""
        if operation not in self._lacks:
            of_model = internals.needs_of_model(self._library, self._unsynced, operation)
            others = self.optimizers.needs(operation), self.neighbours.needs(operation)
            self._lacks[operation] = internals.lack(self._library, chain(of_model, *others))
        return self._lacks[operation]

    def why_unable(self, operation: str) -> str | None:
        if operation not in _OPERATIONS:
            return super().why_unable(operation)
        is_of_weights = operation in ("save", "load_weights")
        if operation == "load" and not self._unsynced.built:
            return "the model has no weights yet; call model.build(...) before fit"
        if self.optimizers.has_torch_optimizer and not is_of_weights:
            return f"train_step uses an optimizer of torch.optim; {OUT_OF_REACH}"
        if is_of_weights and self.workers.has_remote_shards():
            return "Keras cannot read weights that are split over JAX's processes; save with Orbax"
        return self.lack_for(operation)

    def device_bytes(self) -> int | None:
        return self._library.device_bytes(self._unsynced)

    def snapshot_file_name(self) -> str:
        return "model.weights.h5"

    def weight_objects(self) -> Iterable[object]:
        return [self._unsynced, *self._unsynced.weights]

    def find_non_finite(self) -> Mapping[str, float]:
        return self._non_finite_among(self._trained())

    def _non_finite_among(self, variables: Mapping[str, Any]) -> Mapping[str, float]:
        to_numpy = self._library.ops.convert_to_numpy
        return non_finite_among((name, to_numpy(one)) for name, one in variables.items())

    def _trained(self) -> dict[str, Any]:
        """Return the trainable weights and the optimizers' variables, by name."""
        weights = enumerate(self._model.weights)  # Keras's names vary between processes
        trained = set(map(id, self._model.trainable_weights))
        found = [(f"weights[{n}]", weight) for n, weight in weights if id(weight) in trained]
        found += [(f"optimizer[{n}]", one) for n, one in enumerate(self.optimizers.variables())]
        return dict(found)

    def has_loss_scaler(self) -> bool:
        return self.optimizers.may_skip()

    def save(self, path: str) -> None:
        self.optimizers.build_compiled()
        with self.workers.saving():
            save_weights(self._model, path)
        self.save_beside(path)

    def copy_state(self, buffers: HostBuffers) -> Staged | None:
        self.optimizers.build_compiled()
        trained = self._trained()
        state, unsaved = self.optimizers.save()
        with self.workers.saving():
            copy = self._copier.copy([*unsaved.values()], buffers)
        if copy is None:
            return None
        write_weights, copies = copy
        write_beside = self._copy_beside(state, {key: copies[id(unsaved[key])] for key in unsaved})
        # The file lacks a variable that its layer saves in another form, as it does LoRA's factors.
        uncopied = {name: one for name, one in trained.items() if id(one) not in copies}
        found = self._non_finite_among(uncopied)
        copied = [(name, copies[id(one)]) for name, one in trained.items() if id(one) in copies]

        def write(path: str) -> None:
            write_weights(path)
            write_beside(path)

        return Staged(write, lambda: {**non_finite_among(copied), **found})

    def is_sharded(self) -> bool:
        return self.workers.save_together()

    def save_part(self, path: str) -> None:
        with path_on_worker(path, self.workers.is_first) as own:
            capture(self.trainer_states, own, partial(self.save, own)).write(own)

    def begin_save_part(self, path: str, buffers: HostBuffers) -> Staged | None:
        """Let the first of JAX's processes copy the model, which each of them has whole.

        They need each other only to make or assign a variable. On the other backends, they also
        have to read the variables together.
        """
        if self._library.backend != "jax" or self.trainer_states:
            return None
        self.optimizers.build_compiled()
        if not self.workers.is_first:
            return Staged(write=lambda path: None, find_non_finite=dict)
        return capture((), path, partial(take_whole, self, path, buffers, None))

    def load(self, path: str) -> None:
        left_out, state = self.build_for(path), _read(path, _STATE, {})
        with self.optimizers.reading_shifted(state):
            self._load_file(path, left_out)
        self.load_beside(path)
        self.optimizers.place_schedules(state)

    def branch(self, path: str) -> None:
        self._library.synced(self._unsynced)
        self.optimizers.build_compiled()  # for the weights that this script trains
        self.load(path)

    def load_weights(self, path: str) -> None:
        self._load_file(path, left_out=self.optimizers.with_parts())
        self.optimizers.begin_averages(again=True)  # Keras ends a fit with the averages as weights

    def roll_back(self, path: str) -> None:
        self._library.synced(self._unsynced)
        state = _read(path, _STATE, {})
        stateless = self.optimizers.changed_since(state)
        with self.optimizers.rolling_back(stateless), self.optimizers.reading_shifted(state):
            self._load_file(path, left_out=stateless)
            if state:
                self.optimizers.load(state, _read_arrays(path))
        self.micro_batches.forget_losses()
        self.means.have_undone_batches = True

    def _load_file(self, path: str, left_out: Sequence[Any]) -> None:
        """Load Keras's weights file, optimizers included, except for the objects in ``left_out``.

        The metrics are left out too, because loading fails on one that the file lacks.
        """
        with ExitStack() as undo:
            for owner in (*left_out, *self._model.metrics):
                replace(undo, owner, "load_own_variables", lambda store: None)
            self._model.load_weights(path)

    # What Keras's own file lacks

    def build_for(self, path: str) -> list[Any]:
        """Build the optimizers as they were saved. Return those that are built in another way."""
        self._library.synced(self._unsynced)
        state = _read(path, _STATE, {})
        self.optimizers.build(state.get("optimizers"))
        return self.optimizers.changed_since(state)

    def save_beside(self, path: str) -> None:
        """Save the random state, metrics and other state that Keras's file at ``path`` lacks."""
        state, unsaved = self.optimizers.save()
        arrays = {key: self._library.to_numpy(variable) for key, variable in unsaved.items()}
        self._copy_beside(state, arrays)(path)

    def _copy_beside(self, state: dict[str, Any], arrays: dict[str, Any]) -> Callable[[str], None]:
        """Add the rest to the optimizers' state and arrays. Return the function that writes all."""
        seeds = [self._library.to_numpy(seed).tolist() for seed in self._seeds()]
        # ``EarlyStopping`` replaces the weights that it keeps, so those need no copy.
        callbacks, kept_weights = self.neighbours.save()
        state = {**state, "callbacks": callbacks, "micro_batches": self.micro_batches.save()}
        values = {_SEEDS: seeds, _STATE: state}
        texts = {name: json.dumps(encode(value, name)) for name, value in values.items()}
        arrays = {**kept_weights, **arrays, **self.means.save()}
        return partial(_write_beside, self._copy_random(), texts, arrays)

    def load_beside(self, path: str) -> None:
        """Load what `save_beside` has saved."""
        self._load_random(path)
        for variable, seed in zip(self._seeds(), _read(path, _SEEDS, ())):
            self._library.assign(variable, seed)
        state = _read(path, _STATE, {})
        if state:  # snapshots of release 0.1 lack this file
            arrays = _read_arrays(path)
            self.optimizers.warn_if_changed(state)
            self.optimizers.load(state, arrays)
            self.means.load(arrays)
            self.neighbours.load(state["callbacks"], arrays)
        self.micro_batches.load(state.get("micro_batches"))
        layers = internals.layers_of(self._model) if self._library.is_keras_2 else ()
        kinds = ("Dropout", "GaussianNoise", "Random")
        if any(kind in type(layer).__name__ for layer in layers for kind in kinds):
            message = "the state of Keras 2's random layers is not restored; Keras 3 keeps it"
            warnings.warn(message, stacklevel=2)

    def _seeds(self) -> list[Any]:
        """Return the seeds of layers such as dropout, which are variables but not weights."""
        weights = set(map(id, self._model.weights))
        return [variable for variable in self._model.variables if id(variable) not in weights]

    def _random_state(self) -> dict[str, Any]:
        state, seed = {}, internals.global_seed(self._library)
        if self._library.backend == "torch":
            random, devices = self._torch_generators()
            state = random.random_state(devices)
        return state if seed is None else {**state, "keras": self._library.to_numpy(seed).tolist()}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        if self._library.backend == "torch" and "cpu" in state:
            random, devices = self._torch_generators()
            random.set_random_state(state, devices)
        if "keras" in state:
            self._library.assign(internals.global_seed(self._library, make=True), state["keras"])

    def _torch_generators(self) -> tuple[Any, Any]:
        """Return the module for PyTorch's random state, and the devices that dropout draws on."""
        from stepsignal.adapters.torch import random_state

        return random_state, random_state.devices_of(one.value for one in self._unsynced.weights)


def _write_beside(
    write_random: Callable[[str], object], texts: dict[str, str], arrays: dict[str, Any], path: str
) -> None:
    write_random(path)
    np.savez(Path(path).with_name(_ARRAYS), **{key: storable(arrays[key]) for key in arrays})
    for name, text in texts.items():
        Path(path).with_name(name).write_text(text)


def _read(path: str, name: str, default: Any) -> Any:
    file = Path(path).with_name(name)
    return decode(json.loads(file.read_bytes())) if file.exists() else default


def _read_arrays(path: str) -> dict[str, Any]:
    with np.load(Path(path).with_name(_ARRAYS)) as file:
        return dict(file)
