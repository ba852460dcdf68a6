"""The queue of a run's changes to its snapshots at URLs, which one thread carries out in order.

The order is what keeps a run safe: a snapshot is deleted only after a newer one has arrived, and
none arrives before the best model that its state names. So a task that the store fails is tried
again for as long as it takes, and the later ones wait behind it. Training does not.
"""

from __future__ import annotations

import math
import threading
from time import monotonic, sleep
from typing import Callable

from stepsignal.storage.remote import patience
from stepsignal.storage.remote.repeating import Repeating
from stepsignal.storage.remote.store import StoreError
from stepsignal.support.errors import logger

_POLL_SECONDS = 0.005


class NotYetError(StoreError):
    """A task waits for another rank's upload. That is no reason for a warning."""


class Task:
    """One change. After a `StoreError`, ``run`` is called again.

    Args:
        series: For the upload of a snapshot, what it shares with the others of its template.
        has_score: Whether it brings a scored snapshot into the store, or makes way for one.
    """

    def __init__(
        self,
        run: Callable[[], object],
        *,
        series: object = None,
        is_pruning: bool = False,
        has_score: bool = False,
    ) -> None:
        self.run, self.series, self.is_pruning, self.has_score = run, series, is_pruning, has_score
        self.has_begun = False


def _without_first(tasks: list[Task]) -> list[Task]:
    """Return the tasks in an order that is safe although the first, an upload, is left out."""
    first, *rest = tasks
    if first.has_score:  # a later state may name it, so the better ones take its place
        rest.sort(key=lambda task: not task.has_score)
    # Pruning may have relied on it, and so waits for the next upload of its template.
    end = next((at for at, task in enumerate(rest) if task.series is first.series), len(rest)) + 1
    return sorted(rest[:end], key=lambda task: task.is_pruning) + rest[end:]


class Uploads:
    def __init__(self) -> None:
        self._tasks: list[Task] = []
        self._running: Task | None = None
        self._lock = threading.Lock()
        #: The name of each staged folder that is done with, and whether it is now in the store.
        self.arrivals: list[tuple[str, bool]] = []
        #: The error that has stopped the queue for good.
        self.fatal: Exception | None = None
        #: The store's latest error, until a task succeeds.
        self.failure: StoreError | None = None
        self._failures = 0
        self._first_failure_at = self._last_failure_at = -math.inf
        self._has_warned = self._has_given_up = self._is_closed = False
        # It starts now, because a run may be closed at exit, when Python starts no new thread.
        self._thread = Repeating("uploads", self._run_tasks, 3600)

    def close(self) -> None:
        self._is_closed = True
        self._thread.stop()

    def add(self, task: Task) -> None:
        with self._lock:
            self._tasks.append(task)
        self._thread.wake()

    def withdraw(self, task: Task) -> bool:
        """Take an upload out of the queue. Return False if it is done, or is running just now."""
        with self._lock:
            if task is self._running or task not in self._tasks:
                return False
            place = self._tasks.index(task)
            self._tasks[place:] = _without_first(self._tasks[place:])
            return True

    def __contains__(self, task: Task) -> bool:
        return task in self._tasks

    def wait(
        self,
        gives_up: Callable[[], bool] = lambda: False,
        *,
        is_final: bool = False,
        only_for_scores: bool = False,
    ) -> bool:
        """Wait until the tasks that are queued now are done, and return whether they are.

        It gives up if the store keeps failing. During one outage, only the first wait and the
        final one are that patient. An upload that is merely slow is waited for.
        """
        if self._thread.is_current_thread:
            return True  # all tasks before the running one are done
        wanted = [task for task in self._tasks.copy() if task.has_score or not only_for_scores]
        began, seconds = monotonic(), patience.PATIENCE.seconds
        while any(task in self._tasks for task in wanted):
            is_hopeless = self._has_given_up and not (is_final and seconds)
            if is_hopeless or self.fatal is not None or self._is_closed or gives_up():
                return False
            if self._last_failure_at >= max(began, self._first_failure_at) + seconds:
                self._has_given_up = True
                if is_final:
                    patience.PATIENCE.run_out()
                return False
            sleep(_POLL_SECONDS)
        return True

    # The thread

    def _run_tasks(self) -> None:
        while self.fatal is None and not self._is_closed:
            with self._lock:
                task = self._running = next(iter(self._tasks), None)
            if task is None:
                return
            task.has_begun = True
            try:
                task.run()
            except StoreError as error:
                self._running = None
                self._pause_after(error)
            except BaseException as error:
                self.fatal = error if isinstance(error, Exception) else RuntimeError(repr(error))
            else:
                self._note_success(task)

    def _pause_after(self, error: StoreError) -> None:
        if self.failure is None:
            self._first_failure_at = monotonic()
        self.failure, self._last_failure_at = error, monotonic()
        if isinstance(error, NotYetError):
            sleep(patience.FIRST_PAUSE_SECONDS)
            return
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s. The snapshots wait on this disk, and the upload is tried again", error
            )
        self._failures += 1
        sleep(patience.pause_after(self._failures))

    def _note_success(self, task: Task) -> None:
        if self._has_warned:
            logger.warning("uploads work again")
        self.failure, self._failures = None, 0
        self._last_failure_at = -math.inf
        self._has_warned = self._has_given_up = False
        with self._lock:
            self._tasks.remove(task)
            self._running = None
