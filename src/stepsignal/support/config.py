"""Turns a run's settings into JSON-safe data without secrets."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from itertools import chain, count
from types import SimpleNamespace
from typing import Any, Iterator

import numpy as np

from stepsignal.support import limits
from stepsignal.support.masking import MASK, is_secret_option, masked, masked_fields
from stepsignal.support.records import fields_by_name
from stepsignal.support.words import is_secret

_ADDRESS = r" at 0x[0-9a-fA-F]+"  # an object's address, which differs in each process
_MOST_ARRAY_ITEMS = 100
_LONGEST_SETTING = 5000


def as_config(given: Any) -> dict[str, Any]:
    """Return a JSON-safe copy of a user's config, with its secrets masked."""
    if given is None:
        return {}
    if _fields_of(given) is None:
        raise TypeError(
            "config must be a mapping, an argparse.Namespace or a dataclass instance, "
            f"got a {type(given).__name__}"  # its text might be a secret
        )
    return dict(_copy(given, "config", False, (), count()))


def short_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that are short enough to be settings, copied as by `as_config`.

    The user has not asked for them to be stored, so an entry that cannot be copied is left out.
    """
    config = {}
    room = limits.CONFIG_VALUES  # in characters, which also bounds the number of values
    for key, value in settings.items():
        with suppress(Exception):
            copied = as_config({key: value})
            length = len(repr(copied))
            if length <= min(room, _LONGEST_SETTING):
                config.update(copied)
                room -= length
    return config


def _copy(
    value: Any, where: str, is_masked: bool, parent_ids: tuple[int, ...], counter: Iterator[int]
) -> Any:
    """Copy one value of a config.

    Args:
        where: The value's dotted name, for errors.
        is_masked: Whether the value lies under a secret name.
        parent_ids: The ids of the containers around the value, to detect a cycle.
        counter: Counts the values of the whole config.
    """
    if len(parent_ids) > limits.DEPTH or next(counter) > limits.CONFIG_VALUES:
        raise ValueError(
            f"{where} is past the limit of {limits.DEPTH} levels and "
            f"{limits.CONFIG_VALUES:,} values; leave data out of the config"
        )
    if id(value) in parent_ids:
        return "<holds itself>"
    if isinstance(value, (np.generic, np.ndarray)) and value.size <= _MOST_ARRAY_ITEMS:
        value = value.tolist()
    parent_ids = (*parent_ids, id(value))
    fields = _fields_of(value)
    if fields is not None:
        copied: dict[str, Any] = {}
        for key, item in fields.items():
            name = masked(_as_text(key))
            if name in copied and name != _as_text(key):  # two URLs that differ in a secret
                name = f"{name} ({len(copied)})"
            copied[name] = _copy(
                item, f"{where}.{name}", is_masked or is_secret(name), parent_ids, counter
            )
        return copied
    if isinstance(value, (Sequence, Set)) and not isinstance(value, (str, bytes, bytearray, range)):
        if isinstance(value, Set):
            return sorted(
                (_copy(item, where, is_masked, parent_ids, counter) for item in value), key=repr
            )
        return [
            _copy(item, where, is_masked or is_secret_option(previous), parent_ids, counter)
            for previous, item in zip(chain([None], value), value)
        ]
    return _copy_scalar(value, where, is_masked)


def _copy_scalar(value: Any, where: str, is_masked: bool) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if abs(value) > limits.LARGEST_INTEGER:
            raise ValueError(f"{where} is {limits.TOO_MANY_DIGITS}")
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    return MASK if is_masked else masked(_as_text(value))


def without_addresses(text: str) -> str:
    return re.sub(_ADDRESS, "", text)


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return str.__str__(value)
    return masked_fields(without_addresses(str(value)))


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    fields = fields_by_name(value, None)
    if fields is not None:
        return fields
    is_namespace = any(base.__name__ == "Namespace" for base in type(value).__mro__)
    return vars(value) if is_namespace or isinstance(value, SimpleNamespace) else None


def flat_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config without nesting, with nested keys joined by a dot."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            flat.update({f"{key}.{inner}": item for inner, item in flat_config(value).items()})
        else:
            flat[key] = value
    return flat


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return a phrase for each setting that differs between two configs."""
    old, new = flat_config(before), flat_config(now)
    return [
        f"{key!r} from {_shown_value(old, key)} to {_shown_value(new, key)}"
        for key in {**old, **new}
        if old.get(key, ...) != new.get(key, ...)
    ]


def _shown_value(config: Mapping[str, Any], key: str) -> str:
    return repr(config[key]) if key in config else "none"
