"""How several values of one name become one: within a step, and across ranks."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any, Callable, Iterable, Sequence, Union

import numpy as np

from stepsignal.arrays.numpy import to_host_value
from stepsignal.arrays.pending import Media, PendingMedia, shape_of
from stepsignal.support.sums import narrowed, widened

_NAMED_RULES = ("mean", "sum", "max", "min", "last")


class Weighted:
    """The rule for a mean in which each value is weighted by the value ``name`` given with it.

    A value without its weight counts with weight 1, and gets a warning. In a group, give the weight
    the rule "sum".
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"Weighted needs the name of a value, such as 'tokens', got {name!r}")
        self.name = name

    def __repr__(self) -> str:
        return f"Weighted({self.name!r})"


Rule = Union[str, Weighted]
#: Takes the kind of a warning and its text, and warns once for each kind.
Warn = Callable[[str, str], None]


class Rules:
    """The rules given in ``reduce``. A name has its own, or that of the first pattern it matches.

    Args:
        counts: Names that are summed if they have no rule. The loss is never one of them.
    """

    def __init__(self, given: Mapping[str, Rule] | None, counts: Iterable[str] = ()) -> None:
        given = {} if given is None else given
        if not isinstance(given, Mapping):
            raise TypeError(f"reduce must be a mapping such as {{'tokens': 'sum'}}, got {given!r}")
        for key, rule in given.items():
            if not isinstance(key, str) or not key:
                raise TypeError(f"a key of reduce must be a name or a pattern, got {key!r}")
            if not (isinstance(rule, Weighted) or (isinstance(rule, str) and rule in _NAMED_RULES)):
                raise ValueError(
                    f"reduce[{key!r}] must be one of {', '.join(map(repr, _NAMED_RULES))} "
                    f"or Weighted(name), got {rule!r}"
                )
        self._given = dict(given)
        self._patterns = [key for key in given if set(key) & set("*?[")]
        self.weights = {rule.name for rule in given.values() if isinstance(rule, Weighted)}
        #: The names and patterns that the user has given.
        self.keys = list(given)
        for name in counts:
            if name != "loss" and self.get(name) is None:
                self._given[name] = "sum"

    def __repr__(self) -> str:
        """Return the same text for rules that mean the same. Only the patterns' order matters."""
        names = sorted(self._given.keys() - self._patterns)
        return repr({key: self._given[key] for key in (*names, *self._patterns)})

    def get(self, name: str) -> Rule | None:
        if name in self._given or not self._patterns:
            return self._given.get(name)
        return next((self._given[key] for key in self._patterns if fnmatchcase(name, key)), None)

    def within_step(self, name: str) -> Rule:
        """Return the name's rule. By default a loss is averaged, and others keep the last value."""
        return self.get(name) or ("mean" if name == "loss" else "last")


def combine(rule: Rule, values: Sequence[Any], weights: Sequence[Any] = ()) -> Any:
    """Combine numbers, or arrays of one shape, by a rule.

    Sums of integers are exact, and a NaN carries into the result.
    """
    if rule == "last" or len(values) == 1:
        return values[-1]
    if not isinstance(values[0], np.ndarray):
        return _combine(rule, values, weights)
    with np.errstate(all="ignore"):
        return to_host_value(narrowed(_combine(rule, list(map(widened, values)), weights)))


def _combine(rule: Rule, values: Sequence[Any], weights: Sequence[Any]) -> Any:
    if rule == "sum":
        return sum(values)
    if rule in ("max", "min"):
        if isinstance(values[0], np.ndarray):
            return reduce(np.maximum if rule == "max" else np.minimum, values)
        nans = [value for value in values if value != value]
        return nans[0] if nans else (max if rule == "max" else min)(values, key=_real)
    total = sum(weights)
    if not total:
        weights, total = [1] * len(values), len(values)
    # Values of weight 0 are left out, since the mean loss of a batch without tokens is NaN.
    counted = [(value, weight) for value, weight in zip(values, weights) if weight]
    if all(type(value) is float and value == counted[0][0] for value, _ in counted):
        return counted[0][0]  # the mean of equal values, without a rounding error
    return sum(value * weight for value, weight in counted) / total


def _real(number: Any) -> Any:
    return number.real


def why_uncombinable(value: Any, other: Any) -> str | None:
    """Return why two held values cannot be combined by a rule other than "last", or None."""
    for held in (value, other):
        is_array = isinstance(held, np.ndarray)
        if isinstance(held, str) or (is_array and held.size and isinstance(held.flat[0], str)):
            return "it is text"
        if isinstance(held, (Media, PendingMedia)):
            return "it is an image or a histogram"
    shapes = shape_of(value), shape_of(other)
    return None if shapes[0] == shapes[1] else "its shape is {}, and was {}".format(*shapes)


def missing_weight(name: str, rule: Weighted) -> str:
    """Return the warning for a value that came without its weight."""
    return f"{name!r} came without its weight {rule.name!r}, so it counts with weight 1"
