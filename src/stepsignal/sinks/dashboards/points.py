"""Turns the rows of a window into the points of charts."""

from __future__ import annotations

import copy
import math
import sys
from typing import Any, Iterator, NamedTuple

from stepsignal.core.progress import Progress
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.resumes import Resumes
from stepsignal.rows.media import Histogram, Image, Text
from stepsignal.rows.names import RESERVED
from stepsignal.rows.window import STEERING_PHASES, Window
from stepsignal.support import checks
from stepsignal.support.config import as_config
from stepsignal.support.errors import logger
from stepsignal.tracker import Tracker


class Point(NamedTuple):
    """The values of one row that a dashboard can show, and their position on its x-axis."""

    step: int
    x: float
    time: float
    numbers: dict[str, float]
    media: dict[str, Image | Histogram | Text]
    is_report: bool


class Points:
    """Makes one tool's points, and keeps track of where its x-axis stands.

    ``whole`` says that the tool needs an integer x, and ``rising`` that x must never go back.
    """

    def __init__(self, tool: str, x: str, whole: bool = False, rising: bool = False) -> None:
        checks.instance("x", x, str)
        if x in ("", "phase"):
            raise ValueError(f"x must name a number, such as 'tokens/total', got {x!r}")
        self.x_name = x
        self._tool, self._whole, self._rising = tool, whole, rising
        self._warned: set[str] = set()
        self._config: dict[str, Any] = {}
        self.load_state_dict({})

    def of(self, window: Window) -> Iterator[Point]:
        """Yield the points of train and report rows. Other rows share one step, and give none."""
        if window.phase not in STEERING_PHASES:
            return
        for row in window.rows():
            self._move_to(row)
            point = Point(self.step, self.x or 0, row["time"], {}, {}, window.phase == "report")
            for name, value in row.items():
                if name in RESERVED or (window.is_repeat and name in self._before_resume):
                    continue
                number = value if type(value) is float else _number(value)
                if number is not None:
                    point.numbers[name] = number
                elif isinstance(value, (Image, Histogram, Text)):
                    point.media[name] = value
                else:
                    self._warn_once("%r is not one number, and is not sent to %s", name)
            if window.phase == "report":
                self._reported.update(point.numbers, point.media)
            if point.numbers or point.media:
                yield point
        if window.phase == "train" and self.x is None:
            self._warn_once("no row has had x=%r yet, so %s draws them at 0", self.x_name)

    def new_config(self, tracker: Tracker) -> dict[str, Any]:
        """Return the config, or an empty dict if it has been sent or the run is idle.

        An adapter may fill the config after the run has opened.
        """
        if is_idle(tracker) or tracker.config == self._config:
            return {}
        self._config = copy.deepcopy(tracker.config)
        return as_config(self._config)  # the user may have added to it

    def send_config_again(self) -> None:
        self._config = {}

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "x": {self.x_name: self.x}, "reported": sorted(self._reported)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        #: The step and the x of the last row.
        self.step: int = state.get("step", 0)
        self.x: float | None = state.get("x", {}).get(self.x_name)
        #: The names that have been reported at this step, and those of them from before a resume.
        self._reported = set(state.get("reported", ()))
        self._before_resume = set(self._reported)

    def _move_to(self, row: dict[str, Any]) -> None:
        """Take the step and the x from a row. If it has no usable x, the last one stays."""
        if row["step"] != self.step:
            self.x = self.x if row["step"] > self.step else None
            self.step, self._reported, self._before_resume = row["step"], set(), set()
        if self.x_name not in row:
            return
        x = row[self.x_name]
        x = x if type(x) is int else _number(x)
        if x is None or not abs(x) < 2**63:
            self._warn_once(
                "x=%r is not always a finite number; %s then keeps the last", self.x_name
            )
            return
        if self._whole and x != round(x):
            self._warn_once("x=%r is rounded, since %s takes whole numbers", self.x_name)
        x = round(x) if self._whole else x
        if self._rising and self.x is not None and x < self.x:
            self._warn_once(
                "x=%r goes back, where %s would erase; it keeps the highest", self.x_name
            )
        else:
            self.x = x

    def _warn_once(self, message: str, name: str) -> None:
        if message + name not in self._warned:
            self._warned.add(message + name)
            logger.warning(message, name, self._tool)


def is_idle(tracker: Tracker) -> bool:
    """Return whether this start has been refused, or has resumed and not trained yet."""
    return RunOutcome.of(tracker).is_refused or (
        Resumes.of(tracker).has_resumed and not Progress.of(tracker).steps_of_this_training
    )


def _number(value: Any) -> float | None:
    """Return a value as a float, or None if it is not one real number."""
    value = value.item() if getattr(value, "size", 0) == 1 else value
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        return math.inf if value > 0 else -math.inf
    return float(value) if isinstance(value, (int, float)) else None
