"""The interface through which a tracker talks to the other processes."""

from __future__ import annotations

from typing import Any, Callable


class Group:
    """The transport between ranks, to be subclassed. This base class is a single process.

    Messages are pickled. With a ``size`` of 1, no method is called.
    """

    @property
    def rank(self) -> int:
        return 0

    @property
    def size(self) -> int:
        return 1

    def connect(self) -> None:
        """Prepare for exchanges. This is called on every rank when training begins."""

    def disconnect(self) -> None:
        """Leave the group. Ranks that still wait for this one must get an error."""

    def exchange(self, message: Any, merge: Callable[[list[Any]], Any]) -> Any:
        """Call ``merge`` on one rank with all ranks' messages, and return its result on all."""
        return merge([message])
