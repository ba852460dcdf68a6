"""Reads many runs in turn, and reports those that could not be used."""

from __future__ import annotations

from difflib import get_close_matches
from typing import Callable, Iterable, Iterator, TypeVar

from tqdm import tqdm

from stepsignal.rows.names import RESERVED
from stepsignal.storage.runfile.finding import find_runs

Result = TypeVar("Result")

_MOST_NAMES = 12  # that one message suggests
_HINT = "; choose "  # separates the cause in a message from its advice


def read_each(
    paths: list[str], read: Callable[[str], Result]
) -> tuple[dict[str, Result], list[str]]:
    """Call ``read`` on each run at these paths. Return the results by run, and the problems."""
    problems: list[str] = []
    runs = find_runs(paths, problems.append)
    results = {}
    # To tqdm, disable=None means that the bar is shown only in a terminal.
    with tqdm(runs, unit="run", leave=False, disable=None if len(runs) > 1 else True) as bar:
        for run in bar:
            try:
                results[run] = read(run)
            except (OSError, ValueError) as error:
                problems.append(describe(error))
    return results, problems


def missing_name_message(run: str, name: str, option: str, names: Iterable[str]) -> str:
    """Return the message that a run lacks a name, with the closest ``names`` as suggestions."""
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


def without_repeated_advice(problems: Iterable[str]) -> Iterator[str]:
    """Yield the problems. Advice that several of them share stays only in the first."""
    hints = set()
    for problem in problems:
        cause, _, hint = problem.partition(_HINT)
        yield cause if hint in hints else problem
        hints.add(hint)
