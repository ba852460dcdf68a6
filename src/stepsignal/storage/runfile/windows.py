"""Reads one run into a `Window`."""

from __future__ import annotations

import os
from typing import Iterator

from stepsignal.rows.table import Table, concatenate
from stepsignal.rows.window import ROW_PHASES, Window
from stepsignal.storage.runfile.finding import only_run
from stepsignal.storage.runfile.reader import PathLike, iter_tables
from stepsignal.support import checks


def read_run(path: PathLike, phase: str = "train") -> Window:
    """Return a run's rows of one phase: "train", "eval", "test", "predict" or "report".

    ``path`` is a run file, or a folder that holds exactly one. It may be a URL.
    """
    checks.one_of("phase", phase, ROW_PHASES)
    run = only_run(os.fspath(path))
    elsewhere: dict[str, str] = {}

    def own_tables() -> Iterator[Table]:
        for own, table in iter_tables(run):
            if own == phase:
                yield table
            else:
                elsewhere.update(dict.fromkeys(table.columns, own))

    return Window(phase, concatenate(own_tables()), elsewhere=elsewhere)
