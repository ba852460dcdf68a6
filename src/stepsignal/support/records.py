"""Named tuples and dataclasses, which users give in place of a mapping."""

from __future__ import annotations

from typing import Any


def fields_by_name(value: Any, *unset: Any) -> dict[str, Any] | None:
    """Return the fields of a named tuple or a dataclass, or None for any other type.

    ``unset`` is the default for a field without a value, as in ``getattr``.
    """
    kind = type(value)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return dict(zip(value._fields, value))  # type: ignore[attr-defined]
    if hasattr(kind, "__dataclass_fields__"):
        from dataclasses import fields  # slow to import, and loaded by now

        return {field.name: getattr(value, field.name, *unset) for field in fields(value)}
    return None
