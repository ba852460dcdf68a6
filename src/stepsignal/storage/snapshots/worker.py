"""The thread that writes a snapshot in the background, and the list of the saves under way."""

from __future__ import annotations

import os
import threading
import warnings
from typing import Callable

_POLL_SECONDS = 0.1


class Job(threading.Thread):
    """One piece of a save's work. It is a daemon, so that a second Ctrl-C need not wait for it."""

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(name="stepsignal-snapshot", daemon=True)
        self._work: Callable[[], object] | None = work
        self._is_done = False
        # A plain lock wakes a waiting thread. A Ctrl-C could leave an Event's inner lock taken.
        self._wake_up = threading.Lock()
        self._wake_up.acquire()
        self._process = os.getpid()
        #: The warnings of the work, which the training thread is to give.
        self.warnings: list[str] = []

    def run(self) -> None:
        work, self._work = self._work, None
        assert work is not None
        try:
            work()
        finally:
            del work  # it may hold a copy of the model, which must be gone when the job is done
            self._is_done = True
            self._wake_up.release()

    @property
    def is_busy(self) -> bool:
        has_started = self.ident is not None and self._process == os.getpid()  # not in a fork
        return has_started and not self._is_done

    def wait(self, gives_up: Callable[[], bool] = lambda: False) -> None:
        """Wait until the work is done. Unlike with ``join``, a Ctrl-C can safely end the wait."""
        # The work itself may read a snapshot, and must then not wait for itself.
        while self.is_busy and threading.get_ident() != self.ident and not gives_up():
            self._wake_up.acquire(timeout=_POLL_SECONDS)


def warn(message: str) -> None:
    """Give a warning. On the worker, keep it for the training thread, whose filters apply."""
    thread = threading.current_thread()
    if isinstance(thread, Job):
        thread.warnings.append(message)
    else:
        warnings.warn(message, stacklevel=2)


class UnderWay:
    """A save that this process has begun or takes part in, and that is not over."""

    def wait_until_readable(self, path: str, is_on_all_ranks: Callable[[], bool]) -> None:
        """Wait until a reader of that folder or template would not miss this save's snapshot."""
        raise NotImplementedError


#: The saves of all of this process's trackers.
SAVES_UNDER_WAY: list[UnderWay] = []


def wait_for_saves(path: str, is_on_all_ranks: Callable[[], bool] = lambda: False) -> None:
    """Wait for this process's saves, before a folder or a template is read or taken over.

    ``is_on_all_ranks`` returns whether every rank of the job makes this call.
    """
    for save in list(SAVES_UNDER_WAY):
        save.wait_until_readable(path, is_on_all_ranks)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=SAVES_UNDER_WAY.clear)  # the child has none of the workers
