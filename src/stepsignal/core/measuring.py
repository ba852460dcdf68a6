"""Has the monitors measure a window, and joins their values to it as columns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Sequence

import numpy as np

from stepsignal.core.callback import Callback
from stepsignal.core.failures import ErrorPolicy
from stepsignal.core.monitor import Monitor, listed, refuse_taken
from stepsignal.core.protocols import label_of
from stepsignal.core.watched import WatchedName
from stepsignal.rows.names import flatten
from stepsignal.rows.table import Column
from stepsignal.rows.values import host_value
from stepsignal.rows.window import ROW_PHASES, Window
from stepsignal.support import checks
from stepsignal.support.errors import logger

#: A result whose values all have these types needs no flattening.
_FLAT_TYPES = (float, np.ndarray)


class Monitors:
    """The monitors of one tracker. Each sees the values that those before it have added."""

    def __init__(self, callbacks: Sequence[Callback], policy: ErrorPolicy) -> None:
        self.all = [callback for callback in callbacks if isinstance(callback, Monitor)]
        clocks = (monitor.clock for monitor in self.all if monitor.clock is not None)
        self.clock = next(clocks, None)
        self._policy = policy
        self._is_measuring = False
        self._by_phase: dict[str, list[Monitor]] = {phase: [] for phase in ROW_PHASES}
        #: The names that a monitor reads and has not seen yet, by the monitor's id and the name.
        self._unseen: dict[tuple[int, str], WatchedName] = {}
        for monitor in self.all:
            for phase in listed(monitor.phases):
                checks.one_of(f"a phase of {label_of(monitor)}", phase, ROW_PHASES)
                self._by_phase[phase].append(monitor)
            for name in listed(monitor.reads):
                self._unseen[id(monitor), name] = WatchedName(name, label_of(monitor))

    def measure(self, tracker: Any, window: Window) -> list[BaseException]:
        """Add the monitors' values to the window, and return the errors that are to be raised."""
        errors: list[BaseException] = []
        columns = window.table.columns
        missing: list[tuple[Monitor, str]] = []
        for monitor in self._by_phase[window.phase]:
            if self._unseen:
                self._note_names(monitor, window, missing)
            self._is_measuring = True
            try:
                columns.update(_columns_of(monitor, monitor.measure(tracker, window), window))
            except BaseException as error:
                errors += self._policy.handle(monitor, "measure", error)
            finally:
                self._is_measuring = False
        for monitor, name in missing:
            if name in columns:
                del self._unseen[id(monitor), name]
                if checks.overrides(monitor, Monitor, "measure"):
                    message = "%s runs before the monitor that gives %r; list it after that one"
                    logger.warning(message, label_of(monitor), name)
        return errors

    def _note_names(self, monitor: Monitor, window: Window, missing: list[Any]) -> None:
        """Note which names the monitor finds in the window, and list the unseen in ``missing``."""
        for name in listed(monitor.reads):
            if name in window:
                self._unseen.pop((id(monitor), name), None)
            elif (id(monitor), name) in self._unseen:
                missing.append((monitor, name))

    def refuse_flush_in_measure(self) -> None:
        if self._is_measuring:
            raise RuntimeError(
                "a monitor cannot flush, report or evaluate in measure, since its window has yet "
                "to be delivered; return the values, or do that in on_window"
            )

    def warn_of_absent_names(self, tracker: Any) -> None:
        for watched in self._unseen.values():
            watched.warn_if_absent(tracker)


def _columns_of(monitor: Monitor, result: Any, window: Window) -> dict[str, Column]:
    """Check what a monitor's ``measure`` has returned, and turn it into columns."""
    if result is None:
        return {}
    if not isinstance(result, Mapping):
        raise TypeError(
            f"{label_of(monitor)}.measure must return a mapping from names to values, or None, "
            f"got {type(result).__name__}"
        )
    is_flat = all(
        type(name) is str and name and type(result[name]) in _FLAT_TYPES for name in result
    )
    values = result if is_flat else flatten(result)
    refuse_taken(monitor, values, window.table.columns)
    columns = {name: _column(monitor, name, value, len(window)) for name, value in values.items()}
    return {name: column for name, column in columns.items() if column.values}


def _column(monitor: Monitor, name: str, given: Any, size: int) -> Column:
    """Turn one name's values, or its single scalar, into a column of a window of ``size`` rows."""
    if type(given) is float:
        return Column([given], [size - 1])
    is_numbers = type(given) is np.ndarray and given.ndim == 1 and given.dtype.char in "dl"
    values = given if is_numbers or isinstance(given, (list, tuple)) else host_value(name, given)
    if not isinstance(values, (list, tuple, np.ndarray)):
        return Column([values], [size - 1])
    if len(values) != size:
        raise ValueError(
            f"{label_of(monitor)} gives {name!r} {len(values)} values for a window of {size} "
            "rows; return one for each row, with None where there is none, or a single scalar"
        )
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return Column(values.tolist(), range(size))
    if {float, int}.issuperset(map(type, values)):
        return Column(list(values), range(size))
    rows = [row for row, value in enumerate(values) if value is not None]
    return Column([host_value(name, values[row]) for row in rows], rows)
