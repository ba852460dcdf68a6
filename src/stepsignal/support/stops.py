"""Why training stops, and how a run has ended."""

from __future__ import annotations

from typing import Iterable, NamedTuple

#: How a run has ended. The meta file and the dashboards use the same four words.
FINISHED, INTERRUPTED, FAILED, DIVERGED = "finished", "interrupted", "failed", "diverged"


class Stop(NamedTuple):
    reason: str
    #: Whether it outlasts a restart under ``keep_stop``. A time limit, for one, does not.
    is_final: bool = False
    #: The callback that asked for a final stop. The stop lasts only while that is in the list.
    owner: str | None = None


class Outcome(NamedTuple):
    state: str
    reason: str = ""


def foremost(stops: Iterable[Stop | None]) -> Stop | None:
    """Return the first final stop, or else the first stop, or None."""
    return max(filter(None, stops), key=lambda stop: stop.is_final, default=None)
