"""Shares Python's wakeup descriptor with whoever had it before.

Python writes the number of each signal to that descriptor, and a process has only one. An asyncio
loop runs its signal handlers when it reads a number there. So a signal is held back from such a
handler by taking the descriptor over, and passed on by writing its number to the loop's own.
"""

from __future__ import annotations

import os
import signal
from contextlib import suppress

_NONE = -1


class Wakeup:
    """Remembers the wakeup descriptor that ours has replaced. `WAKEUP` is the only instance."""

    def __init__(self) -> None:
        self._previous = _NONE
        #: A duplicate of the previous descriptor, whose owner may close that one at any time.
        self._duplicate: int | None = None

    def take_over(self, ours: int) -> bool:
        """Make Python write to our descriptor. Return whether it was not doing so already."""
        found = signal.set_wakeup_fd(ours)
        if found == ours:
            return False
        self._previous = _NONE
        with suppress(OSError):  # there was none, or its owner has closed it
            if self._duplicate is None:
                self._duplicate = os.dup(found)
            else:
                os.dup2(found, self._duplicate, inheritable=False)
            self._previous = found
        return True

    def give_back(self, ours: int) -> None:
        """Put the previous descriptor back, unless somebody has set a later one."""
        found = signal.set_wakeup_fd(_NONE)
        with suppress(OSError, ValueError):  # its owner has closed it without telling Python
            signal.set_wakeup_fd(self._previous if found == ours else found)

    def pass_on(self, number: int) -> None:
        """Tell the previous descriptor's owner of a signal. Any thread may call this."""
        if self._previous != _NONE and self._duplicate is not None:
            with suppress(OSError):
                os.write(self._duplicate, bytes([number]))


WAKEUP = Wakeup()
