"""How built-in callbacks and adapters find the parts of a tracker that they need.

Users see only the tracker's public methods. Built-in code sometimes needs more, and asks for the
part that has it by its class, as in ``Resumes.of(tracker).has_resumed``.
"""

from __future__ import annotations

from typing import Any, TypeVar

_Part = TypeVar("_Part", bound="Part")


class Part:
    """An object that belongs to one tracker. A tracker has at most one of each class."""

    @classmethod
    def of(cls: type[_Part], tracker: Any) -> _Part:
        """Return the tracker's part of this class."""
        return tracker._parts[cls]  # type: ignore[no-any-return]

    @classmethod
    def find(cls: type[_Part], tracker: Any) -> _Part | None:
        """Return the tracker's part of this class, or None if it has none."""
        return tracker._parts.get(cls)  # type: ignore[no-any-return]

    def add_to(self: _Part, tracker: Any) -> _Part:
        """Make this the part that `of` finds in that tracker, and return it."""
        tracker._parts[type(self)] = self
        return self


class LazyPart(Part):
    """A part that the tracker does not make itself. It is made, without arguments, at first use."""

    @classmethod
    def of(cls: type[_Part], tracker: Any) -> _Part:
        return cls.find(tracker) or cls().add_to(tracker)
