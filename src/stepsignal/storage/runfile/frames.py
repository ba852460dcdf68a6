"""Reads many runs into one pandas DataFrame."""

from __future__ import annotations

import os
import warnings
from typing import Any

import numpy as np

from stepsignal.rows.frame import columns_to_frame, table_to_frame
from stepsignal.rows.table import concatenate, to_columns
from stepsignal.rows.window import STEERING_PHASES
from stepsignal.storage.runfile.finding import find_runs, without_superseded
from stepsignal.storage.runfile.meta import read_meta
from stepsignal.storage.runfile.reader import PathLike, iter_tables
from stepsignal.support.config import flat_config
from stepsignal.support.extras import require
from stepsignal.support.paths import local_or_url


def read_runs(*paths: PathLike) -> Any:
    """Return the train and report rows of run files, and of those in folders, as a DataFrame.

    Its columns are ``run`` (the file's path), ``step``, ``epoch``, ``phase``, ``time``, each
    recorded name, and ``config/<key>``. A damaged run in a folder is left out, with a warning.

    Nested config keys are joined by dots. An absent value is NaN, and arrays and text stay objects.
    A recorded name that this function needs for itself, such as "run", gets a trailing underscore.
    """
    require("pandas", extra="pandas")
    import pandas as pd

    if not paths or not all(isinstance(path, (str, os.PathLike)) for path in paths):
        raise TypeError(f"read_runs takes paths, as in read_runs(*files); got {paths!r}")
    given = [local_or_url(path) for path in paths]
    frames, labels = [], []
    for run in find_runs(without_superseded(given)):
        try:
            frames.append(_read(run))
        except (OSError, ValueError) as error:
            if run in given:
                raise
            warnings.warn(f"a run is left out: {error}", stacklevel=2)
            continue
        meta = read_meta(run)
        if meta.problem:
            warnings.warn(meta.problem, stacklevel=2)
        config = {f"config/{key}": value for key, value in flat_config(meta.config).items()}
        labels.append({"run": run, **config})
    if not frames:
        raise ValueError(f"no run in {', '.join(given)} can be read")

    run_of_row = np.repeat(range(len(frames)), [len(frame) for frame in frames])
    run_columns = (
        columns_to_frame(to_columns(labels), len(labels)).take(run_of_row).reset_index(drop=True)
    )
    rows = pd.concat(frames, ignore_index=True)
    for name in run_columns.columns.intersection(rows.columns):
        free = name
        while free in run_columns or free in rows:
            free += "_"
        rows = rows.rename(columns={name: free})
    return pd.concat([run_columns[["run"]], rows, run_columns.drop(columns="run")], axis=1)


def _read(run: str) -> Any:
    import pandas as pd

    pieces = [(phase, table) for phase, table in iter_tables(run) if phase in STEERING_PHASES]
    frames = [
        table_to_frame(phase, concatenate(table for own, table in pieces if own == phase))
        for phase in STEERING_PHASES
    ]
    return pd.concat(frames).sort_values("step", kind="stable")
