"""Tracker state version 1: JSON-safe, and matched by name. See docs/formats.md."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any, Iterable

from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.listeners import Call
from stepsignal.core.monitor import Monitor
from stepsignal.core.protocols import FollowsWeights, HasNoPast, label_of
from stepsignal.core.trigger import Every
from stepsignal.support import checks
from stepsignal.support.config import as_config, differences, without_data
from stepsignal.support.errors import logger, raise_first
from stepsignal.support.json_safe import decode, encode, encode_scalars, update_in_place

VERSION = 1
_COUNTERS = ("step", "epoch", "batch")
_OPTIONAL = (
    "run_id",
    "inherits",
    "pass_size",
    "ranks",
    "earlier_passes",
    "bare_passes",
    "stages",
    "declares_safe_points",
    "validated_in",
)


class LoopState:
    """Tells a key of ``tracker.state`` that the run has dropped from one that is new."""

    def __init__(self) -> None:
        self._first_keys: set[str] = set()

    def note_start(self, state: dict[str, Any]) -> None:
        self._first_keys.update(state)

    def save(self, state: dict[str, Any]) -> dict[str, Any]:
        encoded = encode(state, "tracker.state")
        return {"state": encoded, "dropped": sorted(self._first_keys - state.keys(), key=str)}

    def load(self, state: dict[str, Any], saved: Mapping[str, Any]) -> None:
        for key in saved.get("dropped", ()):
            self._first_keys.add(key)
            state.pop(key, None)
        update_in_place(state, decode(saved.get("state", {})))


class Config:
    """Logs how a resumed run's settings differ, once both its own and the saved are known."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._loaded: dict[str, Any] = {}
        self._is_users = False

    def set(self, given: Any) -> None:
        self.values, self._is_users = as_config(given), given is not None
        self._compare()

    def of_script(self) -> dict[str, Any]:
        """Return the config that the script has given. What a trainer has offered is left out."""
        return as_config(self.values) if self._is_users else {}

    def offer(self, settings: Mapping[str, Any], may_have_drifted: bool) -> None:
        if self._is_users:
            return
        if may_have_drifted and (self.values or self._loaded):
            self.values = self.values or self._loaded
            return
        self.values = without_data(settings)
        self._compare()

    def save(self) -> dict[str, Any]:
        return as_config(self.values or self._loaded)

    def load(self, saved: dict[str, Any]) -> None:
        self._loaded = as_config(saved)  # release 0.2 masked less
        self._compare()

    def _compare(self) -> None:
        if self.values and self._loaded:
            changes, self._loaded = differences(self._loaded, self.save()), {}
            if changes:
                logger.warning("the run resumes with another config: %s", "; ".join(changes))


def save(dispatcher: Dispatcher, position: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    saved: dict[str, Any] = {"version": VERSION, **{name: position.pop(name) for name in _COUNTERS}}
    saved.update({name: position.pop(name) for name in _OPTIONAL})
    saved.update(own)
    saved = {name: value for name, value in saved.items() if name in _COUNTERS or value}
    owners = _owners(dispatcher)
    for group in owners:
        saved[group] = {}
        for key, owner in owners[group].items():
            try:
                saved[group][key] = encode(owner.state_dict(), f"the state_dict of {key}")
            except Exception as error:
                raise_first(dispatcher.policy.handle(owner, "state_dict", error))
    keys = list(owners["callbacks"])
    for name, calls in (("due", dispatcher.unfinished()), ("postponed", dispatcher.postponed)):
        position[name] = [
            [keys[place], stage, row and encode_scalars(row)] for place, stage, row in calls
        ]
    added = encode(position.pop("added"), "the step in progress")
    position.update({"added": added} if added else {})
    if any(position.values()):
        saved["midway"] = position
    return saved


def read_position(saved: Any) -> dict[str, Any]:
    """Check a state before anything is changed, and return what `RunState.position` gave."""
    expected = ("version", *_COUNTERS, "callbacks", "triggers")
    if isinstance(saved, Mapping) and saved.get("version", VERSION) != VERSION:
        raise ValueError(
            f"this state has version {saved['version']!r}, and this stepsignal reads "
            f"version {VERSION}; upgrade stepsignal"
        )
    if not isinstance(saved, Mapping) or any(key not in saved for key in expected):
        got = f"the keys {list(saved)}" if isinstance(saved, Mapping) else type(saved).__name__
        raise ValueError(f"expected what Tracker.state_dict() returns, got {got}")
    midway = saved.get("midway", {})
    return {
        **{name: checks.whole_number(f"the saved {name}", saved[name], 0) for name in _COUNTERS},
        **{name: saved.get(name) for name in _OPTIONAL},
        "in_epoch": midway.get("in_epoch", False),
        "repeats": midway.get("repeats", []),
        "added": decode(midway.get("added", {})),
    }


def load(dispatcher: Dispatcher, saved: Mapping[str, Any]) -> None:
    unused, fresh, owners = [], [], _owners(dispatcher)
    for group in owners:
        unused += [key for key in saved[group] if key not in owners[group]]
        for key, owner in owners[group].items():
            if key not in saved[group]:
                fresh += [] if isinstance(owner, HasNoPast) else [key]
                continue
            try:
                owner.load_state_dict(decode(saved[group][key]))
            except Exception as error:
                raise_first(dispatcher.policy.handle(owner, "load_state_dict", error))
    places = {key: place for place, key in enumerate(owners["callbacks"])}
    dispatcher.loaded_due, dispatcher.loaded_postponed = (
        [
            Call(places[key], stage, decode(row))
            for key, stage, row in saved.get("midway", {}).get(name, ())
            if key in places and stage in ("on_trigger", "on_step_end", "on_epoch_end")
        ]
        for name in ("due", "postponed")
    )
    if unused or fresh:
        warnings.warn(
            "the callbacks have changed since this state was saved: "
            f"no longer here: {unused}; starting afresh: {fresh}",
            stacklevel=3,
        )


def for_branch(dispatcher: Dispatcher, saved: Mapping[str, Any], run_id: str) -> dict[str, Any]:
    """Return the state with which a new run begins from another run's.

    It has that run's position, ``tracker.state`` and monitors. All else is as it is now.
    """
    own = save(dispatcher, {**read_position(saved), "added": {}, "repeats": [], "stages": None}, {})
    monitors = _by_key(dispatcher.callbacks).items()
    for key in (key for key, one in monitors if isinstance(one, Monitor)):
        own["callbacks"][key] = saved["callbacks"].get(key, own["callbacks"][key])
    counting = _by_key(dispatcher.triggers).items()
    for key in (key for key, one in counting if isinstance(one, Every) and one.of):
        own["triggers"][key] = saved["triggers"].get(key, own["triggers"][key])
    loop = {name: saved[name] for name in ("state", "dropped") if name in saved}
    return {**own, **loop, "run_id": run_id, "inherits": False}


def follow_weights(dispatcher: Dispatcher, saved: Mapping[str, Any]) -> None:
    for key, trigger in _by_key(dispatcher.triggers).items():
        if isinstance(trigger, FollowsWeights):
            trigger.follow_weights(decode(saved["triggers"].get(key)))
    for key, callback in _by_key(dispatcher.callbacks).items():
        if isinstance(callback, Monitor) and callback.rolls_back and key in saved["callbacks"]:
            callback.load_state_dict(decode(saved["callbacks"][key]))


def _owners(dispatcher: Dispatcher) -> dict[str, dict[str, Any]]:
    return {"callbacks": _by_key(dispatcher.callbacks), "triggers": _by_key(dispatcher.triggers)}


def _by_key(owners: Iterable[object]) -> dict[str, Any]:
    seen: Counter[str] = Counter()
    keyed = {}
    for owner in owners:
        label = label_of(owner)
        seen[label] += 1
        keyed[label if seen[label] == 1 else f"{label} #{seen[label]}"] = owner
    return keyed
