"""A thread that calls a function at intervals."""

from __future__ import annotations

import queue
import threading
from contextlib import suppress
from typing import Callable


class Repeating:
    """Calls ``function`` every ``seconds``, and also when it is woken, until it is stopped."""

    def __init__(self, name: str, function: Callable[[], object], seconds: float) -> None:
        # Unlike with an Event, a Ctrl-C cannot leave this queue locked.
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_stopped = False
        self._thread = threading.Thread(
            target=self._run, args=(function, seconds), name=f"stepsignal-{name}", daemon=True
        )
        self._thread.start()

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def wake(self) -> None:
        self._wake_ups.put(None)

    def stop(self) -> None:
        """End the thread once a call that is under way has returned. This does not wait for it."""
        self._is_stopped = True
        self.wake()

    def _run(self, function: Callable[[], object], seconds: float) -> None:
        while True:
            with suppress(queue.Empty):
                self._wake_ups.get(timeout=seconds)
            if self._is_stopped:
                return
            function()
