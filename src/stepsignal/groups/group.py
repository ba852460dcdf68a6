"""What a tracker needs of the transport between several processes."""

from __future__ import annotations

from typing import Any, Callable


class Group:
    """The transport between ranks, to be subclassed. By itself it is one process alone."""

    @property
    def rank(self) -> int:
        return 0

    @property
    def size(self) -> int:
        return 1

    def connect(self) -> None:
        """Called on every rank when training begins."""

    def disconnect(self) -> None:
        """Ranks that still wait for this one must get an error."""

    def exchange(self, message: Any, merge: Callable[[list[Any]], Any]) -> Any:
        """Give every rank what ``merge`` makes, on one of them, of all ranks' messages."""
        return merge([message])
