"""``stepsignal compare``: ranks runs, and shows how their configs differ."""

from __future__ import annotations

import json
import math
import shutil
import sys
from operator import itemgetter
from typing import Any

from stepsignal.cli.problems import print_problems
from stepsignal.cli.tables import wrapped
from stepsignal.plotting.labels import differences, distinct_texts, shorten, status_text
from stepsignal.rows.window import STEERING_PHASES
from stepsignal.sinks.text import printable
from stepsignal.storage.runfile.finding import without_superseded
from stepsignal.storage.runfile.format import NUMBERS
from stepsignal.storage.runfile.many import missing_name_message, read_each
from stepsignal.storage.runfile.meta import read_meta
from stepsignal.storage.runfile.reader import iter_tables
from stepsignal.support.words import direction_of

_LONGEST_STATUS = 60


def compare(runs: list[str], by: str, mode: str | None = None, as_json: bool = False) -> int:
    """Rank runs by their best value of one name."""
    mode = direction_of(by, mode, "--mode {}")
    bests, problems = read_each(without_superseded(runs), lambda run: _best(run, by, mode))
    ranking = []
    for run, (best, step) in bests.items():
        meta = read_meta(run)
        status = status_text(meta.status)
        ranking.append(
            {"path": run, "best": best, "step": step, "status": status, "config": meta.config}
        )
        if meta.problem:
            problems.append(meta.problem)
    ranking.sort(key=itemgetter("best"), reverse=mode == "max")
    if as_json:
        print(json.dumps(ranking, indent=2, allow_nan=False))
    elif ranking:
        print(_table(ranking, f"{mode} {printable(by)}"))
    print_problems(problems)
    return 0 if ranking else 1


def _best(run: str, name: str, mode: str) -> tuple[float, int]:
    """Return the best finite value of a name in a run, and the first step that had it."""
    choose = max if mode == "max" else min
    candidates: list[tuple[float, int]] = []
    names: set[str] = set()
    has_numbers = False
    for phase, (steps, _, _, columns) in iter_tables(run):
        if phase not in STEERING_PHASES:
            continue
        names.update(key for key, column in columns.items() if type(column.values[0]) in NUMBERS)
        values, rows = columns.get(name, ((), ()))
        # Nearly always all values are finite floats, and need not be checked one by one.
        if {*map(type, values)} != {float} or not math.isfinite(sum(values)):
            numbers = [(value, row) for value, row in zip(values, rows) if type(value) in NUMBERS]
            has_numbers = has_numbers or bool(numbers)
            finite = [(value, row) for value, row in numbers if abs(value) < math.inf]
            values, rows = [value for value, _ in finite], [row for _, row in finite]
        if values:
            best = choose(values)
            candidates.append((best, steps[rows[values.index(best)]]))
    if candidates:
        earliest_first = sorted(candidates, key=itemgetter(1))  # so that the first step wins a tie
        return choose(earliest_first, key=itemgetter(0))
    if has_numbers:
        raise ValueError(f"{run} has no finite value of {name!r}")
    raise ValueError(missing_name_message(run, name, "--by", names))


def _table(ranking: list[dict[str, Any]], heading: str) -> str:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf
    paths = [printable(run["path"]) for run in ranking]
    columns = [
        ("#", [str(rank) for rank in range(1, len(ranking) + 1)]),
        (heading, distinct_texts([run["best"] for run in ranking])),
        ("step", [str(run["step"]) for run in ranking]),
        ("run", paths if max(map(len, paths)) <= width / 2 else distinct_texts(paths)),
        *differences([run["config"] for run in ranking]).items(),
        ("status", [printable(shorten(run["status"], _LONGEST_STATUS)) for run in ranking]),
    ]
    rows = list(zip(*([name, *cells] for name, cells in columns)))
    return wrapped(rows, width)
