"""Tracks what a dashboard has got, so that a resume from an older snapshot sends no step twice.

Neither MLflow nor W&B can take a point back. So the first value that a step got there stays.
"""

from __future__ import annotations

import json
from typing import Any

from stepsignal.sinks.dashboards.points import Point

_LONGEST_NOTE = 4000  # characters; MLflow's tags take 5,000


class Sent:
    """The last training step that was sent, and the last step of each reported name.

    ``note`` is what `Sent.note` returned in an earlier start of the run, if there was one.
    """

    def __init__(self, note: str | None = None) -> None:
        earlier = json.loads(note or "{}")
        self._last_step: int = earlier.get("step", 0)
        self._reported_earlier: dict[str, int] = earlier.get("reported", {})
        self._reported = dict(self._reported_earlier)

    def new_in(self, point: Point, values: dict[str, Any]) -> dict[str, Any]:
        """Return the values that the dashboard's run lacks. Call `add` once they are sent."""
        if not point.is_report:
            return values if point.step > self._last_step else {}
        earlier = self._reported_earlier
        return {name: value for name, value in values.items() if point.step > earlier.get(name, -1)}

    def add(self, point: Point) -> None:
        if not point.is_report:
            self._last_step = max(self._last_step, point.step)
            return
        for name in (*point.numbers, *point.media):  # `pop` moves the name to the end
            self._reported[name] = max(self._reported.pop(name, 0), point.step)

    def note(self) -> str:
        """Return this state as JSON. If the names do not all fit, the last reported ones stay."""
        reported, room = {}, _LONGEST_NOTE
        for name in reversed(list(self._reported)):
            room -= len(json.dumps({name: self._reported[name]}))
            if room < 0:
                break
            reported[name] = self._reported[name]
        return json.dumps({"step": self._last_step, "reported": reported})
