"""Turns rows into a pandas DataFrame."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from stepsignal.rows.table import Column, Table, as_objects
from stepsignal.support.extras import require
from stepsignal.support.sums import array_of

_EXACT_AS_FLOAT = 2**53


def table_to_frame(phase: str, table: Table) -> Any:
    require("pandas", extra="pandas")
    import pandas as pd

    position = {
        "step": np.array(table.steps, dtype=np.int64),
        "epoch": np.array(table.epochs, dtype=np.int64),
        "phase": phase,
        "time": np.array(table.times, dtype=np.float64),
    }
    values = columns_to_frame(table.columns, len(table.steps))
    return pd.concat([pd.DataFrame(position), values], axis=1)


def columns_to_frame(columns: Mapping[str, Column], length: int) -> Any:
    import pandas as pd

    series = {}
    for name, (values, rows) in columns.items():
        kinds = set(map(type, values))
        # pandas turns a column of integers into floats if some row has no value. So integers that a
        # float would round are kept as objects.
        is_numeric = kinds <= {int, float, complex} and (
            int not in kinds
            or all(type(value) is not int or abs(value) <= _EXACT_AS_FLOAT for value in values)
        )
        array = array_of(values) if is_numeric or kinds == {bool} else as_objects(values)
        series[name] = pd.Series(array, index=rows, dtype=array.dtype)
    return pd.DataFrame(series, index=pd.RangeIndex(length))
