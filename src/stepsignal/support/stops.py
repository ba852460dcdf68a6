"""Why training stops, and how a run has ended."""

from __future__ import annotations

from enum import Enum
from typing import Iterable, NamedTuple

#: How a run has ended. The meta file and the dashboards use the same four words.
FINISHED, INTERRUPTED, FAILED, DIVERGED = "finished", "interrupted", "failed", "diverged"


class StopKind(Enum):
    TEMPORARY = "a restart continues the run, as after a time limit"
    FINAL = "it outlasts a restart under `keep_stop`"
    DIVERGED = "it is final for this process, but a restart may try again from a sound snapshot"


class Stop(NamedTuple):
    reason: str
    kind: StopKind = StopKind.TEMPORARY
    #: The callback that asked for a final stop. The stop lasts only while that is in the list.
    owner: str | None = None

    @property
    def is_final(self) -> bool:
        return self.kind is not StopKind.TEMPORARY


class Outcome(NamedTuple):
    state: str
    reason: str = ""


def foremost(stops: Iterable[Stop | None]) -> Stop | None:
    """Return the first final stop, or else the first stop, or None."""
    return max(filter(None, stops), key=lambda stop: stop.is_final, default=None)
