"""Combines the values that several calls give to one step, at no cost to the device."""

from __future__ import annotations

from itertools import compress
from operator import itemgetter
from typing import Any, Callable, Iterable

import numpy as np

from stepsignal.arrays.pending import Deferred, Derived, Fetched, Media, Pending, Replicas, shape_of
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


class Conditional(Derived):
    """A number that is combined with its step's others only if a held condition proves true."""

    __slots__ = ()

    def __init__(self, value: Any, condition: Deferred) -> None:
        super().__init__(itemgetter(0), [value, condition], ())

    def counts(self, fetched: Fetched) -> bool:
        return bool(fetched.value_of(self.parts[1]))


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
        return [source for part in parts if isinstance(part, Deferred) for source in part.sources()]

    def resolve(self, fetched: Fetched) -> Any:
        values, weights = self.counted(fetched)
        return combine(self.rule, values, weights)

    def counted(self, fetched: Fetched) -> tuple[list[Any], list[Any]]:
        """Return the values that count, and their weights, on the host. If none does, all do."""
        values, weights = self.values, self.weights
        if Conditional in map(type, values):
            counts = [type(one) is not Conditional or one.counts(fetched) for one in values]
            if any(counts):
                values, weights = list(compress(values, counts)), list(compress(weights, counts))
        return list(map(fetched.value_of, values)), list(map(fetched.value_of, weights))


class Additions:
    """What has been added to the step in progress."""

    def __init__(self, rules: Rules, warn: Warn) -> None:
        self._rules = rules
        self._warn = warn
        #: An adapter may set it, to replace a held loss by a `Conditional`. The second argument is
        #: None for an added loss, and ``is_second_best`` for one that `hold_fallback_losses` holds.
        self.screen_loss: Callable[[Any, bool | None], Any] | None = None
        self.clear()

    def clear(self) -> None:
        self.is_used = False
        self.row: Values = {}
        self._nbytes = 0
        #: An adapter's micro-batch losses, newest first, as a linked list of
        #: (loss, is_second_best, older). With a Python list, code would recompile for each length.
        self._fallback_losses: tuple[Any, bool, Any] | None = None

    def add(self, values: Values, nbytes: int) -> None:
        if self.screen_loss is not None and "loss" in values:
            values = {**values, "loss": self.screen_loss(values["loss"], None)}
        self.merge_into(self.row, values)
        self._nbytes += nbytes
        self.is_used = True

    def merge_into(self, row: Values, values: Values) -> None:
        _merge(row, values, self._rules, self._warn)

    def add_fallback_loss(self, loss: Any, is_second_best: bool = False) -> None:
        """Add a micro-batch's loss, which counts only if the user gives the step no loss.

        ``loss`` must be a private copy. A second-best loss, such as one from a model in eval mode,
        counts only if all of the step's fallback losses are second best.
        """
        self._fallback_losses = loss, is_second_best, self._fallback_losses
        self.is_used = True

    def hold_fallback_losses(self) -> None:
        """Hold the fallback losses that compiled code has added as bare tensors.

        This goes back from the newest, and stops at a loss that is already held or that differs
        from the newest in ``is_second_best``.
        """
        newest = link = self._fallback_losses
        unheld = []
        while (
            newest and link and link[1] == newest[1] and not isinstance(link[0], (Deferred, float))
        ):
            unheld.append(link[:2])
            link = link[2]
        for loss, is_second_best in reversed(unheld):
            held = hold_value(loss)
            if self.screen_loss is not None:
                held = self.screen_loss(held, is_second_best)
            link = held, is_second_best, link
        self._fallback_losses = link

    @property
    def has_loss(self) -> bool:
        return "loss" in self.row or self._fallback_losses is not None

    def finish(self, recorded: Values, nbytes: int) -> tuple[Values, int]:
        """Return the step's row and its size. The values of `record` count as the last call's."""
        row, nbytes = self.row, nbytes + self._nbytes
        _merge(row, recorded, self._rules, self._warn, is_record=True)
        if "loss" not in row and self._fallback_losses is not None:
            row["loss"] = self._combine_fallback_losses()
        self.clear()
        return {"loss": row["loss"], **row} if "loss" in row else row, nbytes

    def save(self) -> dict[str, Any]:
        """Return each name's values and weights, leaving out what JSON cannot store."""
        saved = {}
        fetched, fault = Transfer([self.row.values()]).finish()
        if fault is not None:
            raise fault
        for name, held in self.row.items():
            if type(held) is Accumulator:
                values, weights = held.counted(fetched)
            else:
                values, weights = [fetched.value_of(held)], []
            if not any(isinstance(value, Media) or np.iscomplexobj(value) for value in values):
                saved[name] = [values, weights]
        return saved

    def load(self, saved: dict[str, Any]) -> None:
        self.clear()
        for name, (values, weights) in saved.items():
            rule = self._rules.within_step(name)
            held = hold_all(
                [array_of(value) if isinstance(value, list) else value for value in values]
            )
            weights = (weights or [1] * len(held)) if isinstance(rule, Weighted) else []
            self.row[name] = Accumulator(rule, held, weights)
            self.is_used = True

    def _combine_fallback_losses(self) -> Any:
        """Return the step's loss: its best fallback losses, combined by the rule for the loss."""
        ranked: tuple[list[Any], list[Any]] = ([], [])  # the best, and the second best
        link = self._fallback_losses
        while link is not None:
            loss, is_second_best, link = link
            ranked[is_second_best].append(loss)
        losses, rule = (hold_all((ranked[0] or ranked[1])[::-1]), self._rules.within_step("loss"))
        if len(losses) == 1 or rule == "last":
            return losses[-1]
        for loss in losses[1:]:
            _check_combinable("loss", loss, {"loss": losses[0]}, rule, is_weight=False)
        return Accumulator(rule, losses, self._weights_of(losses, rule))

    def _weights_of(self, losses: list[Any], rule: Rule) -> list[Any]:
        """Return the weights of the fallback losses, or an empty list if the rule needs none.

        The user adds a weight for each micro-batch, so weights and losses are paired by order.
        """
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
    rule_of = {}  # only for the names whose values accumulate; other values replace the row's
    for name, value in values.items():
        rule = rules.within_step(name)
        if (rule != "last" or name in rules.weights) and (name in row or not is_record):
            _check_combinable(name, value, row, rule, name in rules.weights)
            rule_of[name] = rule
    weights = {name: _new_weights(name, rule, row, values, warn) for name, rule in rule_of.items()}
    for name, value in values.items():
        if name not in rule_of:
            row[name] = value
            continue
        earlier = row.get(name)
        if type(earlier) is not Accumulator:
            row[name] = Accumulator(
                rule_of[name], [value] if earlier is None else [earlier, value], weights[name]
            )
        else:
            earlier.values.append(value)
            earlier.weights += weights[name]


def _check_combinable(name: str, value: Any, row: Values, rule: Rule, is_weight: bool) -> None:
    """Raise ValueError if the value cannot be combined with the row's, or cannot be a weight."""
    earlier = _values_in(row[name])[0] if name in row else value
    problem = why_uncombinable(value, 1 if is_weight else earlier)
    if problem and is_weight:
        raise ValueError(f"cannot use {name!r} as a weight: it must be one number")
    if problem:
        raise ValueError(
            f"cannot combine {name!r} by {rule!r}: {problem}; give it the rule 'last' in reduce"
        )


def _new_weights(name: str, rule: Rule, row: Values, values: Values, warn: Warn) -> list[Any]:
    """Return the weights to add for a new value, or an empty list if the rule needs none.

    If `record` has left a plain value of this name in the row, that value's weight comes first.
    """
    if not isinstance(rule, Weighted):
        return []
    calls = [row, values] if name in row and type(row[name]) is not Accumulator else [values]
    if any(rule.name not in call for call in calls):
        warn(f"weight of {name}", missing_weight(name, rule))
    weights = [call.get(rule.name, 1) for call in calls]
    if any(why_uncombinable(weight, 1) for weight in weights):
        raise ValueError(f"cannot use {rule.name!r} as a weight: it must be one number")
    # An accumulator is copied, because later calls keep adding to the one in the row.
    return [
        Accumulator(weight.rule, weight.values[:], weight.weights[:])
        if type(weight) is Accumulator
        else weight
        for weight in weights
    ]


def _values_in(held: Any) -> list[Any]:
    return held.values if type(held) is Accumulator else [held]
