"""Notices when a name that something waits for is never recorded."""

from __future__ import annotations

import warnings

from stepsignal.core.tracker import Tracker
from stepsignal.process.handlers import is_signal_name


class WatchedName:
    def __init__(self, name: str, watcher: str) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"{watcher} needs the name of a value, such as 'loss', got {name!r}")
        self.name = name
        self._watcher = watcher
        self._warned = False

    def warn_if_absent(self, tracker: Tracker) -> None:
        if is_signal_name(tracker.stop_reason):
            return  # the name may not have been due yet
        if tracker.latest and self.name not in tracker.latest and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self._watcher} watches {self.name!r}, which has not appeared; "
                f"the names seen are {sorted(tracker.latest)}",
                stacklevel=2,
            )
