"""Saves and loads the states of a tracker's callbacks and triggers.

They are matched by a *key*, which is mostly the name of the class, so that a script may add or
remove a callback between two starts.
"""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Any, Iterable, Mapping

from stepsignal.core.calls import Call
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.monitor import Monitor
from stepsignal.core.protocols import label_of
from stepsignal.core.trigger import Every
from stepsignal.layers.protocols import FollowsWeights, may_be_added_later
from stepsignal.support.errors import raise_first
from stepsignal.support.json_safe import decode, encode, encode_scalars
from stepsignal.support.part import Part

#: Stands for the state of a callback or a trigger that a load is to leave as it is.
_UNTOUCHED = object()


class CallbackStates(Part):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def save(self) -> dict[str, dict[str, Any]]:
        """Return the entries "callbacks" and "triggers" of a tracker's state."""
        saved: dict[str, dict[str, Any]] = {"callbacks": {}, "triggers": {}}
        for group, owners in self._owners().items():
            for key, owner in owners.items():
                try:
                    saved[group][key] = encode(owner.state_dict(), f"the state_dict of {key}")
                except Exception as error:
                    raise_first(self._dispatcher.policy.handle(owner, "state_dict", error))
        return saved

    def load(self, saved: Mapping[str, Any]) -> None:
        """Load those that a tracker's state has, and warn of any that have come or gone."""
        gone, new = [], []
        for group, owners in self._owners().items():
            gone += [key for key in saved[group] if key not in owners]
            for key, owner in owners.items():
                if saved[group].get(key, _UNTOUCHED) is not _UNTOUCHED:
                    self._load_one(owner, saved[group][key])
                elif key not in saved[group] and not may_be_added_later(owner):
                    new.append(key)
        if gone or new:
            warnings.warn(
                "the callbacks have changed since this state was saved: "
                f"no longer here: {gone}; starting afresh: {new}",
                stacklevel=4,
            )

    def _load_one(self, owner: Any, state: Any) -> None:
        try:
            owner.load_state_dict(decode(state))
        except Exception as error:
            raise_first(self._dispatcher.policy.handle(owner, "load_state_dict", error))

    def for_branch(self, parent: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """Return the entries with which `load` takes only a parent's monitors and counts."""
        return {
            group: {
                key: parent[group].get(key, _UNTOUCHED) if _is_inherited(owner) else _UNTOUCHED
                for key, owner in owners.items()
            }
            for group, owners in self._owners().items()
        }

    def roll_back_to(self, saved: Mapping[str, Any]) -> None:
        """Tell the triggers and monitors that the weights are those of this state's snapshot."""
        for key, trigger in _by_key(self._dispatcher.triggers).items():
            if isinstance(trigger, FollowsWeights):
                trigger.follow_weights(decode(saved["triggers"].get(key)))
        for key, callback in _by_key(self._dispatcher.callbacks).items():
            if isinstance(callback, Monitor) and callback.rolls_back and key in saved["callbacks"]:
                callback.load_state_dict(decode(saved["callbacks"][key]))

    def save_calls(self, calls: Iterable[Call]) -> list[list[Any]]:
        """Return each call as its callback's key, its stage, and the row that fired it, if any."""
        keys = list(_by_key(self._dispatcher.callbacks))
        return [
            [keys[call.owner], call.stage, call.argument and encode_scalars(call.argument)]
            for call in calls
        ]

    def load_calls(self, saved: Iterable[list[Any]]) -> list[Call]:
        """Return the calls of `save_calls` whose callbacks are still here."""
        indices = {key: index for index, key in enumerate(_by_key(self._dispatcher.callbacks))}
        return [
            Call(indices[key], stage, decode(row))
            for key, stage, row in saved
            if key in indices and stage in ("on_trigger", "on_step_end", "on_epoch_end")
        ]

    def _owners(self) -> dict[str, dict[str, Any]]:
        callbacks, triggers = self._dispatcher.callbacks, self._dispatcher.triggers
        return {"callbacks": _by_key(callbacks), "triggers": _by_key(triggers)}


def _is_inherited(owner: object) -> bool:
    """Return whether its state follows the weights and the data, so that a branch continues it."""
    return isinstance(owner, Monitor) or (isinstance(owner, Every) and owner.of is not None)


def _by_key(owners: Iterable[object]) -> dict[str, Any]:
    """Return the owners by their keys. The second of one class is ``<name> #2``, and so on."""
    seen: Counter[str] = Counter()
    keyed = {}
    for owner in owners:
        label = label_of(owner)
        seen[label] += 1
        keyed[label if seen[label] == 1 else f"{label} #{seen[label]}"] = owner
    return keyed
