"""A run's settings, as JSON-safe data without secrets."""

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

_ADDRESS = r" at 0x[0-9a-fA-F]+"  # another in each process
_MOST_ARRAY_ITEMS = 100
_LONGEST_SETTING = 5000


def as_config(given: Any) -> dict[str, Any]:
    if given is None:
        return {}
    if _fields_of(given) is None:
        raise TypeError(
            "config must be a mapping, an argparse.Namespace or a dataclass instance, "
            f"got a {type(given).__name__}"  # its text might be a secret
        )
    return dict(_copy(given, "config", False, (), count()))


def without_data(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are short enough to be settings. Nobody has asked for them, so it never raises."""
    config, room = {}, limits.CONFIG_VALUES  # in characters, of which each value has some
    for key, value in settings.items():
        with suppress(Exception):
            copied = as_config({key: value})
            length = len(repr(copied))
            if length <= min(room, _LONGEST_SETTING):
                config.update(copied)
                room -= length
    return config


def _copy(value: Any, where: str, hides: bool, outer: tuple[int, ...], seen: Iterator[int]) -> Any:
    if len(outer) > limits.DEPTH or next(seen) > limits.CONFIG_VALUES:
        raise ValueError(
            f"{where} is past the limit of {limits.DEPTH} levels and "
            f"{limits.CONFIG_VALUES:,} values; leave data out of the config"
        )
    if id(value) in outer:
        return "<holds itself>"
    if isinstance(value, (np.generic, np.ndarray)) and value.size <= _MOST_ARRAY_ITEMS:
        value = value.tolist()
    outer, fields = (*outer, id(value)), _fields_of(value)
    if fields is not None:
        copied: dict[str, Any] = {}
        for key, one in fields.items():
            name = masked(_as_text(key))
            if name in copied and name != _as_text(key):  # two URLs that differ in a secret
                name = f"{name} ({len(copied)})"
            copied[name] = _copy(one, f"{where}.{name}", hides or is_secret(name), outer, seen)
        return copied
    if isinstance(value, (Sequence, Set)) and not isinstance(value, (str, bytes, bytearray, range)):
        if isinstance(value, Set):
            return sorted((_copy(item, where, hides, outer, seen) for item in value), key=repr)
        return [
            _copy(item, where, hides or is_secret_option(previous), outer, seen)
            for previous, item in zip(chain([None], value), value)
        ]
    return _copy_scalar(value, where, hides)


def _copy_scalar(value: Any, where: str, hides: bool) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if abs(value) > limits.LARGEST_INTEGER:
            raise ValueError(f"{where} is {limits.TOO_MANY_DIGITS}")
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    return MASK if hides else masked(_as_text(value))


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
    """Nested keys are joined by a dot."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            flat.update({f"{key}.{inner}": one for inner, one in flat_config(value).items()})
        else:
            flat[key] = value
    return flat


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    both = flat_config(before), flat_config(now)
    return [
        "{!r} from {} to {}".format(
            key, *(repr(one[key]) if key in one else "none" for one in both)
        )
        for key in {**both[0], **both[1]}
        if both[0].get(key, ...) != both[1].get(key, ...)
    ]
