"""Makes an optimizer and its saved state fit each other, when their parameter groups differ.

PyTorch knows the weights in an optimizer's state only by their order. So a snapshot also has a
**layout** of each optimizer: the names of the weights in each group, how many groups the script
began with, and which weights it has frozen or unfrozen since. From that, a load adds the groups
that came during the run, and gives each weight its own running state, even in another group.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any, Iterable, Mapping, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from stepsignal.adapters.torch import internals
from stepsignal.adapters.torch.gradients import before_each_update
from stepsignal.adapters.torch.settings import RATES_IN_GROUPS

#: The keys of a group that list its weights. All others are settings or running state.
MEMBERS = ("params", "param_names")
_REMEDY = "add that group in a function that you pass to Resume as before_load"


class _Start:
    """An optimizer as the script has made it. This keeps neither it nor its weights alive."""

    def __init__(self, optimizer: Any) -> None:
        self.trains = [[one.requires_grad for one in weights] for weights in _weights(optimizer)]
        self.settings = [_plain_values(group) for group in optimizer.param_groups]
        #: The ids of the weights in rebuilt groups, which the script may yet try to add itself.
        self.rebuilt: set[int] = set()


#: A start outlives the controls, since a later stage of the script has new ones.
_STARTS: Any = WeakIdKeyDictionary()


def _start_of(optimizer: Any) -> _Start:
    start: _Start = _STARTS.get(optimizer) or _Start(optimizer)
    _STARTS[optimizer] = start
    return start


def first_count(optimizer: Any) -> int:
    """Return how many groups the optimizer had when this was first called for it."""
    return len(_start_of(optimizer).trains)


def layout_of(optimizer: Any, weights: Mapping[str, Any], steered: set[str]) -> dict[str, Any]:
    """Return the optimizer's layout. A weight that is not among ``weights`` has the name None.

    Some optimizers keep running state among a group's settings. Those keys are told by having
    changed, though they are not among the ``steered`` ones that a schedule or a decay changes.
    """
    names = {id(weights[name]): name for name in reversed(list(weights))}
    start, groups = _start_of(optimizer), _weights(optimizer)
    at_start = {
        id(weight): trains
        for group, flags in zip(groups, start.trains)
        for weight, trains in zip(group, flags)
    }
    changed = {
        key
        for group, first in zip(optimizer.param_groups, start.settings)
        for key, value in _plain_values(group).items()
        if value != first.get(key)
    }
    return {
        "class": type(optimizer).__name__,
        "running_keys": sorted(changed - steered),
        "first_count": len(start.trains),
        "names": [[names.get(id(weight)) for weight in group] for group in groups],
        "requires_grad": {
            names[id(weight)]: weight.requires_grad
            for group in groups
            for weight in group
            if id(weight) in names and weight.requires_grad != at_start.get(id(weight))
        },
    }


class SavedOptimizer:
    """An optimizer's saved state and layout, beside the optimizer that is to load them.

    Args:
        what: How an error names the saved optimizer.
        layout: None for a snapshot of an earlier release, whose weights are known by their order.
        weights: The script's weights by name.
    """

    def __init__(
        self, what: str, optimizer: Any, state: Any, layout: Any, weights: Mapping[str, Any]
    ) -> None:
        self._what, self._optimizer, self._state = what, optimizer, state
        states = _optimizer_states(state)
        self._groups = states[0]["param_groups"] if states else []
        if layout is None:
            names = [[None] * len(group["params"]) for group in self._groups]
            layout = {"first_count": 0, "names": names, "requires_grad": {}}
        self.running_keys: Sequence[str] = layout.get("running_keys", ())
        self._class = layout.get("class")
        self._first_count: int = layout["first_count"]
        #: The script's weight for each saved one, or None where the name does not tell.
        self._weights = [[weights.get(name) for name in group] for group in layout["names"]]
        changed = layout["requires_grad"]
        self._requires_grad = [(weights[key], changed[key]) for key in changed if key in weights]

    def rebuild(self, handles: Iterable[Any], schedulers: Sequence[Any]) -> None:
        """Add the groups that the saved run had added, and freeze and unfreeze as it had.

        ``handles`` are the objects on which the script may call ``add_param_group``.
        """
        optimizer = self._optimizer
        missing = self._missing_groups()
        for index, weights in missing.items():
            saved = self._groups[index] if len(self._groups) == len(self._weights) else {}
            group = {key: _on_device(saved[key], optimizer, key) for key in saved}
            if len(weights) != len(self._weights[index]) and "param_names" in group:
                group["param_names"] = [""] * len(weights)
            optimizer.add_param_group({**group, "params": weights})
        for weight, trains in self._requires_grad:
            weight.requires_grad = trains
        start = _start_of(optimizer)
        if self._first_count and self.is_same_layout():
            del start.trains[self._first_count :]  # a trainer's checkpoint may have added them
        added = [one for group in _weights(optimizer)[len(start.trains) :] for one in group]
        start.rebuilt = set(map(id, added))
        for handle in (optimizer, *handles) if added else ():
            vars(handle)["add_param_group"] = _AddingOnce(handle, optimizer, schedulers)

    def _missing_groups(self) -> dict[int, list[Any]]:
        """Return, by their saved index, the weights of the added groups that the script lacks."""
        own = _weights(self._optimizer)
        present = {id(weight) for group in own for weight in group}
        missing = {}
        for index, group in list(enumerate(self._weights))[self._first_count :]:
            is_known = all(weight is not None for weight in group)
            if not is_known and index >= len(own):
                raise ValueError(
                    f"{self._what} has {len(self._weights)} parameter groups, and the script's has "
                    f"{len(own)}. Group {index} cannot be rebuilt, since the snapshot does not "
                    f"name its weights or the model lacks them; {_REMEDY}"
                )
            lacking = [weight for weight in group if id(weight) not in present]
            if is_known and (lacking or (not group and index >= len(own))):
                missing[index] = lacking
        return missing

    def _sources(self) -> list[list[tuple[int, int] | None]]:
        """Return, for each of the optimizer's weights, its group and place in the saved state."""
        places = {
            (index, place): weight
            for index, group in enumerate(self._weights)
            for place, weight in enumerate(group)
        }
        by_id = {id(weight): key for key, weight in places.items() if weight is not None}
        unnamed = {key: key for key, weight in places.items() if weight is None}
        return [
            [by_id.get(id(one), unnamed.get((index, place))) for place, one in enumerate(group)]
            for index, group in enumerate(_weights(self._optimizer))
        ]

    def is_same_layout(self) -> bool:
        """Return whether each group has the same weights as it had, in any order."""
        return list(map(set, self._sources())) == [
            {(index, place) for place in range(len(group))}
            for index, group in enumerate(self._weights)
        ]

    def check_same_layout(self) -> None:
        """Raise unless each group has the weights that it had when it was saved."""
        if self._weights and not self.is_same_layout():
            saved, own = (list(map(len, one)) for one in (self._weights, _weights(self._optimizer)))
            raise ValueError(
                f"{self._what} trains other weights than the script's. Its parameter groups have "
                f"{saved} weights, and the script's have {own}; make the optimizer as the saved "
                "run did, or branch off with start_from"
            )

    def _is_of_other_kind(self) -> bool:
        """Return whether the state is of no use to the script's optimizer, as Adam's is to SGD."""
        lacking = set(getattr(self._optimizer, "defaults", ())).difference(*self._groups)
        return bool(lacking) and self._class not in (None, type(self._optimizer).__name__)

    def fitted_state(self) -> Any:
        """Return the state in the optimizer's own layout. A weight that it lacks starts afresh."""
        for state in _optimizer_states(self._state) if self._is_of_other_kind() else ():
            state["state"], kept = {}, {*self._optimizer.param_groups[0], *RATES_IN_GROUPS}
            for group in state["param_groups"]:
                for key in group.keys() - kept:
                    del group[key]
        sources, sizes = self._sources(), list(map(len, self._weights))
        if sources != [[(index, n) for n in range(size)] for index, size in enumerate(sizes)]:
            for state in _optimizer_states(self._state):
                if [len(group["params"]) for group in state["param_groups"]] == sizes:
                    _rearrange(state, sources, self._optimizer.param_groups)
        return self._state


def _rearrange(state: Any, sources: Sequence[Any], own_groups: Sequence[Any]) -> None:
    """Renumber a saved state in place, so that each of ``own_groups`` has its weights' state."""
    saved_groups, saved = state["param_groups"], state["state"]
    state["state"] = {key: value for key, value in saved.items() if not isinstance(key, int)}
    state["param_groups"], count = [], 0
    for own, places in zip(own_groups, sources):
        for number, place in enumerate(places, count):
            old_number = place and saved_groups[place[0]]["params"][place[1]]
            if place and old_number in saved:
                state["state"][number] = saved[old_number]
        source = next((saved_groups[place[0]] for place in places if place), own)
        group = {key: source[key] for key in source if key not in MEMBERS}
        state["param_groups"].append({**group, "params": [*range(count, count + len(places))]})
        count += len(places)


class _AddingOnce:
    """Stands in for ``add_param_group``, and leaves out a group that a load has already added.

    A resume in mid-epoch runs the code at that epoch's start again, and that may add the group.
    """

    def __init__(self, handle: Any, optimizer: Any, schedulers: Sequence[Any]) -> None:
        self._handle, self._optimizer = weakref.ref(handle), weakref.ref(optimizer)
        self._schedulers = list(map(weakref.ref, schedulers))

    def __call__(self, param_group: dict[str, Any]) -> None:
        handle, optimizer = self._handle(), self._optimizer()
        given, rebuilt = param_group["params"], _start_of(optimizer).rebuilt
        if not (torch.is_tensor(given) or isinstance(given, set)):
            given = param_group["params"] = list(given)
        entries = [given] if torch.is_tensor(given) else given
        ids = {id(entry[1] if isinstance(entry, tuple) else entry) for entry in entries}
        if rebuilt and ids <= rebuilt:
            rebuilt -= ids
            with suppress(AttributeError):  # some wrappers of an optimizer take no hooks
                before_each_update(optimizer, self._trim_schedulers)
        else:
            type(handle).add_param_group(handle, param_group)  # type: ignore[union-attr]

    def _trim_schedulers(self) -> None:
        """Drop the entries that the script has given its schedulers again, with the group."""
        schedulers, self._schedulers = self._schedulers, []
        for scheduler in filter(None, (reference() for reference in schedulers)):
            for values in lists_by_group(scheduler).values():
                del values[len(scheduler.optimizer.param_groups) :]


def lists_by_group(scheduler: Any) -> dict[str, list[Any]]:
    """Return the scheduler's lists that have an entry for each parameter group."""
    found = {name: vars(scheduler).get(name) for name in internals.LISTS_BY_GROUP}
    return {name: values for name, values in found.items() if isinstance(values, list)}


def shared_functions(scheduler: Any) -> list[int]:
    """Return, for each of a ``LambdaLR``'s functions, the first group that has the same one."""
    functions = lists_by_group(scheduler).get("lr_lambdas", [])
    return [functions.index(function) for function in functions]


def extend_functions(what: str, scheduler: Any, shared: Sequence[int]) -> None:
    """Give a scheduler the functions of the added groups, from what `shared_functions` returned."""
    functions = lists_by_group(scheduler).get("lr_lambdas", [])
    for index in range(len(functions), len(shared)):
        if shared[index] == index:
            raise ValueError(
                f"{what} had a function of its own for parameter group {index}, which came during "
                f"the run, and a snapshot holds no code; {_REMEDY}, and give the scheduler its "
                "function there"
            )
        functions.append(functions[shared[index]])


def _optimizer_states(state: Any) -> list[Any]:
    """Return the parts of a state that have PyTorch's form. A wrapper's may have several."""
    if not isinstance(state, dict):
        return []
    is_one = isinstance(state.get("param_groups"), list) and isinstance(state.get("state"), dict)
    inner = (state[key] for key in state if not (is_one and key == "state"))
    return [state] * is_one + [one for value in inner for one in _optimizer_states(value)]


def _on_device(value: Any, optimizer: Any, key: str) -> Any:
    """Return a saved setting. One that is a tensor goes where the first group has its own."""
    like = optimizer.param_groups[0].get(key)
    return value.to(like.device) if torch.is_tensor(value) and torch.is_tensor(like) else value


def _plain_values(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if isinstance(value, (int, float))}


def _weights(optimizer: Any) -> list[list[Any]]:
    return [group["params"] for group in optimizer.param_groups]
