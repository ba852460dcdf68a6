"""Goes through many runs, and says which could not be used."""

from __future__ import annotations

import sys
from difflib import get_close_matches
from typing import Callable, Iterable, TypeVar

from tqdm import tqdm

from stepsignal.rows.names import RESERVED
from stepsignal.sinks.text import printable
from stepsignal.storage.runfile.finding import find_runs

Result = TypeVar("Result")

_MOST_NAMES, _HINT = 12, "; choose "


def read_each(
    paths: list[str], read: Callable[[str], Result], needed: Iterable[str] = ()
) -> tuple[dict[str, Result], list[str]]:
    """What `read` gives for each run, and why it failed for others. `needed` ones may not fail."""
    problems: list[str] = []
    runs, results = find_runs(paths, problems.append), {}
    with tqdm(runs, unit="run", leave=False, disable=None if len(runs) > 1 else True) as bar:
        for run in bar:
            try:
                results[run] = read(run)
            except (OSError, ValueError) as error:
                if run in needed:
                    raise
                problems.append(describe(error))
    return results, problems


def only_run(path: str) -> str:
    first, *others = find_runs([path])
    if others:
        raise ValueError(f"{path} holds {len(others) + 1} runs; choose one, such as {first}")
    return first


def lacks(run: str, name: str, option: str, names: Iterable[str]) -> str:
    others = sorted(set(names) - RESERVED - {name})
    if not others:
        return f"{run} has no number named {name!r}"
    nearest = sorted(get_close_matches(name, others, _MOST_NAMES, cutoff=0))
    more = f" and {len(others) - len(nearest)} more" if len(others) > len(nearest) else ""
    return f"{run} has no number named {name!r}{_HINT}{option} among {nearest}{more}"


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def complain(problems: Iterable[str]) -> None:
    sys.stdout.flush()  # so that they come last
    hints = set()
    for problem in problems:
        cause, _, hint = problem.partition(_HINT)
        print(f"stepsignal: {printable(cause if hint in hints else problem)}", file=sys.stderr)
        hints.add(hint)
