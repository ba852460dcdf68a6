"""Checks users' arguments, with errors that name the argument and its value."""

from __future__ import annotations

import contextlib
import inspect
import math
import numbers
import operator
from types import MethodType
from typing import Any, Callable, Sequence, cast


def whole_number(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    return number


def optional_whole_number(name: str, value: Any, minimum: int) -> int | None:
    return None if value is None else whole_number(name, value, minimum)


def finite_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value!r}")
    return float(value)


def positive_number(name: str, value: Any) -> float:
    number = finite_number(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be above 0, got {value!r}")
    return number


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return str(value)


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {value!r}")


def instance(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be an instance of {kind.__name__}, got {value!r}")


def non_negative_number(name: str, value: Any) -> float:
    number = finite_number(name, value)
    if number < 0:
        raise ValueError(f"{name} must be at least 0, got {value!r}")
    return number


def overrides(instance: object, base: type, name: str) -> bool:
    """Return whether an object's method ``name`` differs from that of ``base``."""
    return getattr(getattr(instance, name), "__func__", None) is not getattr(base, name)


def depth_of(instance: object, name: str) -> int:
    """Return where a method is defined: 0 on the object, 1 in its class, and more in the bases.

    One that the object only forwards to another comes after all of those.
    """
    places = [getattr(instance, "__dict__", {}), *map(vars, type(instance).__mro__)]
    return next((depth for depth, place in enumerate(places) if name in place), len(places))


def length_or_none(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except (TypeError, NotImplementedError):  # a DataLoader has __len__ even if its data has none
        return None


def with_optional_argument(name: str, given: Any, argument: object) -> Callable[[], object]:
    """Return ``given`` as a function of no arguments, passing it ``argument`` if it needs one.

    The results for equal functions compare equal.
    """
    function(name, given)
    try:
        parameters = inspect.signature(given)
    except ValueError:  # a function written in C may have no signature
        return cast(Callable[[], object], given)
    for arguments in ((), (argument,)):
        with contextlib.suppress(TypeError):
            parameters.bind(*arguments)
            return MethodType(given, argument) if arguments else given
    raise TypeError(f"{name} must take the tracker or nothing, but {given!r} takes {parameters}")
