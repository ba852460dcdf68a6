"""The read-only view of consecutive rows that callbacks receive."""

from __future__ import annotations

from bisect import bisect_left
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from stepsignal.rows.display import table_html
from stepsignal.rows.frame import table_to_frame
from stepsignal.rows.table import Column, Table, as_objects
from stepsignal.support import limits
from stepsignal.support.sums import array_of

PHASES = ("train", "eval", "test", "predict")
ROW_PHASES = (*PHASES, "report")
#: The phases whose rows ``latest``, value triggers and actions read.
STEERING_PHASES = ("train", "report")


class Timing(NamedTuple):
    """The time that a training window took, without evaluations and snapshots."""

    steps: int
    seconds: float
    #: The part of ``seconds`` spent waiting for data, or None if that was not measured.
    data_seconds: float | None


class Window:
    """Consecutive rows of one phase. It never changes, so a callback may keep it.

    ``window[name]`` is a read-only array. It holds objects if the values differ in shape, or if no
    dtype holds them all exactly.
    """

    __slots__ = (
        "_arrays",
        "_elsewhere",
        "_is_repeat",
        "_phase",
        "_steers",
        "_steps",
        "_timing",
        "table",
    )

    def __init__(
        self,
        phase: str,
        table: Table,
        timing: Timing | None = None,
        is_repeat: bool = False,
        elsewhere: Mapping[str, str] | None = None,
        steers: bool = True,
    ) -> None:
        self._phase, self._timing, self._is_repeat = phase, timing, is_repeat
        self.table = table  # internal, for the built-in callbacks that work by column
        self._steers = steers and phase in STEERING_PHASES
        self._arrays: dict[str, Any] = {}
        self._steps: Any = None
        self._elsewhere = elsewhere  # for errors: the phase of names found only in other phases

    def __len__(self) -> int:
        return len(self.table.steps)

    def __contains__(self, name: object) -> bool:
        return name in self.table.columns

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("a window is not iterable; loop over window.rows() or window.names")

    def __getitem__(self, name: str) -> Any:
        """Return the values recorded under ``name``. Rows that have none are left out."""
        if name not in self._arrays:
            self._arrays[name] = exact_array(self._column(name).values)
        return self._arrays[name]

    def __repr__(self) -> str:
        return f"<Window of {len(self)} {self._phase} rows: {', '.join(self.names)}>"

    def _repr_html_(self) -> str:
        """Return what a notebook shows: the first and the last rows."""
        count = len(self)
        shown = range(count) if count <= 11 else [*range(5), None, *range(count - 5, count)]
        rows = [None if index is None else row_at(self, index) for index in shown]
        caption = f"{count:,} {self._phase} {'row' if count == 1 else 'rows'}"
        return table_html(caption, ("step", "epoch", *self.names), rows)

    @property
    def phase(self) -> str:
        return self._phase

    @property
    def timing(self) -> Timing | None:
        """The time that these training steps took.

        It is None unless some monitor has a ``clock`` and the time can be determined.
        """
        return self._timing

    @property
    def is_repeat(self) -> bool:
        """True if a resumed run makes this report again, after its saved state has counted it."""
        return self._is_repeat

    @property
    def steers(self) -> bool:
        """True if triggers may read it. They read train rows and reports, but not a test's."""
        return self._steers

    @property
    def names(self) -> tuple[str, ...]:
        """The user's names, in order of first appearance."""
        return tuple(self.table.columns)

    @property
    def steps(self) -> Any:
        if self._steps is None:
            self._steps = _read_only(np.array(self.table.steps, dtype=np.int64))
        return self._steps

    @property
    def epochs(self) -> Any:
        return _read_only(np.array(self.table.epochs, dtype=np.int64))

    @property
    def times(self) -> Any:
        """When each row was recorded, in Unix seconds on the host."""
        return _read_only(np.array(self.table.times, dtype=np.float64))

    def steps_of(self, name: str) -> Any:
        """Return the step of each item of ``window[name]``."""
        return _read_only(self.steps[np.array(self._column(name).rows, dtype=np.intp)])

    def rows(self) -> list[dict[str, Any]]:
        """Return a fresh list of dicts, with Python scalars and read-only arrays as values."""
        steps, epochs, times, columns = self.table
        rows = [
            {"step": step, "epoch": epoch, "phase": self._phase, "time": time}
            for step, epoch, time in zip(steps, epochs, times)
        ]
        for name, column in columns.items():
            for index, value in zip(column.rows, column.values):
                rows[index][name] = value
        return rows

    def to_pandas(self) -> Any:
        """Return a fresh DataFrame of the rows, with NaN where a row lacks a name."""
        return table_to_frame(self._phase, self.table)

    def _column(self, name: str) -> Column:
        if name in self.table.columns:
            return self.table.columns[name]
        if self._elsewhere and name in self._elsewhere:
            phase = self._elsewhere[name]
            raise KeyError(f'"{name}" is in the {phase} rows; read them with phase="{phase}"')
        raise KeyError(f"no value named {name!r} in this window; it has {list(self.names)}")


def row_at(window: Window, index: int) -> dict[str, Any]:
    """Return ``window.rows()[index]`` without building the other rows."""
    steps, epochs, times, columns = window.table
    row = {
        "step": steps[index],
        "epoch": epochs[index],
        "phase": window.phase,
        "time": times[index],
    }
    for name, (values, rows) in columns.items():
        position = index if len(rows) == len(steps) else bisect_left(rows, index)
        if position < len(rows) and rows[position] == index:
            row[name] = values[position]
    return row


def exact_array(values: Sequence[Any]) -> Any:
    """Stack values into a read-only array. Its dtype is object if any other would alter a value."""
    kinds = set(map(type, values))
    if kinds <= {float} or kinds == {bool}:
        return _read_only(np.array(values))
    if kinds == {np.ndarray}:
        stacked = _stack_exactly(values)
        if stacked is not None:
            return _read_only(stacked)
    elif np.ndarray not in kinds and _suits_one_dtype(values, kinds):
        array = array_of(values)
        is_exact = kinds == {int} and array.dtype.kind in "iu"
        if is_exact or all(a == b or b != b for a, b in zip(array.tolist(), values)):
            return _read_only(array)
    return _read_only(as_objects(values))


def _stack_exactly(arrays: Sequence[Any]) -> Any:
    """Stack arrays into one, or return None if their shapes or kinds of dtype do not allow it."""
    if len({array.shape for array in arrays}) > 1 or arrays[0].ndim > limits.DEPTH:
        return None
    kinds = {array.dtype.kind for array in arrays}
    if kinds == {"U", "O"} or (
        kinds == {"U"} and not _pads_little([array.nbytes for array in arrays])
    ):
        return np.stack([array.astype(object) for array in arrays])
    return np.stack(arrays) if len(kinds) == 1 else None


def _suits_one_dtype(scalars: Sequence[Any], kinds: set[type]) -> bool:
    """Return whether the scalars are all numbers, or all strings that need little padding."""
    are_text = {issubclass(kind, str) for kind in kinds}
    return are_text == {False} or (are_text == {True} and _pads_little([*map(len, scalars)]))


def _pads_little(sizes: list[int]) -> bool:
    """Return whether NumPy would waste little by padding each string to the longest one's width."""
    return max(sizes) * len(sizes) <= 4 * sum(sizes) + 64 * len(sizes)


def _read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array
