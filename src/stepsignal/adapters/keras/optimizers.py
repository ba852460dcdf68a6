"""All the optimizers that may train a model: the compiled one, and those of its own step."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from functools import reduce
from typing import Any, Iterable, Iterator

import numpy as np

from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.settings import LONG_NAMES, chosen_optimizers


class Optimizers:
    """A GAN compiles a default that never trains. To steer and save it too does no harm."""

    def __init__(self, library: Library, model: Any) -> None:
        self._library, self._model = library, model
        step = inspect.unwrap(getattr(model.train_step, "python_function", model.train_step))
        package = str(getattr(step, "__module__", "")).partition(".")[0]
        self.has_own_step = package != library.keras.__name__
        held = [("optimizer", model.optimizer)]
        named: list[tuple[str, Any]] = []
        if self.has_own_step:
            parts = internals.layers_of(model)
            held += _opened(item for part in parts for item in vars(part).items())
            named += _opened(_named_in(step))
        kinds = self._kinds()
        self._named = [(name, one) for name, one in held + named if isinstance(one, kinds)]
        #: Those that the model holds, so that Keras's own files may have them.
        self._held = _unique(one for _, one in held if isinstance(one, kinds))
        self._all = _unique(one for _, one in self._named)
        #: Whether the step has one of PyTorch's own.
        self.has_foreign = any(
            kind.__module__ == "torch.optim.optimizer"
            for _, one in held + named
            for kind in type(one).__mro__
        )
        for one in self.leaves():
            internals.check_optimizer(library, one)

    def _kinds(self) -> tuple[type, ...]:
        keras = self._library.keras
        if not self._library.is_keras_2:
            return (keras.optimizers.Optimizer,)
        scaler = keras.mixed_precision.LossScaleOptimizer
        return keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer, scaler

    def leaves(self) -> list[Any]:
        """Those that have a rate: without the loss scalers and ``MultiOptimizer`` around them."""
        return _leaves(self._all)

    def chosen(self, name: str) -> tuple[list[Any], str]:
        """The leaves that a name such as "critic.lr" means, and what Keras calls the setting."""
        self.build_compiled()  # only then does a MultiOptimizer know its parts
        named = [*self._named, *((getattr(one, "name", ""), one) for one in self.leaves())]
        known = {key: [one for own, one in named if own == key] for key, _ in named if key}
        groups, setting = chosen_optimizers(name, known)
        leaves = _leaves(one for group in groups for one in group)
        return leaves, LONG_NAMES.get(setting, setting)

    def batches_of(self, leaf: Any) -> int:
        return int(self._library.to_numpy(internals.batch_count(leaf)))

    def updates(self, held_only: bool = False) -> int:
        """A critic that updates several times in a step does not count for more."""
        leaves = _leaves(self._held) if held_only else self.leaves()
        counts = (int(self._library.to_numpy(one.iterations)) for one in leaves)
        return min(filter(None, counts), default=0)

    def accumulation(self) -> tuple[int, int]:
        """The batches from one update to the next, and how many of them are taken in already."""
        for group in (_leaves(self._all[:1]), _leaves(self._all[1:])):
            sizes = [getattr(one, "gradient_accumulation_steps", None) or 1 for one in group]
            size = reduce(math.gcd, sizes, 0)
            if size > 1:
                return size, self.batches_of(group[0]) % size
        return 1, 0

    def may_skip(self) -> bool:
        return any(_unscaled(one) is not one for one in self._all)

    def rates(self, leaves: list[Any] | None = None) -> list[Any]:
        """The variables. A schedule has none."""
        rates = map(internals.rate_variable, self.leaves() if leaves is None else leaves)
        return _unique(one for one in rates if one is not None)

    def variables(self) -> list[Any]:
        return [variable for one in self._all for variable in self._variables_of(one)]

    def counts_and_rates(self) -> list[Any]:
        counts = map(internals.batch_count, map(_unscaled, self._all + self.leaves()))
        return [*counts, *self.rates()]

    def sizes(self) -> list[int]:
        """One that has yet to meet its weights has fewer variables."""
        return [len(self._variables_of(one)) for one in self._all]

    def variables_unsaved_by_keras(self, sizes: list[int] | None = None) -> dict[str, Any]:
        """By a key. With ``sizes``, only of the optimizers that still have that many."""
        known, now = self._library.keras.optimizers.Optimizer, self.sizes()
        saved = {id(v) for one in self._held if isinstance(one, known) for v in one.variables}
        return {
            f"optimizer.{number}.{place}": variable
            for number, (one, size) in enumerate(zip(self._all, sizes or now))
            for place, variable in enumerate(self._variables_of(one))
            if size == now[number] and id(variable) not in saved
        }

    def changed_since(self, sizes: list[int]) -> list[Any]:
        """Those that a snapshot with these sizes cannot restore, and what is inside them."""
        now = enumerate(zip(self._all, self.sizes()))
        changed = [one for number, (one, size) in now if sizes[number : number + 1] != [size]]
        return _unique([*changed, *map(_unscaled, changed), *_leaves(changed)])

    def start_afresh(self, optimizers: list[Any]) -> None:
        weights = self._model.weights
        for one in optimizers:
            if hasattr(one, "dynamic_scale"):
                self._library.assign(one.dynamic_scale, one.initial_scale)
        for leaf in _leaves(optimizers):
            twin, places = internals.unbuilt_twin(leaf), internals.places_trained(leaf, weights)
            internals.build(twin, [weights[place] for place in places])
            for variable, first in zip(self._running(leaf), self._running(twin)):
                variable.assign(first)

    def _running(self, leaf: Any) -> list[Any]:
        return [one for one in self._variables_of(leaf) if one is not internals.rate_variable(leaf)]

    def drop_gradients(self) -> None:
        for leaf in self.leaves():
            for one in internals.accumulators(leaf):
                self._library.assign(one, np.zeros(one.shape))

    def begin_averages(self) -> None:
        """In Keras 3 they are 0 until the first update, which will not come again."""
        for leaf in self.leaves():
            pairs = internals.weights_and_averages(leaf)
            if not any(self._library.to_numpy(average).any() for _, average in pairs):
                for weight, average in pairs:
                    average.assign(self._library.to_numpy(weight))

    def _variables_of(self, optimizer: Any) -> list[Any]:
        if not self._library.is_keras_2:
            return list(optimizer.variables)
        (inner,) = _leaves([optimizer])
        found = [inner.iterations, *inner.variables(), internals.rate_variable(inner)]
        found += internals.loss_scale_variables(optimizer)
        return _unique(one for one in found if one is not None)

    def layout(self) -> list[list[int]]:
        """For each, the places of its weights among the model's."""
        weights = self._model.weights
        return [internals.places_trained(_unscaled(one), weights) for one in self._all]

    def build_compiled(self) -> None:
        """A step of the user's may train other weights with it than all."""
        if self._model.built and not self.has_own_step:
            self.build()

    def build(self, layout: list[list[int]] | None = None) -> None:
        """Keras loads nothing into one that has yet to meet its weights."""
        model, weights = self._model, self._model.weights
        with self._library.scope_of(model):
            for number, (one, built) in enumerate(zip(self._all, self.layout())):
                if layout is not None and number < len(layout):
                    own = [weights[place] for place in layout[number] if place < len(weights)]
                else:
                    own = model.trainable_variables if one is model.optimizer else []
                if own and not built:
                    internals.build(_unscaled(one) if self._library.is_keras_2 else one, own)


def _unscaled(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _leaves(optimizers: Iterable[Any]) -> list[Any]:
    inner = map(_unscaled, optimizers)
    return _unique(leaf for one in inner for leaf in getattr(one, "optimizers", [one]))


def _unique(items: Iterable[Any]) -> list[Any]:
    return list({id(one): one for one in items}.values())


def _opened(items: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """With what is in lists and dicts."""
    for name, value in items:
        if isinstance(value, Mapping):
            yield from ((str(key), one) for key, one in value.items())
        elif isinstance(value, (list, tuple)):
            yield from ((f"{name}.{place}", one) for place, one in enumerate(value))
        else:
            yield name, value


def _named_in(step: Any) -> list[tuple[str, Any]]:
    """The variables from outside itself that a function uses."""
    try:
        found = inspect.getclosurevars(step)
    except (TypeError, ValueError):  # it is no plain function, or one of them is not set yet
        return []
    return [*found.nonlocals.items(), *found.globals.items()]
