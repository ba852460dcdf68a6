"""What ranks send each other, and how it is merged. Arrays stay on their own rank."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Dict, NamedTuple, Sequence, Tuple

import numpy as np

from stepsignal.rows.table import Table, to_columns
from stepsignal.rows.window import STEERING_PHASES

#: For each phase and name, the steps that have a value, and those values.
Scalars = Dict[Tuple[str, str], Tuple[Any, Any]]


class Message(NamedTuple):
    position: tuple[str, int]
    scalars: Scalars
    stop_reason: str | None
    seconds: float


def scalars_of(tables: Sequence[tuple[str, Table]]) -> Scalars:
    found: dict[tuple[str, str], tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
    for phase, table in tables:
        for name, column in table.columns.items() if phase in STEERING_PHASES else ():
            for value, row in zip(*column):
                if not isinstance(value, np.ndarray):
                    found[phase, name][0].append(table.steps[row])
                    found[phase, name][1].append(value)
    return {
        key: (np.array(steps), np.array(values) if set(map(type, values)) == {float} else values)
        for key, (steps, values) in found.items()
    }


def merge_messages(messages: list[Message]) -> Message | str:
    for rank, message in enumerate(messages):
        if getattr(message, "position", None) != messages[0].position:
            where = getattr(message, "position", "an action")
            return (
                f"rank 0 is at {messages[0].position} and rank {rank} at {where}; "
                "every rank must train the same steps, and call report() and flush() alike"
            )
    columns = defaultdict(list)
    for message in messages:
        for key, column in message.scalars.items():
            columns[key].append(column)
    reasons = (message.stop_reason for message in messages if message.stop_reason is not None)
    scalars = {key: _merge_column(of_ranks) for key, of_ranks in columns.items()}
    return messages[0]._replace(scalars=scalars, stop_reason=next(reasons, None))


def _merge_column(of_ranks: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    """Average floats over the ranks that have one. Of anything else, the lowest rank's stays."""
    steps = of_ranks[0][0]
    if all(
        isinstance(values, np.ndarray) and np.array_equal(own, steps) for own, values in of_ranks
    ):
        return steps, _mean(np.stack([values for _, values in of_ranks]))
    by_step = defaultdict(list)
    for own, values in of_ranks:
        for step, value in zip(own.tolist(), _as_list(values)):
            by_step[step].append(value)
    return np.array(list(by_step)), [_merge_values(values) for values in by_step.values()]


def _merge_values(values: list[Any]) -> Any:
    kinds = set(map(type, values))
    return (
        float(_mean(np.array(values, float)))
        if float in kinds and kinds <= {float, int}
        else values[0]
    )


def _mean(of_ranks: Any) -> Any:
    with np.errstate(all="ignore"):  # a value that all ranks share stays exact
        return np.where((of_ranks == of_ranks[0]).all(axis=0), of_ranks[0], of_ranks.mean(axis=0))


def _as_list(values: Any) -> Any:
    return values.tolist() if isinstance(values, np.ndarray) else values


def with_scalars(tables: Sequence[tuple[str, Table]], scalars: Scalars) -> list[Table]:
    by_step: dict[tuple[str, int], dict[str, Any]] = defaultdict(dict)
    for (phase, name), (steps, values) in scalars.items():
        for step, value in zip(steps.tolist(), _as_list(values)):
            by_step[phase, step][name] = value
    return [_with(table, phase, by_step) for phase, table in tables]


def _with(table: Table, phase: str, by_step: dict[tuple[str, int], dict[str, Any]]) -> Table:
    rows: list[dict[str, Any]] = [{} for _ in table.steps]
    for name, column in table.columns.items():
        for value, row in zip(*column):
            rows[row][name] = value
    merged = [{**row, **by_step.get((phase, step), {})} for row, step in zip(rows, table.steps)]
    return table._replace(columns=to_columns(merged))
