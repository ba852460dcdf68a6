"""All the optimizers that may train a model: the compiled one, and those of its own step."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from functools import reduce
from typing import Any, Iterable, Iterator

from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.library import Library


class Optimizers:
    """A GAN compiles a default that never trains. To steer and save it too does no harm."""

    def __init__(self, library: Library, model: Any) -> None:
        self._library, self._model = library, model
        step = inspect.unwrap(getattr(model.train_step, "python_function", model.train_step))
        package = str(getattr(step, "__module__", "")).partition(".")[0]
        self.has_own_step = package != library.keras.__name__
        held = [model.optimizer]
        named: list[Any] = []
        if self.has_own_step:
            held += _opened(
                one for part in internals.layers_of(model) for one in vars(part).values()
            )
            named += _opened(_named_in(step))
        kinds = self._kinds()
        #: Those that the model holds, so that Keras's own files may have them.
        self._held = _unique(one for one in held if isinstance(one, kinds))
        self._all = _unique(one for one in held + named if isinstance(one, kinds))
        #: Whether the step has one of PyTorch's own.
        self.has_foreign = any(
            kind.__module__ == "torch.optim.optimizer"
            for one in held + named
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
                return size, int(self._library.to_numpy(internals.batches_taken(group[0]))) % size
        return 1, 0

    def rates(self) -> list[Any]:
        """The variables. A schedule has none."""
        rates = map(internals.rate_variable, self.leaves())
        return _unique(one for one in rates if one is not None)

    def variables(self) -> list[Any]:
        return [variable for one in self._all for variable in self._variables_of(one)]

    def variables_unsaved_by_keras(self) -> list[Any]:
        known = self._library.keras.optimizers.Optimizer
        saved = {id(v) for one in self._held if isinstance(one, known) for v in one.variables}
        return [one for one in self.variables() if id(one) not in saved]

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


def _opened(values: Iterable[Any]) -> Iterator[Any]:
    """With the items of lists and dicts."""
    for value in values:
        if isinstance(value, Mapping):
            yield from value.values()
        elif isinstance(value, (list, tuple)):
            yield from value
        else:
            yield value


def _named_in(step: Any) -> list[Any]:
    """The variables from outside itself that a function uses."""
    try:
        found = inspect.getclosurevars(step)
    except (TypeError, ValueError):  # it is no plain function, or one of them is not set yet
        return []
    return [*found.nonlocals.values(), *found.globals.values()]
