"""Saves, loads and steers the objects of a hand-written TensorFlow 2 loop."""

from __future__ import annotations

import json
import re
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from stepsignal.adapters.ranks import path_on_worker
from stepsignal.adapters.replaying import ReplayingControls, non_finite_among
from stepsignal.adapters.settings import (
    LONG_NAMES,
    SCHEDULED,
    SHORT_NAMES,
    chosen_optimizers,
    constant_setting,
    settings_in_config,
    unknown_setting,
)
from stepsignal.adapters.tensorflow import group, internals
from stepsignal.adapters.tensorflow.eager import optimizers, reading, workers
from stepsignal.adapters.tensorflow.eager.copying import copy_checkpoint
from stepsignal.adapters.tensorflow.eager.optimizers import is_variable, setting_of, variables_of
from stepsignal.adapters.tensorflow.graph import draws_at_random
from stepsignal.replay.randomness import generator_state, set_generator_state
from stepsignal.staging.buffers import HostBuffers
from stepsignal.staging.controls import Staged, StagingControls
from stepsignal.support.errors import logger

_BUILD_FIRST = "call the model once before training begins"


class TensorFlowControls(ReplayingControls, StagingControls):
    """Controls for an eager or ``tf.function`` loop.

    Pass each object by name: anything that ``tf.train.Checkpoint`` takes, and random generators.

    Call the model once before training, so that the first snapshot has its weights. Random ops in a
    ``tf.function``, ops with a seed of their own, and ``keras.random`` without a ``SeedGenerator``
    do not resume. Draw from a ``tf.random.Generator`` that the controls have.

    For a branch with another optimizer or schedule, do not ``compile`` the model with the
    optimizer, since the model's checkpoint would then include it.

    The loop waits for the whole save before TensorFlow 2.16, and with registered savers, DTensors,
    parameter servers, or variables that several workers sync on read.
    """

    def __init__(self, **objects: Any) -> None:
        if not tf.executing_eagerly():
            raise RuntimeError("TensorFlowControls needs eager execution; use SessionControls")
        super().__init__(objects)
        self._checkpoint = tf.train.Checkpoint(**self._objects)  # refuses what it cannot save
        named = self._objects.items()
        self._optimizers = {name: item for name, item in named if hasattr(item, "apply_gradients")}
        self._weights = {name: item for name, item in named if _is_model(item)}
        per_rank = (tf.data.Iterator, tf.random.Generator)
        self._per_rank_objects = {name: item for name, item in named if isinstance(item, per_rank)}
        self._saves_without_workers = False
        #: By the name of each traced function, whether it has a stateful random op.
        self._draws: dict[str, bool] = {}
        self._readers: dict[str, Callable[[], Any]] = {}

    def _owners_of(self, name: str) -> tuple[list[Any], str]:
        """Return the optimizers that have a setting, and their own name for it."""
        chosen, setting = chosen_optimizers(name, self._optimizers)
        key = LONG_NAMES.get(setting, setting)
        owners = [optimizer for optimizer in chosen if setting_of(optimizer, key) is not None]
        if not owners:
            known = {given for given, item in self._objects.items() if is_variable(item)}
            if setting != "lr":
                known.add("lr")
            raise unknown_setting(setting, known)
        return owners, key

    def scale(self, name: str, factor: float) -> None:
        settings: list[Any] = [self._objects.get(name)]
        if not is_variable(settings[0]):
            owners, key = self._owners_of(name)
            settings = [setting_of(optimizer, key) for optimizer in owners]
        if not all(map(is_variable, settings)):
            raise constant_setting(name, "only a variable can, such as a rate given as a number")
        distinct = {id(setting): setting for setting in settings}  # optimizers may share one
        for setting in distinct.values():
            setting.assign(setting * factor)

    def get(self, name: str) -> Any:
        if is_variable(self._objects.get(name)):
            return tf.convert_to_tensor(self._objects[name])
        if name not in self._readers:
            owners, key = self._owners_of(name)
            self._readers[name] = optimizers.reader_of(owners[0], key)
        return self._readers[name]()

    def device_bytes(self) -> int | None:
        names = [device.name for device in tf.config.list_logical_devices("GPU")]
        sizes = [tf.config.experimental.get_memory_info(name)["current"] for name in names]
        return sum(sizes) if sizes else None

    def learning_rates(self) -> Sequence[float]:
        rates = (setting_of(optimizer, "learning_rate") for optimizer in self._optimizers.values())
        return [float(rate.numpy()) for rate in rates if is_variable(rate)]

    def optimizer_settings(self) -> Mapping[str, Any]:
        variables = self._setting_variables()
        found = {name: float(variable.numpy()) for name, variable in variables.items()}
        for name, optimizer in self._optimizers.items():
            found = {**settings_in_config(name, optimizers.inner_of(optimizer)), **found}
        return found

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        """Assign the settings that are variables.

        No other setting is in a snapshot, so the others already have the script's values.
        """
        for name, variable in self._setting_variables().items():
            if name in settings:
                variable.assign(settings[name])

    def _setting_variables(self) -> dict[str, Any]:
        """Return the optimizers' own, and those that were given under a name such as "lr"."""
        named = {SHORT_NAMES.get(name, name): item for name, item in self._objects.items()}
        given = {name: named[name] for name in SCHEDULED if is_variable(named.get(name))}
        own = {
            f"{name}.{SHORT_NAMES.get(key, key)}": variable
            for name, optimizer in self._optimizers.items()
            for key, variable in optimizers.setting_variables(optimizer).items()
        }
        return {**{name: one for name, one in given.items() if not len(one.shape)}, **own}

    def snapshot_file_name(self) -> str:
        return "model.ckpt"

    def find_non_finite(self) -> Mapping[str, float]:
        return non_finite_among((name, one.numpy()) for name, one in self._trained().items())

    def _trained(self) -> dict[str, Any]:
        return {
            f"{name}.{index}": variable
            for name, owner in {**self._weights, **self._optimizers}.items()
            for index, variable in enumerate(variables_of(owner))
            if name in self._optimizers or variable.trainable
        }

    def has_loss_scaler(self) -> bool:
        return any(hasattr(optimizer, "inner_optimizer") for optimizer in self._optimizers.values())

    def is_sharded(self) -> bool:
        metrics = (item for item in self._objects.values() if hasattr(item, "update_state"))
        # A model or metric that is not built yet may still make a variable that is synced on read.
        may_grow = not all(map(variables_of, (*self._weights.values(), *metrics)))
        is_sharded = self._is_read_together() or (group.is_connected() and may_grow)
        self._saves_without_workers = group.is_connected() and not is_sharded
        return is_sharded

    def _is_read_together(self) -> bool:
        """Return whether a save would read a variable that all workers must read together."""
        if not internals.may_have_workers():
            return False
        saved = tf.train.TrackableView(self._checkpoint).descendants()
        held = (variable for item in self._objects.values() for variable in variables_of(item))
        # A Keras 3 variable wraps TensorFlow's.
        inner = (getattr(variable, "value", None) for variable in held)
        return any(map(workers.is_read_together, (*saved, *inner)))

    def save_part(self, path: str) -> None:
        with path_on_worker(path, group.own_rank() == 0) as own_path:
            self._write(own_path)

    def rank_state(self) -> bytes:
        return workers.pack(super().rank_state(), self._per_rank_objects)

    def load_rank_state(self, state: bytes) -> None:
        super().load_rank_state(workers.unpack(state, self._per_rank_objects))

    def save(self, path: str) -> None:
        self._check_read_alone()
        self._write(path)

    def copy_state(self, buffers: HostBuffers) -> Staged | None:
        self._check_read_alone()
        copy = copy_checkpoint(self._checkpoint, buffers)
        if copy is None:
            return None
        write_tensors, copies = copy
        write_beside = self._copy_beside()
        checked = [
            (name, copies[id(variable)] if id(variable) in copies else variable.numpy())
            for name, variable in self._trained().items()
        ]

        def write(path: str) -> None:
            write_tensors(path)
            write_beside(path)

        return Staged(write, partial(non_finite_among, checked))

    def _check_read_alone(self) -> None:
        if self._saves_without_workers and self._is_read_together():
            raise RuntimeError(
                "a variable that the workers must read together was made after training began, "
                "so this save would wait for ever; make all metrics and layers before that"
            )

    def _write(self, path: str) -> None:
        self._checkpoint.write(path)
        self._copy_beside()(path)

    def _copy_beside(self) -> Callable[[str], None]:
        """Return a function that writes the state which the checkpoint lacks, as it is now."""
        for name, model in self._weights.items():
            if not variables_of(model):
                logger.warning("%s has no weights to save yet; %s", name, _BUILD_FIRST)
        scales = {
            name: float(item.dynamic_scale.numpy())
            for name, item in self._objects.items()
            if hasattr(item, "dynamic_scale")
        }
        write_random, drawing = self._copy_random(), self._functions_that_draw()
        described = reading.described(self._optimizers)

        def write(path: str) -> None:
            reading.optimizers_file(path).write_text(described)
            _scales_file(path).write_text(json.dumps(scales))
            write_random(path)
            if drawing:  # `load` warns of these, and a resumed script has not traced them by then
                _functions_file(path).write_text(json.dumps(drawing))

        return write

    def _functions_that_draw(self) -> list[str]:
        """Return the names of the traced functions whose random state no checkpoint holds."""
        lack = internals.lack_for_functions()
        if lack is not None:
            return [f"which cannot be listed: {lack}"]
        functions = internals.traced_functions()
        for name in functions.keys() - self._draws.keys():
            with suppress(tf.errors.NotFoundError):  # the function was garbage-collected
                nodes = functions[name]().node_def
                self._draws[name] = any(draws_at_random(node.op) for node in nodes)
        drawing = filter(self._draws.get, functions)
        return sorted({re.sub(r"^__inference_|_\d+$", "", name) for name in drawing})

    def load(self, path: str) -> None:
        # The checkpoint has wrapped each list and dict, and saves those wrappers.
        objects = {name: getattr(self._checkpoint, name) for name in self._objects}
        reading.read(objects, self._optimizers, self._weights, path)
        for name, scale in json.loads(_scales_file(path).read_bytes()).items():
            if name in self._objects and not self._objects[name].built:
                # The first loss is scaled before the optimizer is built and its scale restored.
                self._objects[name].initial_scale = scale
        self._load_random(path)
        if _functions_file(path).exists():
            logger.warning(
                "the state of tf.random's ops in the functions %s is not restored; "
                "draw from a tf.random.Generator there",
                json.loads(_functions_file(path).read_bytes()),
            )

    def load_weights(self, path: str) -> None:
        # A model's checkpoint includes the optimizers that the model holds. Their variables must
        # keep their values, and those that were made after the save are missing from the file.
        checkpoint = tf.train.Checkpoint(**self._weights)
        parts = tf.train.TrackableView(checkpoint).descendants()
        kept: list[Any] = []
        for part in parts:
            if hasattr(part, "apply_gradients"):
                kept += [*variables_of(part), *optimizers.kept_by_rollback(part)]
        with _preserving([*kept, *self._seeds()]):
            try:
                checkpoint.read(path).expect_partial().assert_existing_objects_matched()
            except AssertionError:
                wanted = filter(is_variable, tf.train.TrackableView(checkpoint).descendants())
                found = tf.train.CheckpointView(path).match(checkpoint).values()
                if not kept or set(map(id, wanted)) - set(map(id, [*found, *kept])):
                    raise

    def roll_back(self, path: str) -> None:
        names = self._objects.keys() - self._per_rank_objects.keys()
        # The checkpoint has wrapped each list, which so has `variables`.
        objects = {name: getattr(self._checkpoint, name) for name in names}
        kept: list[Any] = []
        for optimizer in self._optimizers.values():
            kept += optimizers.kept_by_rollback(optimizer)
        for name in objects.keys() - self._optimizers.keys():
            survives = partial(_survives_rollback, name in self._weights)
            kept += filter(survives, variables_of(objects[name]))
        weights = [weight for model in self._weights.values() for weight in variables_of(model)]
        with _preserving(kept):
            try:
                self.load_weights(path)
            except AssertionError as error:
                raise ValueError(f"{path} lacks weights; {_BUILD_FIRST}") from error
            for optimizer in self._optimizers.values():
                optimizers.start_afresh(optimizer, weights)
            tf.train.Checkpoint(**objects).read(path).expect_partial()
            saved_counts = list(map(optimizers.count_of, self._optimizers.values()))
        for optimizer, saved_count in zip(self._optimizers.values(), saved_counts):
            optimizers.fit_moments(optimizer, saved_count)

    def why_unable(self, operation: str) -> str | None:
        if operation not in ("scale", "get", "gradient_norms") and not self._weights:
            return "no model was given; pass model=..."
        inner = list(map(optimizers.inner_of, self._optimizers.values()))
        lacks = [] if operation == "save" else list(map(internals.lack_for_settings, inner))
        if operation in ("save", "load"):
            lacks.append(internals.lack_for_seeds())
        if operation == "roll_back":
            lacks += map(internals.lack_for_averages, inner)
        return next(filter(None, lacks), None) or super().why_unable(operation)

    def keeps_position(self, data: Any) -> bool:
        return any(item is data for item in self._objects.values())

    def _seeds(self) -> list[Any]:
        """Return the seed variables of Keras's random layers, such as dropout."""
        variables = (one for model in self._weights.values() for one in variables_of(model))
        return [variable for variable in variables if variable.name == "seed_generator_state"]

    def _random_state(self) -> dict[str, Any]:
        generator = tf.random.get_global_generator()
        states = [variable.numpy().tolist() for variable in (generator.state, *self._seeds())]
        # Each pass asks for this state, even in a run that saves nothing.
        eager = None if internals.lack_for_seeds() else internals.eager_seeds()
        seeded = None if eager is None else [eager[0], generator_state(eager[1])]
        return {**super()._random_state(), "states": states, "seeded": seeded}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        super()._set_random_state(state)
        variables = (tf.random.get_global_generator().state, *self._seeds())
        for variable, saved in zip(variables, state["states"]):
            variable.assign(np.array(saved, variable.numpy().dtype))
        if state["seeded"] is not None:
            seed, position = state["seeded"]
            tf.random.set_seed(seed)  # also drops the kernels, which count their own calls
            _, op_seeds = internals.eager_seeds() or (None, None)
            set_generator_state(op_seeds, position)


@contextmanager
def _preserving(variables: Sequence[Any]) -> Iterator[None]:
    """Give the variables their present values back when the block ends."""
    values = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values):
            variable.assign(value)


def _survives_rollback(is_in_model: bool, variable: Any) -> bool:
    """Return whether a rollback leaves a variable as it is.

    It leaves counters and random state, which are not floats, and settings, which are the finite
    scalars outside any model.
    """
    if not tf.as_dtype(variable.dtype).is_floating:
        return True
    is_setting = not is_in_model and len(variable.shape) == 0
    return is_setting and bool(np.isfinite(variable.numpy()))


def _scales_file(path: str) -> Path:
    return Path(path).with_name("scales.json")


def _functions_file(path: str) -> Path:
    return Path(path).with_name("functions.json")


def _is_model(item: Any) -> bool:
    if is_variable(item):
        return bool(item.trainable)
    return hasattr(item, "trainable_variables") and not hasattr(item, "apply_gradients")
