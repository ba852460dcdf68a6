"""A window as the points of charts, under names that a tool accepts."""

from __future__ import annotations

from itertools import count
from typing import Callable, Iterator, NamedTuple

from stepsignal.rows.window import STEERING_PHASES, Window
from stepsignal.support.errors import logger


class Point(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


class Points:
    def __init__(self, tool: str, clean_name: Callable[[str], str] = str) -> None:
        self._tool = tool
        self._clean_name = clean_name
        self._names: dict[str, str] = {}
        self._left_out: set[str] = set()

    def of(self, window: Window) -> Iterator[Point]:
        """Evaluation batches all have one step, so only train and report rows make a chart."""
        for row in window.rows() if window.phase in STEERING_PHASES else ():
            values = {}
            for name in filter(row.__contains__, window.names):
                value = row[name].item() if getattr(row[name], "size", 0) == 1 else row[name]
                if isinstance(value, (int, float)):
                    values[self._names.get(name) or self._new_name(name)] = float(value)
                elif name not in self._left_out:
                    self._left_out.add(name)
                    logger.warning("%r is not one number, and is not sent to %s", name, self._tool)
            if values:
                yield Point(row["step"], row["time"], values)

    def _new_name(self, name: str) -> str:
        clean, taken = self._clean_name(name), set(self._names.values())
        candidates = (clean if number == 1 else f"{clean}_{number}" for number in count(1))
        self._names[name] = next(one for one in candidates if one not in taken)
        if self._names[name] != name:
            logger.warning("%s gets %r as %r", self._tool, name, self._names[name])
        return self._names[name]
