"""The values that several calls give to one step. Combining them costs the device nothing."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np

from stepsignal.arrays.pending import Deferred, Fetched, Media, Pending, Replicas, shape_of
from stepsignal.arrays.transfer import Transfer
from stepsignal.rows.names import Values
from stepsignal.rows.replicas import give_rules
from stepsignal.rows.rules import (
    Rule,
    Rules,
    Warn,
    Weighted,
    combine,
    missing_weight,
    why_uncombinable,
)
from stepsignal.rows.values import hold_all, hold_value
from stepsignal.support.sums import array_of


class Accumulator(Deferred):
    """One name's values within a step, and for a weighted mean their weights."""

    __slots__ = ("rule", "shape", "values", "weights")
    nbytes = 0  # its values were counted as they came

    def __init__(self, rule: Rule, values: list[Any], weights: list[Any]) -> None:
        self.rule = rule
        self.values = values
        self.weights = weights
        self.shape = shape_of(values[0])

    def sources(self) -> Iterable[Pending]:
        parts = self.values + self.weights
        return [one for part in parts if isinstance(part, Deferred) for one in part.sources()]

    def resolve(self, fetched: Fetched) -> Any:
        values = list(map(fetched.value_of, self.values))
        return combine(self.rule, values, list(map(fetched.value_of, self.weights)))


class Additions:
    """What has been added to the step in progress."""

    def __init__(self, rules: Rules, warn: Warn) -> None:
        self._rules = rules
        self._warn = warn
        self.clear()

    def clear(self) -> None:
        self.is_used = False
        self.row: Values = {}
        self._nbytes = 0
        #: An adapter's micro-batch losses, newest first, as nested (loss, is_second_best, rest).
        #: Compiled code would be built anew for each length of a list.
        self._offered: tuple[Any, bool, Any] | None = None

    def add(self, values: Values, nbytes: int) -> None:
        self.merge_into(self.row, values)
        self._nbytes += nbytes
        self.is_used = True

    def merge_into(self, row: Values, values: Values) -> None:
        _merge(row, values, self._rules, self._warn)

    def add_fallback_loss(self, loss: Any, is_second_best: bool = False) -> None:
        """Take a private copy of a loss that counts unless a better one, or the user's, comes."""
        self._offered = loss, is_second_best, self._offered
        self.is_used = True

    def hold_fallback_losses(self) -> None:
        """Hold the newest losses that are equally good, if compiled code has offered them bare."""
        newest = rest = self._offered
        bare = []
        while (
            newest and rest and rest[1] == newest[1] and not isinstance(rest[0], (Deferred, float))
        ):
            bare.append(rest[:2])
            rest = rest[2]
        for loss, is_second_best in reversed(bare):
            rest = hold_value(loss), is_second_best, rest
        self._offered = rest

    @property
    def has_loss(self) -> bool:
        return "loss" in self.row or self._offered is not None

    def finish(self, recorded: Values, nbytes: int) -> tuple[Values, int]:
        """Return the step's row and its size. The values of `record` count as the last call's."""
        row, nbytes = self.row, nbytes + self._nbytes
        _merge(row, recorded, self._rules, self._warn, is_record=True)
        if "loss" not in row and self._offered is not None:
            row["loss"] = self._offered_loss()
        self.clear()
        return {"loss": row["loss"], **row} if "loss" in row else row, nbytes

    def save(self) -> dict[str, Any]:
        """Each name's values and weights. What JSON cannot hold is left out."""
        saved, (fetched, fault) = {}, Transfer([self.row.values()]).finish()
        if fault is not None:
            raise fault
        for name, held in self.row.items():
            parts = _values_in(held), held.weights if type(held) is Accumulator else []
            values, weights = (list(map(fetched.value_of, part)) for part in parts)
            if not any(isinstance(one, Media) or np.iscomplexobj(one) for one in values):
                saved[name] = [values, weights]
        return saved

    def load(self, saved: dict[str, Any]) -> None:
        self.clear()
        for name, (values, weights) in saved.items():
            rule = self._rules.within_step(name)
            held = hold_all([array_of(one) if isinstance(one, list) else one for one in values])
            weights = (weights or [1] * len(held)) if isinstance(rule, Weighted) else []
            self.row[name], self.is_used = Accumulator(rule, held, weights), True

    def _offered_loss(self) -> Any:
        found: tuple[list[Any], list[Any]] = ([], [])
        rest = self._offered
        while rest is not None:
            loss, is_second_best, rest = rest
            found[is_second_best].append(loss)
        losses, rule = hold_all((found[0] or found[1])[::-1]), self._rules.within_step("loss")
        if len(losses) == 1 or rule == "last":
            return losses[-1]
        for loss in losses[1:]:
            _check("loss", loss, {"loss": losses[0]}, rule, is_weight=False)
        return Accumulator(rule, losses, self._weights_of(losses, rule))

    def _weights_of(self, losses: list[Any], rule: Rule) -> list[Any]:
        """The user adds a weight for each micro-batch, so the two are paired by their order."""
        if not isinstance(rule, Weighted):
            return []
        weights = _values_in(self.row[rule.name]) if rule.name in self.row else []
        if len(weights) == len(losses):
            return weights
        self._warn("weight of loss", f"{missing_weight('loss', rule)}; add one for each loss")
        return [1] * len(losses)


def _merge(row: Values, values: Values, rules: Rules, warn: Warn, is_record: bool = False) -> None:
    """Combine one call's held values with a row: all of them, or none if one is refused."""
    if Replicas.are_in_use:
        give_rules(values, rules)
    kept = {}
    for name, value in values.items():
        rule = rules.within_step(name)
        if (rule != "last" or name in rules.weights) and (name in row or not is_record):
            _check(name, value, row, rule, name in rules.weights)
            kept[name] = rule
    weights = {name: _weights(name, rule, row, values, warn) for name, rule in kept.items()}
    for name, value in values.items():
        if name not in kept:
            row[name] = value
            continue
        terms = row.get(name)
        if type(terms) is not Accumulator:
            row[name] = Accumulator(
                kept[name], [value] if terms is None else [terms, value], weights[name]
            )
        else:
            terms.values.append(value)
            terms.weights += weights[name]


def _check(name: str, value: Any, row: Values, rule: Rule, is_weight: bool) -> None:
    earlier = _values_in(row[name])[0] if name in row else value
    problem = why_uncombinable(value, 1 if is_weight else earlier)
    if problem and is_weight:
        raise ValueError(f"cannot use {name!r} as a weight: it must be one number")
    if problem:
        raise ValueError(
            f"cannot combine {name!r} by {rule!r}: {problem}; give it the rule 'last' in reduce"
        )


def _weights(name: str, rule: Rule, row: Values, values: Values, warn: Warn) -> list[Any]:
    """The new value's weight, after that of a value which `record` has left plain in the row."""
    if not isinstance(rule, Weighted):
        return []
    calls = [row, values] if name in row and type(row[name]) is not Accumulator else [values]
    if any(rule.name not in call for call in calls):
        warn(f"weight of {name}", missing_weight(name, rule))
    weights = [call.get(rule.name, 1) for call in calls]
    if any(why_uncombinable(weight, 1) for weight in weights):
        raise ValueError(f"cannot use {rule.name!r} as a weight: it must be one number")
    # A copy, because later calls go on adding to the row's own.
    return [
        Accumulator(w.rule, w.values[:], w.weights[:]) if type(w) is Accumulator else w
        for w in weights
    ]


def _values_in(held: Any) -> list[Any]:
    return held.values if type(held) is Accumulator else [held]
