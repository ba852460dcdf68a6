"""How far a dashboard's run has got, so that a resume from an older snapshot repeats no step.

Neither MLflow nor W&B can take a point back. So the first value that a step got there stays.
"""

from __future__ import annotations

import json
from typing import Any

from stepsignal.sinks.dashboards.points import Point

_LONGEST_NOTE = 4000  # characters; MLflow's tags take 5,000


class Sent:
    def __init__(self, note: str | None = None) -> None:
        """``note`` is what `Sent.note` gave in an earlier start of the run, if there was one."""
        earlier = json.loads(note or "{}")
        self._last_step: int = earlier.get("step", 0)
        self._reported_earlier: dict[str, int] = earlier.get("reported", {})
        self._reported = dict(self._reported_earlier)

    def new_in(self, point: Point, values: dict[str, Any]) -> dict[str, Any]:
        """Return those of a point's values that the run lacks. Call `add` once they are sent."""
        if not point.is_report:
            return values if point.step > self._last_step else {}
        earlier = self._reported_earlier
        return {name: one for name, one in values.items() if point.step > earlier.get(name, -1)}

    def add(self, point: Point) -> None:
        if not point.is_report:
            self._last_step = max(self._last_step, point.step)
        for name in (*point.numbers, *point.media) if point.is_report else ():
            self._reported[name] = max(self._reported.pop(name, 0), point.step)

    def note(self) -> str:
        """If the names do not all fit, those that were reported last stay."""
        reported, room = {}, _LONGEST_NOTE
        for name in reversed(list(self._reported)):
            room -= len(json.dumps({name: self._reported[name]}))
            if room < 0:
                break
            reported[name] = self._reported[name]
        return json.dumps({"step": self._last_step, "reported": reported})
