"""Notices when a name that something waits for is never recorded."""

from __future__ import annotations

import warnings
from fnmatch import fnmatchcase
from typing import Any, Collection, Iterable

from stepsignal.core.layer import Layers
from stepsignal.rows.names import is_log

# After this many reports without the name, a typo is likely enough to warn before the run ends.
_REPORTS_BEFORE_WARNING = 3


class WatchedName:
    """A name that a trigger or a monitor reads. It warns once if the name does not appear."""

    def __init__(self, name: str, watcher: str) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"{watcher} needs the name of a value, such as 'loss', got {name!r}")
        self.name = name
        self._watcher = watcher
        self._warned = False
        self._reports_without = 0

    def note_row_without(self, tracker: Any, row: dict[str, Any]) -> None:
        """Count a report of scores that lacks the name, and warn after a few of them."""
        if row["phase"] != "report" or self._reports_without == _REPORTS_BEFORE_WARNING:
            return
        if not is_log(row):
            self._reports_without += 1
            if self._reports_without == _REPORTS_BEFORE_WARNING:
                self.warn_if_absent(tracker)

    def number_in(self, row: dict[str, Any], watcher: object) -> float:
        """Return the row's value for the name. Raise unless it is one real number."""
        value = row[self.name]
        number = value.item() if getattr(value, "size", 0) == 1 else value
        if not isinstance(number, (int, float)):
            raise TypeError(f"{watcher!r} needs one real number, got {value!r}")
        return number

    def warn_if_absent(self, tracker: Any) -> None:
        if Layers.of(tracker).ask("was_interrupted"):
            return  # the name may not have been due yet
        if tracker.latest and self.name not in tracker.latest and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self._watcher} watches {self.name!r}, which has not appeared; "
                f"the names seen are {sorted(tracker.latest)}",
                stacklevel=2,
            )


class UnusedRules:
    """Notices a key of ``reduce`` that matches no name."""

    def __init__(self, keys: Iterable[str]) -> None:
        #: The keys that have matched nothing so far, and have had no warning.
        self.keys = list(keys)
        self._names: dict[str, None] = {}

    def note_names(self, names: Collection[str]) -> None:
        """Take in a window's names. At the first window, warn of keys that look misspelt."""
        from difflib import get_close_matches  # here, to keep our own import quick

        new = [name for name in names if name not in self._names]
        self._names.update(dict.fromkeys(new))
        if not new:
            return
        for key in list(self.keys):
            if key in new or any(fnmatchcase(name, key) for name in new):
                self.keys.remove(key)
            elif len(new) == len(self._names):  # the first window
                for meant in get_close_matches(key, new, n=1, cutoff=0.85):
                    self._warn(key, f"; did you mean {meant!r}?")

    def warn_at_end(self) -> None:
        for key in list(self.keys):
            self._warn(key, f"; use one of {list(self._names)[:30]}")

    def _warn(self, key: str, remedy: str) -> None:
        self.keys.remove(key)
        warnings.warn(f"the key {key!r} of reduce has matched no name{remedy}", stacklevel=2)
