"""What the built-in controls share: random state, the user's generators, and the check for NaN."""

from __future__ import annotations

import json
import math
import weakref
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping

import numpy as np

from stepsignal.controls import Controls
from stepsignal.replay.randomness import (
    PassRandomness,
    generator_state,
    is_generator,
    set_generator_state,
)


class ReplayingControls(Controls):
    """The base of controls that keep random state, so that a resumed run draws the same numbers.

    A subclass adds its framework's random state, and saves ``self._random`` with the model.
    """

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._generators = {name: given for name, given in objects.items() if is_generator(given)}
        self._objects = {
            name: given
            for name, given in objects.items()
            if given is not None and name not in self._generators
        }
        self._random = PassRandomness(_weakly(self._random_state), _weakly(self._set_random_state))

    def _random_state(self) -> dict[str, Any]:
        return {
            "own": {
                name: generator_state(generator) for name, generator in self._generators.items()
            }
        }

    def _set_random_state(self, state: dict[str, Any]) -> None:
        for name in self._generators.keys() & state.get("own", {}).keys():
            set_generator_state(self._generators[name], state["own"][name])

    def before_epoch(self, skipping: bool) -> None:
        self._random.before_epoch(skipping)

    def before_pass(self, skipping: bool) -> None:
        self._random.before_pass(skipping)

    def after_skipping(self) -> None:
        self._random.after_skipping()

    def rank_state(self) -> bytes:
        return json.dumps(self._random.save()).encode()

    def load_rank_state(self, state: bytes) -> None:
        self._random.load(json.loads(state))

    def _save_random(self, path: str) -> None:
        self._copy_random()(path)

    def _copy_random(self) -> Callable[[str], object]:
        """Return a function that writes the present random state beside a model's path."""
        text = json.dumps(self._random.save())
        return lambda path: _random_file(path).write_text(text)

    def _load_random(self, path: str) -> None:
        if _random_file(path).exists():  # release 0.1 wrote none
            self.load_rank_state(_random_file(path).read_bytes())


def objects_of(controls: Controls | None) -> Mapping[str, Any]:
    """Return the objects that built-in controls were given, by name. Other controls give none."""
    return controls._objects if isinstance(controls, ReplayingControls) else {}  # noqa: SLF001


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls the method without keeping its object alive.

    A cycle through the controls would keep their model until the garbage collector runs.
    """
    reference: Any = weakref.WeakMethod(method)
    return lambda *arguments: reference()(*arguments)


def _random_file(path: str) -> Path:
    return Path(path).with_name("random.json")


def worst_of(has_nan: bool, has_positive_infinity: bool) -> float:
    """Return the value that stands for an array which is not finite."""
    return math.nan if has_nan else math.inf if has_positive_infinity else -math.inf


def non_finite_among(named: Iterable[tuple[str, Any]]) -> dict[str, float]:
    """Return NaN or an infinity, by name, for each array that holds one.

    NumPy must be able to read the arrays. Only the first read waits for the device.
    """
    found = {}
    for name, value in named:
        array = np.asarray(value)
        is_float = array.dtype.kind in "fc" or "float" in array.dtype.name
        if is_float and not np.isfinite(array).all():
            has_positive_infinity = (array == -math.inf).sum() < np.isinf(array).sum()
            found[name] = worst_of(np.isnan(array).any(), has_positive_infinity)
    return found
