"""Prints what has gone wrong."""

from __future__ import annotations

import sys
from typing import Iterable

from stepsignal.sinks.text import printable
from stepsignal.storage.runfile.many import without_repeated_advice


def print_problems(problems: Iterable[str]) -> None:
    sys.stdout.flush()  # so that the problems come after the results
    for problem in without_repeated_advice(problems):
        print(f"stepsignal: {printable(problem)}", file=sys.stderr)
