"""Helpers for the monitors that read a recorded name."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from stepsignal.rows.window import Window


def checked_names(owner: object, names: Iterable[Any]) -> tuple[str, ...]:
    for name in names:
        if not isinstance(name, str) or not name:
            raise TypeError(
                f"{type(owner).__name__} takes names, one to an argument, such as 'loss'; "
                f"got {name!r}"
            )
    return tuple(dict.fromkeys(names))


def numbers_of(owner: object, window: Window, name: str) -> Any:
    """Return the values of ``name`` as a flat array. Raise unless each is one real number."""
    array = window[name]
    is_real = array.dtype.kind in "biuf" or {int, float, bool}.issuperset(map(type, array.flat))
    if not is_real or array.size != len(array):
        raise TypeError(
            f"{type(owner).__name__} needs one real number in {name!r}, got {array[-1]!r}"
        )
    return array.ravel()


def spread(window: Window, name: str, values: Sequence[Any], absent: Any = None) -> Sequence[Any]:
    """Return one value per row: ``values`` for the rows that have ``name``, else ``absent``."""
    if len(values) == len(window):
        return values
    remaining = iter(list(values))
    return [next(remaining) if name in row else absent for row in window.rows()]
