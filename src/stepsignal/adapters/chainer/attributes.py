"""Saves the state of the triggers, extensions and other objects that do not serialize their own.

Their state is whatever has changed since training began, in their attributes, their closures and
the objects that those hold. What has not changed is a setting, and is left to the restarted script.
"""

from __future__ import annotations

import json
import os
import sys
import zlib
from collections import abc, deque
from contextlib import suppress
from functools import partial, reduce
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, Container, Iterator, NamedTuple

import chainer
import numpy as np

from stepsignal.adapters.chainer import internals, weights
from stepsignal.adapters.chainer.encoding import decode, encode

MAIN_ITERATOR = "iterators/main"
_KEY = "stepsignal/attributes"
_FLAGS = "true", "false"
_STDLIB = os.path.dirname(os.__file__)
_FUNCTION_PARTS = "__defaults__", "__self__", "func", "args", "keywords"
#: A longer list of objects is taken for data, and a deeper path for a structure of no interest.
_MAX_OBJECTS, _MAX_DEPTH = 1000, 12


class _Leaf(NamedTuple):
    value: Any
    #: What `encode` has made of the value, or None if it could not. Its arrays are kept apart.
    text: str | None
    arrays: list[Any]

    def checksum(self) -> int:
        parts = [(self.text or "").encode(), *(array.tobytes() for array in self.arrays)]
        return reduce(lambda so_far, part: zlib.crc32(part, so_far), parts, 0)


class Attributes:
    """Saves and loads the attributes of a trainer's parts that have changed since `note_start`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        #: The parts whose attributes are watched, by name.
        self.owners: dict[str, Any] = {}
        #: What `load` could not restore, and for each whether it is a Python iterator of the data.
        self.lost: dict[str, bool] = {}
        self._parts: dict[str, Any] = {}
        self._start: dict[tuple[Any, ...], tuple[Any, int]] = {}

    def note_start(self) -> None:
        """Note the values that the script has given the parts. Call it before any load."""
        trainer = self._trainer
        iterators = internals.iterators(trainer.updater).items()
        self._parts = {
            "stop_trigger": trainer.stop_trigger,
            "updater": trainer.updater,
            **internals.extensions_and_triggers(trainer),
            **{f"iterators/{name}": iterator for name, iterator in iterators},
            **{f"links/{path}": link for path, link in weights.trained_links(trainer).items()},
        }
        self.owners = {name: one for name, one in self._parts.items() if _is_watched(name, one)}
        for name, optimizer in trainer.updater.get_all_optimizers().items():
            self.owners.update(weights.update_rules(optimizer, f"rules/{name}"))
        self._start = {path: (leaf.value, leaf.checksum()) for path, leaf in self._leaves()}

    def _leaves(self) -> Iterator[tuple[tuple[Any, ...], _Leaf]]:
        """Yield the path of each value that the owners hold, other than the trainer's own parts."""
        trainer, parts = self._trainer, self._parts.values()
        # In an iterator that serializes itself, only objects that it may have replaced are noted.
        iterators = [name for name in self.owners if name.startswith("iterators/")]
        trusted = {name for name in iterators if weights.state_of(self.owners[name])}
        datasets = [part.dataset for part in parts if getattr(part, "dataset", None) is not None]
        optimizers = trainer.updater.get_all_optimizers().values()
        arrays = filter(weights.is_array, weights.model_arrays(trainer).values())
        skipped = {id(one) for one in (trainer, *parts, *datasets, *optimizers, *arrays)}
        visited: set[int] = set()

        def walk(path: tuple[Any, ...], owner: Any) -> Iterator[tuple[tuple[Any, ...], _Leaf]]:
            visited.add(id(owner))
            for name, value in _members(owner).items():
                if id(value) in skipped or id(value) in visited:
                    continue
                if _is_log_of_script(path, owner, value):
                    continue
                if path[0] in trusted:
                    if hasattr(value, "__dict__") or isinstance(value, abc.Iterator):
                        yield (*path, name), _Leaf(value, None, [])
                    continue
                arrays: list[Any] = []
                try:
                    leaf = _Leaf(value, json.dumps(encode(value, arrays, skipped)), arrays)
                except (TypeError, RecursionError):
                    leaf = _Leaf(value, None, [])
                if leaf.text is None and _is_open(value) and len(path) < _MAX_DEPTH:
                    yield from walk((*path, name), value)
                else:
                    yield (*path, name), leaf

        for name, owner in self.owners.items():
            yield from walk((name,), owner)

    def settings_of(self, name: str) -> int:
        """Return a checksum of what an owner held as training began."""
        return sum(checksum for path, (_, checksum) in self._start.items() if path[0] == name)

    def save(self, found: dict[str, Any]) -> set[str]:
        """Add what has changed to ``found``, and return the names of its owners."""
        changes: list[Any] = []
        for path, leaf in self._leaves():
            value, checksum = self._start.get(path, (None, None))
            is_same_object = value is leaf.value
            is_cursor = path[0] == MAIN_ITERATOR and isinstance(leaf.value, abc.Iterator)
            if is_cursor and not weights.state_of(self.owners[MAIN_ITERATOR]):
                is_same_object = False  # it has moved, and no ``serialize`` will put it back
            if leaf.checksum() != checksum or not (leaf.text or is_same_object):
                for index, array in enumerate(leaf.arrays):
                    found[f"{_KEY}/{len(changes)}/{index}"] = array
                changes.append([path, is_same_object, leaf.text, len(leaf.arrays), is_cursor])
        text = json.dumps({"owners": [*self.owners], "changes": changes})
        found[_KEY] = np.frombuffer(text.encode(), np.uint8)
        return {path[0] for path, *_ in changes}

    def load(self, saved: Any, device: Any, left_out: Container[str]) -> None:
        """Restore the changes of all owners but ``left_out``. Device arrays go to ``device``."""
        self.lost = {}
        damaged: set[str] = set()
        changes = [*enumerate(saved_attributes(saved)["changes"])]
        # A flag may say that an object has been made, so it is left if its owner has lost one.
        for number, change in sorted(changes, key=lambda pair: pair[1][2] in _FLAGS):
            path, is_same_object, text, count, is_cursor = change
            is_wanted = path[0] in self.owners and path[0] not in left_out
            if not is_wanted or (text in _FLAGS and path[0] in damaged):
                continue
            arrays = [saved[f"{_KEY}/{number}/{index}"] for index in range(count)]
            try:
                owner = reduce(lambda one, name: _members(one)[name], path[:-1], self.owners)
                old = _members(owner).get(path[-1])
                if text is None and old is not self._start.get(tuple(path), (None,))[0]:
                    continue  # a ``serialize`` has made it anew
                refill = is_same_object and old is not None
                new = decode(json.loads(text), arrays, device, old, refill)
                if new is not old:
                    _assign(owner, path[-1], new)
            except (AttributeError, LookupError, TypeError):  # it has no text, or no place to go
                self.lost["/".join(map(str, path))] = is_cursor
                damaged.update(() if is_cursor else path[:1])


def saved_attributes(saved: Any) -> Any:
    """Return a file's "changes", and the names of the "owners" that were watched for them."""
    return json.loads(saved[_KEY].tobytes()) if _KEY in saved else {"owners": [], "changes": []}


def _is_watched(name: str, part: Any) -> bool:
    """Return whether a part may have a state that its ``serialize`` does not know of."""
    home = getattr(getattr(part, "serialize", None), "__module__", None) or ""
    if name.startswith(("links/", "iterators/")):
        return not home.startswith(("chainer.iterators", "chainermn."))
    is_inherited = home.startswith("chainer.") and not type(part).__module__.startswith("chainer.")
    return is_inherited or not home


def _is_log_of_script(path: tuple[Any, ...], owner: Any, value: Any) -> bool:
    """Return whether this is a list of the script's, in which an extension function collects."""
    is_extension = len(path) == 1 and path[0].startswith("extensions/")
    return is_extension and isinstance(owner, FunctionType) and isinstance(value, list)


def _is_open(value: Any) -> bool:
    """Return whether to look for state inside an object. A library's own are mostly left shut."""
    if isinstance(value, (dict, list, tuple, deque)):
        return len(value) <= _MAX_OBJECTS
    module = type(value).__module__
    if isinstance(value, type) or hasattr(type(value), "state_dict") or "stepsignal." in module:
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_library = module in sys.builtin_module_names or "-packages" in file or _STDLIB in file
    is_dataset = hasattr(type(value), "__getitem__")
    return callable(value) or isinstance(value, SimpleNamespace) or not (is_library or is_dataset)


def _members(owner: Any) -> dict[Any, Any]:
    """Return what an object holds, by name."""
    if isinstance(owner, dict):
        return {key: value for key, value in owner.items() if isinstance(key, (str, int))}
    if isinstance(owner, (list, tuple, deque)):
        return dict(enumerate(owner))
    if isinstance(owner, chainer.UpdateRule):  # an extension may freeze or thaw a weight
        return {"enabled": owner.enabled}
    is_function = isinstance(owner, (FunctionType, MethodType, partial))
    names = _FUNCTION_PARTS if is_function else getattr(owner, "__slots__", ())
    found = {name: getattr(owner, name) for name in names if hasattr(owner, name)}
    for name, cell in _cells(owner).items():
        with suppress(ValueError):  # the variable has no value yet
            found[name] = cell.cell_contents
    return {**found, **getattr(owner, "__dict__", {})}


def _cells(owner: Any) -> dict[str, Any]:
    is_closure = isinstance(owner, FunctionType) and owner.__closure__
    return dict(zip(owner.__code__.co_freevars, owner.__closure__)) if is_closure else {}


def _assign(owner: Any, name: Any, value: Any) -> None:
    if isinstance(owner, (dict, list, deque)):
        owner[name] = value
    elif name in _cells(owner):
        _cells(owner)[name].cell_contents = value
    else:
        setattr(owner, name, value)
