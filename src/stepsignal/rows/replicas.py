"""Makes the values of several replicas combine by their name's rule, as those of ranks do."""

from __future__ import annotations

from functools import partial
from typing import Any

from stepsignal.arrays.pending import Replicas
from stepsignal.rows.names import Values
from stepsignal.rows.rules import Rule, Rules, Weighted, combine


def give_rules(row: Values, rules: Rules) -> None:
    """Give each `Replicas` in the row its name's rule, if any, and the weights that it needs."""
    for name, held in row.items():
        rule = rules.get(name) if type(held) is Replicas else None
        if rule is not None:
            weight = row.get(rule.name) if isinstance(rule, Weighted) else None
            weights = weight.parts[: weight.count] if type(weight) is Replicas else []
            held.parts[held.count :] = weights
            held.function = partial(_combined, rule, held.count)


def _combined(rule: Rule, count: int, parts: list[Any]) -> Any:
    return combine(rule, parts[:count], parts[count:])
