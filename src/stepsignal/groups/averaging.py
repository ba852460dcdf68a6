"""Builds the messages that ranks send each other, and merges their values.

An array stays on its rank unless ``reduce`` has a rule for it. Media always do.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, NamedTuple, Sequence

import numpy as np

from stepsignal.arrays.pending import Media
from stepsignal.groups.blocks import Blocks, Shared, merge_blocks, unpack
from stepsignal.rows.rules import Rule, Rules, Weighted, combine, missing_weight, why_uncombinable
from stepsignal.rows.table import Table, to_columns
from stepsignal.rows.window import STEERING_PHASES
from stepsignal.support.stops import Stop, foremost


class Message(NamedTuple):
    """What one rank sends at an exchange. The merged result has the same form."""

    #: The name of the call and the step, which must be the same on all ranks.
    position: tuple[str, int]
    #: The values that are not in `blocks`. In the merged message, all values.
    shared: Shared
    stop: Stop | None
    #: The time since training began. The merged message has rank 0's.
    seconds: float
    run_id: str
    #: The ``repr`` of the rules of ``reduce``, which must be the same on all ranks.
    rules: str
    blocks: Blocks
    #: The cause for a save at the next safe point: a signal's name, or a failed sink.
    cause: str | None = None
    #: How many steps may pass before the next exchange.
    steps_until_heartbeat: float = math.inf
    #: Whether a snapshot is being written in the background.
    is_writing: bool = False
    warnings: dict[str, str] = {}  # by kind; only the merged message has any


def values_to_merge(tables: Sequence[tuple[str, Table]], rules: Rules) -> Shared:
    """Return the values in these tables that are to be merged with those of the other ranks."""
    found: dict[tuple[str, str], tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
    for phase, table in tables:
        if phase not in STEERING_PHASES:
            continue
        for name, column in table.columns.items():
            local_types = (np.ndarray, Media) if rules.get(name) is None else Media
            for value, row in zip(*column):
                if not isinstance(value, local_types):
                    found[phase, name][0].append(table.steps[row])
                    found[phase, name][1].append(value)
    return {
        key: (
            np.array(steps, np.int64),
            np.array(values) if set(map(type, values)) == {float} else values,
        )
        for key, (steps, values) in found.items()
    }


def merge_messages(rules: Rules, messages: list[Message]) -> Message | str:
    """Merge the messages of all ranks into one. If the ranks disagree, return an error's text."""
    for rank, message in enumerate(messages):
        if getattr(message, "position", None) != messages[0].position:
            where = getattr(message, "position", "an action")
            return (
                f"rank 0 is at {messages[0].position} and rank {rank} at {where}; "
                "every rank must train the same steps, and call report() and flush() alike"
            )
        if message.rules != messages[0].rules:
            return (
                f"rank 0 has reduce={messages[0].rules} and rank {rank} reduce={message.rules}; "
                "give every rank the same rules, and the same names in Total and Throughput"
            )
    of_ranks = [message.shared for message in messages]
    shared = None
    if not any(of_ranks) or _can_merge_blocks_separately(of_ranks, messages[0].blocks, rules):
        shared = merge_blocks([message.blocks for message in messages], rules)
    if shared is None:  # the values of the blocks must be merged name by name, like the others
        shared = {}
        of_ranks = [{**unpack(message.blocks), **message.shared} for message in messages]
    warnings: dict[str, str] = {}
    for key in dict.fromkeys(key for own in of_ranks for key in own):
        _, name = key
        rule = rules.get(name)
        if rule is None:
            shared[key] = _merge_without_rule([own[key] for own in of_ranks if key in own])
        else:
            shared[key] = _merge_by_rule(key, rule, of_ranks, warnings)
    return messages[0]._replace(
        shared=shared,
        blocks={},
        stop=foremost(message.stop for message in messages),
        cause=next(filter(None, (message.cause for message in messages)), None),
        steps_until_heartbeat=min(message.steps_until_heartbeat for message in messages),
        is_writing=any(message.is_writing for message in messages),
        warnings=warnings,
    )


def _can_merge_blocks_separately(of_ranks: list[Shared], blocks: Blocks, rules: Rules) -> bool:
    """Return whether no value outside the blocks may need a weight that is inside one."""
    used = (rules.get(name) for phase, name in set().union(*of_ranks) if phase == "train")
    return not blocks or not any(isinstance(rule, Weighted) for rule in used)


def _merge_by_rule(
    key: tuple[str, str], rule: Rule, of_ranks: list[Shared], warnings: dict[str, str]
) -> tuple[Any, Any]:
    """Combine one name's values over the ranks by its rule, and return the steps and the values.

    Problems are added to ``warnings``.
    """
    phase, name = key
    by_step: dict[int, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
    for own in of_ranks:
        weights = _by_step(own.get((phase, rule.name))) if isinstance(rule, Weighted) else {}
        for step, value in _by_step(own.get(key)).items():
            by_step[step][0].append(value)
            if isinstance(rule, Weighted):
                has_weight = step in weights and not why_uncombinable(weights[step], 1)
                by_step[step][1].append(weights[step] if has_weight else 1)
                if not has_weight:
                    warnings[f"weight of {name}"] = missing_weight(name, rule)
    merged = []
    for values, own_weights in by_step.values():
        problems = (why_uncombinable(value, values[0]) for value in values[1:] if rule != "last")
        problem = next(filter(None, problems), None)
        merged.append(values[0] if problem else combine(rule, values, own_weights))
        if problem:
            warnings[f"ranks of {name}"] = (
                f"cannot combine {name!r} across ranks by {rule!r}: {problem}; "
                "the lowest rank's value stays"
            )
    return np.array(list(by_step), np.int64), merged


def _by_step(column: tuple[Any, Any] | None) -> dict[int, Any]:
    return {} if column is None else dict(zip(column[0].tolist(), _as_list(column[1])))


def _merge_without_rule(of_ranks: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    """Average floats over the ranks that have one. For any other value, take the lowest rank's."""
    steps = of_ranks[0][0]
    if all(
        isinstance(values, np.ndarray) and np.array_equal(own, steps) for own, values in of_ranks
    ):
        return steps, _mean(np.stack([values for _, values in of_ranks]))
    by_step = defaultdict(list)
    for column in of_ranks:
        for step, value in _by_step(column).items():
            by_step[step].append(value)
    return np.array(list(by_step), np.int64), [_merge_values(values) for values in by_step.values()]


def _merge_values(values: list[Any]) -> Any:
    kinds = set(map(type, values))
    if float in kinds and kinds <= {float, int}:
        return float(_mean(np.array(values, float)))
    return values[0]


def _mean(of_ranks: Any) -> Any:
    with np.errstate(all="ignore"):  # a value that all ranks share stays exact
        return np.where((of_ranks == of_ranks[0]).all(axis=0), of_ranks[0], of_ranks.mean(axis=0))


def _as_list(values: Any) -> Any:
    return values.tolist() if isinstance(values, np.ndarray) else values


def with_shared(tables: Sequence[tuple[str, Table]], shared: Shared) -> list[Table]:
    """Return copies of the tables in which the merged values replace this rank's own."""
    rows: list[list[dict[str, Any]]] = [[{} for _ in table.steps] for _, table in tables]
    at_step = defaultdict(list)  # a list, since a late addition may have the step of a report
    for (phase, table), own in zip(tables, rows):
        for name, column in table.columns.items():
            for value, index in zip(*column):
                own[index][name] = value
        for step, row in zip(table.steps, own):
            at_step[phase, step].append(row)
    for (phase, name), merged in shared.items():
        for step, value in _by_step(merged).items():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False  # this flag is lost in transport
            candidates = at_step[phase, step]
            # The value goes to the step's last row that has the name, or else to its last row.
            for row in ([row for row in candidates if name in row] or candidates)[-1:]:
                row[name] = value
    return [table._replace(columns=to_columns(own)) for (_, table), own in zip(tables, rows)]
