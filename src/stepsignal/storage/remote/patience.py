"""How long to keep trying a store that fails, when training cannot continue without it."""

from __future__ import annotations

import math
from time import monotonic, sleep
from typing import Callable, TypeVar

from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.storage.remote.store import StoreError
from stepsignal.support.errors import logger

_Result = TypeVar("_Result")

PATIENCE_SECONDS = 60.0
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 8.0


class _Patience:
    """A run's end waits for the store several times, and must not wait that long each time."""

    def __init__(self) -> None:
        self._ran_out_at = -math.inf

    @property
    def has_run_out(self) -> bool:
        """Whether a wait has failed a moment ago, or a second Ctrl-C asks for haste."""
        return monotonic() < self._ran_out_at + PATIENCE_SECONDS or SHUTDOWN.is_hurried

    @property
    def seconds(self) -> float:
        return 0.0 if self.has_run_out else PATIENCE_SECONDS

    def run_out(self) -> None:
        self._ran_out_at = monotonic()

    def restore(self) -> None:
        """Forget what has ended an earlier run's patience."""
        self._ran_out_at = -math.inf
        SHUTDOWN.forget_haste()


PATIENCE = _Patience()


def pause_after(failures: int) -> float:
    """Return the seconds to wait after so many failures in a row."""
    return min(FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 30), LONGEST_PAUSE_SECONDS)


def patiently(action: Callable[[], _Result]) -> _Result:
    """Call ``action`` until the store works, or until it has failed for too long."""
    failures, deadline = 0, math.inf
    while True:
        try:
            return action()
        except StoreError as error:
            if not failures and PATIENCE.seconds:
                logger.warning("%s. Trying again for %.0f s", error, PATIENCE.seconds)
            failures += 1
            deadline = min(deadline, monotonic() + PATIENCE.seconds)
            if monotonic() >= deadline:
                PATIENCE.run_out()
                raise
        sleep(pause_after(failures))
