"""Finds, saves and rolls back the compiled optimizer, and any in the model's ``train_step``."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from itertools import chain
from typing import Any, Iterable, Iterator

import numpy as np

from stepsignal.adapters.hooking import replace
from stepsignal.adapters.keras.internals import Need, layers_of
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.keras.optimizers import internals
from stepsignal.adapters.moments import fit_moments_to_count
from stepsignal.adapters.settings import LONG_NAMES, chosen_optimizers, kind_of_state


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
            parts = layers_of(model)
            held += _flattened(item for part in parts for item in vars(part).items())
            named += _flattened(_outer_variables(step))
        kinds = self._kinds()
        self._named = [(name, one) for name, one in held + named if isinstance(one, kinds)]
        #: The optimizers that are attributes of the model, and so may be in Keras's own files.
        self._held = _unique(one for _, one in held if isinstance(one, kinds))
        self._all = _unique(one for _, one in self._named)
        modules = (kind.__module__ for _, one in held + named for kind in type(one).__mro__)
        self.has_torch_optimizer = "torch.optim.optimizer" in modules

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
        return int(self._library.to_numpy(batch_count(leaf)))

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

    def with_parts(self, optimizers: list[Any] | None = None) -> list[Any]:
        """Return these optimizers, or all, together with the ones that they wrap."""
        outer = self._all if optimizers is None else optimizers
        return _unique([*outer, *map(_unscaled, outer), *_leaves(outer)])

    def needs(self, operation: str) -> Iterator[Need]:
        for one in _unique(map(_unscaled, self.with_parts())):
            yield from internals.needs_of_optimizer(self._library, one, operation)
        if self._library.is_keras_2 and operation not in ("scale", "get"):
            yield from internals.needs_of_keras_2(self._all, self._model.weights)

    # Saving and loading

    def save(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return how each optimizer is built, and the variables that Keras's file lacks."""
        built = {
            "optimizers": self._layout(),
            "sizes": self._sizes(),
            "kinds": list(map(_kind_of, self._all)),
            "rates": list(map(self._places_of_rates, self._all)),
            "counts": list(map(self.batches_of, self.leaves())),
        }
        return built, self._unsaved_by_keras(built)

    def load(self, saved: dict[str, Any], arrays: dict[str, Any]) -> None:
        """Load what `save` returned, after Keras has loaded its file."""
        for key, variable in self._unsaved_by_keras(saved).items():
            self._library.assign(variable, arrays[key])
        if saved.get("swapped"):  # release 0.2 may have saved the averages as the weights
            self.begin_averages()
            for weight, average in chain(*map(self._averages, self.leaves())):
                scored, trained = map(self._library.to_numpy, (weight, average))
                weight.assign(trained)
                average.assign(scored)

    def place_schedules(self, saved: dict[str, Any]) -> None:
        """Give the saved count of batches to each schedule whose optimizer could not be loaded."""
        changed = self.changed_since(saved)
        for leaf, count in zip(self.leaves(), saved.get("counts", ())):
            if leaf in changed and internals.schedule_of(self._library, leaf) is not None:
                self._library.assign(batch_count(leaf), count)

    def changed_since(self, saved: dict[str, Any]) -> list[Any]:
        """Return the optimizers, with their parts, that are not built as they were saved."""
        fitting = [optimizer for optimizer, _, _ in self._fitting(saved)] if saved else self._all
        return self.with_parts([one for one in self._all if one not in fitting])

    def _fitting(self, saved: dict[str, Any]) -> Iterator[tuple[Any, int, dict[int, Any]]]:
        """Yield each optimizer that can be loaded, its number, and its variables by saved index.

        A fixed rate is one of the variables and a schedule is not, so the indices shift if the
        script has replaced one with the other. Release 0.2 saved neither "kinds" nor "rates".
        """
        layouts = zip(
            self._all, self._layout(), saved.get("optimizers", ()), saved.get("sizes", ())
        )
        for number, (optimizer, layout, saved_layout, size) in enumerate(layouts):
            variables, rates = self._variables_of(optimizer), self._places_of_rates(optimizer)
            indices = list(range(size))
            if "rates" in saved and saved["rates"][number] != rates:
                variables = [one for index, one in enumerate(variables) if index not in rates]
                indices = [index for index in indices if index not in saved["rates"][number]]
            is_same_kind = "kinds" not in saved or saved["kinds"][number] == _kind_of(optimizer)
            if is_same_kind and layout == saved_layout and len(indices) == len(variables):
                yield optimizer, number, dict(zip(indices, variables))

    def _places_of_rates(self, optimizer: Any) -> list[int]:
        rates = set(map(id, self.rates(_leaves([optimizer]))))
        return [n for n, one in enumerate(self._variables_of(optimizer)) if id(one) in rates]

    @contextmanager
    def reading_shifted(self, saved: dict[str, Any]) -> Iterator[None]:
        """In this block, have Keras 3 load each variable from the index that it was saved at."""
        with ExitStack() as undo:
            for optimizer, number, variables in self._fitting(saved):
                rates = self._places_of_rates(optimizer)
                if "rates" in saved and saved["rates"][number] != rates:
                    for part in () if self._library.is_keras_2 else self.with_parts([optimizer]):
                        own = variables if part is optimizer else {}
                        replace(undo, part, "load_own_variables", partial(_assign_from, own))
            yield

    def warn_if_changed(self, saved: dict[str, Any]) -> None:
        changed = self.changed_since(saved)
        # Keras may build the compiled optimizer, even one that never trains.
        is_unused = saved["optimizers"][:1] == [[]]
        if any(one in changed for one in self._all[1 if is_unused else 0 :]):
            problem = "the optimizers have changed, so not all is restored"
            remedy = "give them the weights that they had, or use another folder"
            warnings.warn(f"{problem}; {remedy}", stacklevel=2)

    def _sizes(self) -> list[int]:
        """Return each optimizer's number of variables. One that is not built yet has fewer."""
        return [len(self._variables_of(optimizer)) for optimizer in self._all]

    def _layout(self) -> list[list[int]]:
        """Return, for each optimizer, the indices of its weights among the model's weights."""
        return [self._indices_of(_unscaled(optimizer)) for optimizer in self._all]

    def _indices_of(self, optimizer: Any) -> list[int]:
        places = internals.places(self._library, optimizer, self._model.weights)
        return [place for place in places if place is not None]

    def _unsaved_by_keras(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Return the optimizers' variables that Keras's file lacks, by their keys in our file."""
        known = self._library.keras.optimizers.Optimizer
        in_file = {id(v) for one in self._held if isinstance(one, known) for v in one.variables}
        return {
            f"optimizer.{number}.{index}": variable
            for _, number, variables in self._fitting(saved)
            for index, variable in variables.items()
            if id(variable) not in in_file
        }

    def _variables_of(self, optimizer: Any) -> list[Any]:
        if not self._library.is_keras_2:
            return list(optimizer.variables)
        (inner,) = _leaves([optimizer])
        found = [inner.iterations, *inner.variables(), internals.rate_variable(inner)]
        found += internals.loss_scale_variables(optimizer)
        return _unique(variable for variable in found if variable is not None)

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
            for number, (optimizer, built) in enumerate(zip(self._all, self._layout())):
                if layout is not None and number < len(layout):
                    own = [weights[index] for index in layout[number] if index < len(weights)]
                else:
                    own = model.trainable_variables if optimizer is model.optimizer else []
                if own and not built:
                    is_keras_2 = self._library.is_keras_2
                    internals.build(_unscaled(optimizer) if is_keras_2 else optimizer, own)

    # Rolling back

    @contextmanager
    def rolling_back(self, stateless: list[Any]) -> Iterator[None]:
        """Keep the counts and the rates while the block loads, and fit all else to them."""
        kept = [*map(batch_count, map(_unscaled, self.with_parts())), *self.rates()]
        with self._library.keeping(kept):
            yield
            self._reinitialize(stateless)
            saved_counts = [(leaf, self.batches_of(leaf)) for leaf in self.leaves()]
        for leaf, saved_count in saved_counts:
            fit_moments_to_count(leaf, batch_count(leaf), saved_count)
            for accumulator in internals.accumulators(leaf):
                self._library.assign(accumulator, np.zeros(accumulator.shape))
        self.begin_averages()

    def _reinitialize(self, optimizers: list[Any]) -> None:
        """Give these optimizers the state of new ones, but keep their learning rates."""
        weights = self._model.weights
        for optimizer in optimizers:
            if hasattr(optimizer, "dynamic_scale"):
                self._library.assign(optimizer.dynamic_scale, optimizer.initial_scale)
        for leaf in _leaves(optimizers):
            fresh = internals.unbuilt_copy(leaf)
            internals.build(fresh, [weights[index] for index in self._indices_of(leaf)])
            for variable, initial in zip(self._running_state(leaf), self._running_state(fresh)):
                variable.assign(initial)

    def _running_state(self, leaf: Any) -> list[Any]:
        return [one for one in self._variables_of(leaf) if one is not internals.rate_variable(leaf)]

    def begin_averages(self, again: bool = False) -> None:
        """Set each optimizer's moving averages to the weights: ``again``, or if they are all zero.

        In Keras 3 they are zero until the first update, which a rollback does not repeat.
        """
        for pairs in map(self._averages, self.leaves()):
            if again or not any(self._library.to_numpy(average).any() for _, average in pairs):
                for weight, average in pairs:
                    average.assign(self._library.to_numpy(weight))

    def _averages(self, leaf: Any) -> list[tuple[Any, Any]]:
        """Return each weight that has a moving average, with that average."""
        weights = self._model.weights
        pairs = zip(internals.places(self._library, leaf, weights), internals.averages(leaf))
        return [(weights[n], mean) for n, mean in pairs if n is not None and mean is not None]


def batch_count(leaf: Any) -> Any:
    """Return the variable that counts batches. Under accumulation ``iterations`` counts updates."""
    is_accumulating = getattr(leaf, "gradient_accumulation_steps", None)
    return leaf.variables[0] if is_accumulating else leaf.iterations


def _kind_of(optimizer: Any) -> list[str]:
    return list(map(kind_of_state, _leaves([optimizer])))


def _assign_from(variables: Mapping[int, Any], store: Any) -> None:
    for index, variable in variables.items():
        variable.assign(store[str(index)])


def _unscaled(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _leaves(optimizers: Iterable[Any]) -> list[Any]:
    inner = map(_unscaled, optimizers)
    return _unique(leaf for one in inner for leaf in getattr(one, "optimizers", [one]))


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
