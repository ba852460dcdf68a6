"""The saved state of callbacks and triggers: JSON-safe, versioned, and matched by name."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any, Iterable

import numpy as np

from stepsignal.core import checks
from stepsignal.core.dispatch import Dispatcher

VERSION = 1
_COUNTERS = ("step", "epoch", "batch")
_FLOAT_TAG = "__float__"


def save(dispatcher: Dispatcher, **counters: int) -> dict[str, Any]:
    state: dict[str, Any] = {"version": VERSION, **counters}
    for group, owners in _owners(dispatcher).items():
        state[group] = {key: encode(owner.state_dict(), key) for key, owner in owners.items()}
    return state


def read_counters(state: Any) -> list[int]:
    """Check a state before anything is changed, and return its step, epoch and batch."""
    expected = ("version", *_COUNTERS, "callbacks", "triggers")
    if isinstance(state, Mapping) and state.get("version", VERSION) != VERSION:
        raise ValueError(
            f"this state has version {state['version']!r}, and this stepsignal reads "
            f"version {VERSION}; upgrade stepsignal"
        )
    if not isinstance(state, Mapping) or any(key not in state for key in expected):
        got = f"the keys {list(state)}" if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(f"expected what Tracker.state_dict() returns, got {got}")
    return [checks.whole_number(f"the saved {name}", state[name], 0) for name in _COUNTERS]


def load(dispatcher: Dispatcher, state: Mapping[str, Any]) -> None:
    unused, fresh = [], []
    for group, owners in _owners(dispatcher).items():
        saved = state[group]
        unused += [key for key in saved if key not in owners]
        for key, owner in owners.items():
            if key in saved:
                owner.load_state_dict(decode(saved[key]))
            else:
                fresh.append(key)
    if unused or fresh:
        warnings.warn(
            "the callbacks have changed since this state was saved: "
            f"no longer here: {unused}; starting afresh: {fresh}",
            stacklevel=3,
        )


def _owners(dispatcher: Dispatcher) -> dict[str, dict[str, Any]]:
    return {
        "callbacks": _numbered((one._label(), one) for one in dispatcher.callbacks),
        "triggers": _numbered((one._state_key(), one) for one in dispatcher.triggers),
    }


def _numbered(labelled: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    seen: Counter[str] = Counter()
    keyed = {}
    for label, owner in labelled:
        seen[label] += 1
        keyed[label if seen[label] == 1 else f"{label} #{seen[label]}"] = owner
    return keyed


def encode(value: Any, owner: str) -> Any:
    if isinstance(value, (np.generic, np.ndarray)):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT_TAG: repr(value)}
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [encode(item, owner) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: encode(item, owner) for key, item in value.items()}
    raise TypeError(
        f"the state_dict of {owner} holds {value!r}; "
        "use numbers, strings, lists, and dicts with string keys"
    )


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if list(value) == [_FLOAT_TAG]:
        return float(value[_FLOAT_TAG])
    return {key: decode(item) for key, item in value.items()}
