"""Flattens what a user passes into one dict of named values."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any, Collection, Dict, Iterable

from stepsignal.arrays.holders import HOLDERS, is_array_or_scalar
from stepsignal.support import limits
from stepsignal.support.records import fields_by_name

Values = Dict[str, Any]

RESERVED = frozenset({"step", "epoch", "phase", "time"})
# Rollback and Averages report under the first two. The log of transformers has the third.
_PREFIXES_OF_LOGS = ("rollback/", "epoch/", "learning_rate")


def is_log(names: Iterable[str]) -> bool:
    """Return whether a report with these names describes training itself, and is not a score."""
    return any(name.startswith(_PREFIXES_OF_LOGS) for name in names)


def names_of_losses(names: Collection[str]) -> list[str]:
    """Return "loss" if that is among the names, and otherwise those that end in "/loss"."""
    return ["loss"] if "loss" in names else [name for name in names if name.endswith("/loss")]


def as_test_results(values: Mapping[str, Any]) -> Values:
    """Name each value ``test/<name>``, without a leading ``eval/`` unless two would then clash."""
    short = {
        name[5:] if name.startswith(("test/", "eval/")) else name: value
        for name, value in values.items()
    }
    unique = short if len(short) == len(values) else values
    return {f"test/{name}": value for name, value in unique.items()}


def flatten(*mappings: Any) -> Values:
    """Merge mappings into one new dict, joining nested names by a slash.

    A value of None is left out, unless its name is ``loss``.
    """
    flat: Values = {}
    for given in mappings:
        mapping = as_mapping(given)
        if mapping is None:
            raise TypeError(
                f"values need names, got a bare {type(given).__name__}; "
                "pass a mapping such as {'loss': loss}"
            )
        _flatten_into(flat, mapping, "")
    return flat


def _flatten_into(flat: Values, mapping: Mapping[Any, Any], prefix: str, depth: int = 0) -> None:
    if depth > limits.DEPTH:
        raise ValueError(
            f"cannot record {prefix[:60] + '...'!r}: it is {limits.TOO_DEEP}, or holds itself; "
            "record its parts"
        )
    for key, value in mapping.items():
        name = prefix + (key if type(key) is str and key else _as_name(key))
        inner = None if type(value) in HOLDERS else as_mapping(value)
        if inner is not None:
            _flatten_into(flat, inner, name + "/", depth + 1)
        elif value is None and name != "loss":
            continue
        elif name in flat:
            raise ValueError(f"the name {name!r} is given twice; rename one of the two")
        else:
            flat[name] = value


def _as_name(key: Any) -> str:
    if isinstance(key, str) and key:
        return str.__str__(key)
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return str(int(key))
    raise TypeError(f"a value's name must be a non-empty string or an integer, got {key!r}")


def as_mapping(value: Any, depth: int = 0) -> Mapping[Any, Any] | None:
    """Return the parts of a mapping, a named tuple, a dataclass or a list of those, by name.

    Return None for any other value.
    """
    kind = type(value)
    if kind is dict or isinstance(value, Mapping):
        return value  # type: ignore[no-any-return]
    if is_array_or_scalar(kind):
        return None
    fields = fields_by_name(value)
    if fields is not None:
        return fields
    is_list = isinstance(value, (list, tuple)) and value and depth < limits.DEPTH
    if is_list and as_mapping(value[0], depth + 1) is not None:
        return dict(enumerate(value))
    return None


def is_plain_name(key: Any) -> bool:
    return isinstance(key, str) and key != "" and key not in RESERVED


def refuse_reserved(names: Iterable[str]) -> None:
    for name in sorted(RESERVED.intersection(names)):
        raise ValueError(
            f"the name {name!r} is reserved, because every row has its own; "
            f"use another, such as 'my_{name}'"
        )
