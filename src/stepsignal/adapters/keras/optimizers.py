"""Finds the optimizers that may train a model: the compiled one, and any in its ``train_step``."""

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
    """All the optimizers of one model.

    A *leaf* is an optimizer that updates weights itself, unlike a loss scaler or a
    ``MultiOptimizer`` around it. A GAN compiles a default optimizer that never trains. That one is
    included, since steering and saving it does no harm.
    """

    def __init__(self, library: Library, model: Any) -> None:
        self._library, self._model = library, model
        step = inspect.unwrap(getattr(model.train_step, "python_function", model.train_step))
        package = str(getattr(step, "__module__", "")).partition(".")[0]
        self.has_own_step = package != library.keras.__name__
        held = [("optimizer", model.optimizer)]
        named: list[tuple[str, Any]] = []
        if self.has_own_step:
            parts = internals.layers_of(model)
            held += _flattened(item for part in parts for item in vars(part).items())
            named += _flattened(_outer_variables(step))
        kinds = self._kinds()
        self._named = [(name, one) for name, one in held + named if isinstance(one, kinds)]
        #: The optimizers that are attributes of the model, and so may be in Keras's own files.
        self._held = _unique(one for _, one in held if isinstance(one, kinds))
        self._all = _unique(one for _, one in self._named)
        #: Whether ``train_step`` has an optimizer of ``torch.optim``.
        self.has_torch_optimizer = any(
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
        """Return the optimizers that have a learning rate, without the wrappers around them."""
        return _leaves(self._all)

    def chosen(self, name: str) -> tuple[list[Any], str]:
        """Return the leaves that a name like "critic.lr" means, and the setting's name in Keras."""
        self.build_compiled()  # only then does a MultiOptimizer know its parts
        named = [*self._named, *((getattr(one, "name", ""), one) for one in self.leaves())]
        known = {key: [one for own, one in named if own == key] for key, _ in named if key}
        groups, setting = chosen_optimizers(name, known)
        leaves = _leaves(one for group in groups for one in group)
        return leaves, LONG_NAMES.get(setting, setting)

    def batches_of(self, leaf: Any) -> int:
        return int(self._library.to_numpy(internals.batch_count(leaf)))

    def updates(self, held_only: bool = False) -> int:
        """Return the number of updates so far, as the lowest count that is not zero.

        A critic that updates several times in a step therefore does not raise it. With
        ``held_only``, only the optimizers that are attributes of the model count.
        """
        leaves = _leaves(self._held) if held_only else self.leaves()
        counts = (int(self._library.to_numpy(leaf.iterations)) for leaf in leaves)
        return min(filter(None, counts), default=0)

    def accumulation(self) -> tuple[int, int]:
        """Return the number of batches per update, and how many are already accumulated."""
        for group in (_leaves(self._all[:1]), _leaves(self._all[1:])):
            sizes = [getattr(leaf, "gradient_accumulation_steps", None) or 1 for leaf in group]
            size = reduce(math.gcd, sizes, 0)
            if size > 1:
                return size, self.batches_of(group[0]) % size
        return 1, 0

    def may_skip(self) -> bool:
        """Return whether there is a loss scaler, which may skip an update."""
        return any(_unscaled(optimizer) is not optimizer for optimizer in self._all)

    def rates(self, leaves: list[Any] | None = None) -> list[Any]:
        """Return the variables that hold learning rates. An optimizer with a schedule has none."""
        rates = map(internals.rate_variable, self.leaves() if leaves is None else leaves)
        return _unique(rate for rate in rates if rate is not None)

    def variables(self) -> list[Any]:
        return [variable for optimizer in self._all for variable in self._variables_of(optimizer)]

    def counts_and_rates(self) -> list[Any]:
        counts = map(internals.batch_count, map(_unscaled, self._all + self.leaves()))
        return [*counts, *self.rates()]

    def sizes(self) -> list[int]:
        """Return each optimizer's number of variables. One that is not built yet has fewer."""
        return [len(self._variables_of(optimizer)) for optimizer in self._all]

    def variables_unsaved_by_keras(self, sizes: list[int] | None = None) -> dict[str, Any]:
        """Return the optimizers' variables that Keras's file lacks, by their keys in our file.

        With ``sizes``, leave out the optimizers whose number of variables has changed.
        """
        known = self._library.keras.optimizers.Optimizer
        now = self.sizes()
        saved = {
            id(v)
            for optimizer in self._held
            if isinstance(optimizer, known)
            for v in optimizer.variables
        }
        return {
            f"optimizer.{number}.{index}": variable
            for number, (optimizer, size) in enumerate(zip(self._all, sizes or now))
            for index, variable in enumerate(self._variables_of(optimizer))
            if size == now[number] and id(variable) not in saved
        }

    def changed_since(self, sizes: list[int]) -> list[Any]:
        """Return the optimizers that a snapshot with these ``sizes`` cannot restore.

        The optimizers that they wrap are included.
        """
        now = enumerate(zip(self._all, self.sizes()))
        changed = [one for number, (one, size) in now if sizes[number : number + 1] != [size]]
        return _unique([*changed, *map(_unscaled, changed), *_leaves(changed)])

    def reinitialize(self, optimizers: list[Any]) -> None:
        """Give these optimizers the state of new ones, but keep their learning rates."""
        weights = self._model.weights
        for optimizer in optimizers:
            if hasattr(optimizer, "dynamic_scale"):
                self._library.assign(optimizer.dynamic_scale, optimizer.initial_scale)
        for leaf in _leaves(optimizers):
            fresh = internals.unbuilt_copy(leaf)
            indices = internals.trained_indices(leaf, weights)
            internals.build(fresh, [weights[index] for index in indices])
            for variable, initial in zip(
                self._state_without_rate(leaf), self._state_without_rate(fresh)
            ):
                variable.assign(initial)

    def _state_without_rate(self, leaf: Any) -> list[Any]:
        rate = internals.rate_variable(leaf)
        return [variable for variable in self._variables_of(leaf) if variable is not rate]

    def drop_gradients(self) -> None:
        for leaf in self.leaves():
            for accumulator in internals.accumulators(leaf):
                self._library.assign(accumulator, np.zeros(accumulator.shape))

    def begin_averages(self) -> None:
        """Set an optimizer's moving averages to the weights, if they are still all zero.

        In Keras 3 they are zero until the first update, which a rollback does not repeat.
        """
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
        return _unique(variable for variable in found if variable is not None)

    def layout(self) -> list[list[int]]:
        """Return, for each optimizer, the indices of its weights among the model's weights."""
        weights = self._model.weights
        return [internals.trained_indices(_unscaled(optimizer), weights) for optimizer in self._all]

    def build_compiled(self) -> None:
        """Build the compiled optimizer, unless the model has its own ``train_step``.

        Such a step may use that optimizer for only some of the weights.
        """
        if self._model.built and not self.has_own_step:
            self.build()

    def build(self, layout: list[list[int]] | None = None) -> None:
        """Build the unbuilt optimizers, for the weights in ``layout`` if it is given.

        Keras loads nothing into an optimizer that is not built.
        """
        model, weights = self._model, self._model.weights
        with self._library.scope_of(model):
            for number, (optimizer, built) in enumerate(zip(self._all, self.layout())):
                if layout is not None and number < len(layout):
                    own = [weights[index] for index in layout[number] if index < len(weights)]
                else:
                    own = model.trainable_variables if optimizer is model.optimizer else []
                if own and not built:
                    internals.build(
                        _unscaled(optimizer) if self._library.is_keras_2 else optimizer, own
                    )


def _unscaled(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _leaves(optimizers: Iterable[Any]) -> list[Any]:
    inner = map(_unscaled, optimizers)
    return _unique(
        leaf for optimizer in inner for leaf in getattr(optimizer, "optimizers", [optimizer])
    )


def _unique(items: Iterable[Any]) -> list[Any]:
    return list({id(one): one for one in items}.values())


def _flattened(items: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yield the named values, with each list, tuple or dict replaced by its items."""
    for name, value in items:
        if isinstance(value, Mapping):
            yield from ((str(key), item) for key, item in value.items())
        elif isinstance(value, (list, tuple)):
            yield from ((f"{name}.{index}", item) for index, item in enumerate(value))
        else:
            yield name, value


def _outer_variables(step: Any) -> list[tuple[str, Any]]:
    """Return the names and values of the nonlocal and global variables that a function uses."""
    try:
        found = inspect.getclosurevars(step)
    except (TypeError, ValueError):  # not a plain function, or a variable is not set yet
        return []
    return [*found.nonlocals.items(), *found.globals.items()]
