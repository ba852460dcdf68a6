"""Notices when a name that something waits for is never recorded."""

from __future__ import annotations

import warnings
from typing import Any

from stepsignal.support.stops import INTERRUPTED

# So many reports without the name make a typo likely enough to say so before the run ends.
_REPORTS_BEFORE_WARNING = 3
_NO_EVALUATION = ("rollback/", "epoch/", "learning_rate")  # the last marks a trainer's log


class WatchedName:
    def __init__(self, name: str, watcher: str) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"{watcher} needs the name of a value, such as 'loss', got {name!r}")
        self.name = name
        self._watcher = watcher
        self._warned = False
        self._reports_without = 0

    def note_row_without(self, tracker: Any, row: dict[str, Any]) -> None:
        if row["phase"] != "report" or self._reports_without == _REPORTS_BEFORE_WARNING:
            return
        if not any(name.startswith(_NO_EVALUATION) for name in row):
            self._reports_without += 1
            if self._reports_without == _REPORTS_BEFORE_WARNING:
                self.warn_if_absent(tracker)

    def number_in(self, row: dict[str, Any], watcher: object) -> float:
        value = row[self.name]
        number = value.item() if getattr(value, "size", 0) == 1 else value
        if not isinstance(number, (int, float)):
            raise TypeError(f"{watcher!r} needs one real number, got {value!r}")
        return number

    def warn_if_absent(self, tracker: Any) -> None:
        if tracker.internals.state.outcome(None).state == INTERRUPTED:
            return  # the name may not have been due yet
        if tracker.latest and self.name not in tracker.latest and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self._watcher} watches {self.name!r}, which has not appeared; "
                f"the names seen are {sorted(tracker.latest)}",
                stacklevel=2,
            )
