"""Saves, loads and steers the objects of a hand-written TensorFlow 2 loop."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np
import tensorflow as tf

from stepsignal.adapters.replaying import ReplayingControls, non_finite_among
from stepsignal.adapters.settings import LONG_NAMES, constant_setting, unknown_setting
from stepsignal.adapters.tensorflow import internals
from stepsignal.adapters.tensorflow.graph import draws_at_random
from stepsignal.replay.randomness import generator_state, set_generator_state
from stepsignal.support.errors import logger


class TensorFlowControls(ReplayingControls):
    """Controls over whatever ``tf.train.Checkpoint`` takes, and random generators, each by name."""

    def __init__(self, **objects: Any) -> None:
        if not tf.executing_eagerly():
            raise RuntimeError(
                "TensorFlowControls needs eager execution; in a session, use the hook"
            )
        super().__init__(objects)
        self._checkpoint = tf.train.Checkpoint(**self._objects)  # refuses what it cannot save
        named = self._objects.items()
        self._optimizers = [one for _, one in named if hasattr(one, "apply_gradients")]
        self._weights = {name: one for name, one in named if _is_model(one)}
        self._draws: dict[str, bool] = {}  # by traced function

    def scale(self, name: str, factor: float) -> None:
        key = LONG_NAMES.get(name, name)
        settings = [_setting(one, key) for one in self._optimizers if hasattr(one, key)]
        if _is_variable(self._objects.get(name)):
            settings = [self._objects[name]]
        if not settings:
            variables = (own for own, one in self._objects.items() if _is_variable(one))
            raise unknown_setting(name, {"lr", *variables})
        if not all(map(_is_variable, settings)):
            raise constant_setting(name, "only a variable can, such as a rate given as a number")
        for setting in settings:
            setting.assign(setting * factor)

    def learning_rates(self) -> Sequence[float]:
        rates = (_setting(one, "learning_rate") for one in self._optimizers)
        return [float(rate.numpy()) for rate in rates if _is_variable(rate)]

    def snapshot_file_name(self) -> str:
        return "model.ckpt"

    def find_non_finite(self) -> Mapping[str, float]:
        return non_finite_among(
            (f"{name}.{index}", variable.numpy())
            for name, one in self._objects.items()
            for index, variable in enumerate(_variables_of(one))
        )

    def save(self, path: str) -> None:
        self._checkpoint.write(path)
        scalers = ((n, one) for n, one in self._objects.items() if hasattr(one, "dynamic_scale"))
        scales = {name: float(one.dynamic_scale.numpy()) for name, one in scalers}
        _scales_file(path).write_text(json.dumps(scales))
        self._save_random(path)
        drawing = self._functions_that_draw()
        if drawing:  # a resumed script has not traced them yet
            _functions_file(path).write_text(json.dumps(drawing))

    def _functions_that_draw(self) -> list[str]:
        functions = internals.traced_functions()
        for name in functions.keys() - self._draws.keys():
            with suppress(tf.errors.NotFoundError):  # it has been collected meanwhile
                self._draws[name] = any(
                    draws_at_random(one.op) for one in functions[name]().node_def
                )
        drawing = filter(self._draws.get, functions)
        return sorted({re.sub(r"^__inference_|_\d+$", "", name) for name in drawing})

    def load(self, path: str) -> None:
        # What is made only by the first step, as an optimizer's slots are, is restored then.
        self._checkpoint.read(path).expect_partial().assert_existing_objects_matched()
        for name, scale in json.loads(_scales_file(path).read_bytes()).items():
            if name in self._objects and not self._objects[name].built:
                self._objects[name].initial_scale = scale  # the first loss is scaled before that
        self._load_random(path)
        if _functions_file(path).exists():
            logger.warning(
                "the state of tf.random's ops in the functions %s is not restored; "
                "draw from a tf.random.Generator there",
                json.loads(_functions_file(path).read_bytes()),
            )

    def load_weights(self, path: str) -> None:
        seeds = [(one, one.numpy()) for one in self._seeds()]
        status = tf.train.Checkpoint(**self._weights).read(path)
        status.expect_partial().assert_existing_objects_matched()
        for variable, value in seeds:
            variable.assign(value)

    def why_unable(self, operation: str) -> str | None:
        has_model = operation == "scale" or self._weights
        return None if has_model else "no model was given; pass model=..."

    def keeps_position(self, data: Any) -> bool:
        return any(one is data for one in self._objects.values())

    def _seeds(self) -> list[Any]:
        """Those of Keras's layers, such as dropout."""
        variables = (one for model in self._weights.values() for one in _variables_of(model))
        return [one for one in variables if one.name == "seed_generator_state"]

    def _random_state(self) -> dict[str, Any]:
        generator = tf.random.get_global_generator()
        states = [one.numpy().tolist() for one in (generator.state, *self._seeds())]
        eager = internals.eager_seeds()
        seeded = eager and [eager[0], generator_state(eager[1])]
        return {**super()._random_state(), "states": states, "seeded": seeded}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        super()._set_random_state(state)
        variables = (tf.random.get_global_generator().state, *self._seeds())
        for variable, saved in zip(variables, state["states"]):
            variable.assign(np.array(saved, variable.numpy().dtype))
        if state["seeded"] is not None:
            seed, position = state["seeded"]
            tf.random.set_seed(seed)  # also drops the kernels, which count their own calls
            eager = internals.eager_seeds()
            set_generator_state(eager and eager[1], position)


def _scales_file(path: str) -> Path:
    return Path(path).with_name("scales.json")


def _functions_file(path: str) -> Path:
    return Path(path).with_name("functions.json")


def _is_variable(one: Any) -> bool:
    return hasattr(one, "assign_add") and hasattr(one, "numpy")


def _setting(optimizer: Any, key: str) -> Any:
    """None for a schedule, whose current value Keras 2 shows as a variable."""
    config = optimizer.get_config() if hasattr(optimizer, "get_config") else {}
    return None if isinstance(config.get(key), dict) else getattr(optimizer, key, None)


def _is_model(one: Any) -> bool:
    if _is_variable(one):
        return bool(one.trainable)
    return hasattr(one, "trainable_variables") and not hasattr(one, "apply_gradients")


def _variables_of(one: Any) -> Sequence[Any]:
    variables = [one] if _is_variable(one) else getattr(one, "variables", ())
    return variables() if callable(variables) else variables  # a method in older optimizers
