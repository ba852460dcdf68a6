"""Keeps the wrappers of ``torch.compile`` out of the names in a snapshot.

A wrapper adds a part to the name of each weight inside it. Snapshots have the names of the plain
model, and a load gives them back the parts that the loading model has.
"""

from __future__ import annotations

from typing import Any, Callable

from stepsignal.adapters.torch import frozen, internals


def plain_name(name: Any) -> Any:
    """Return the name that a weight or a module has in the model without its wrappers."""
    if not isinstance(name, str) or internals.WRAPPED not in name:
        return name
    return ".".join(part for part in name.split(".") if part != internals.WRAPPED)


def with_plain_names(state: Any) -> Any:
    """Return a module's state under the names of the plain model."""
    plain = _renamed(state, plain_name)
    # A wrapper and its module get one name. The module comes later, so its entry is kept.
    versions = internals.module_versions(state)
    internals.set_module_versions(plain, {plain_name(name): versions[name] for name in versions})
    return plain


def with_names_of(module: Any, saved: Any) -> Any:
    """Return a saved state under the module's names, whichever parts were compiled in either."""
    saved = with_plain_names(saved)
    parts = [name for name, _ in module.named_modules()]
    if parts == list(map(plain_name, parts)):
        return saved
    own = module.state_dict()
    names = {plain_name(name): name for name in (*parts, *own)}
    state, versions = _renamed(saved, lambda name: names.get(name, name)), {}
    for name in internals.module_versions(own):
        versions[name] = internals.module_versions(saved).get(plain_name(name), {})
    internals.set_module_versions(state, versions)
    return state


def _renamed(state: Any, rename: Callable[[Any], Any]) -> Any:
    result = state.copy()
    result.clear()
    result.update((rename(name), value) for name, value in state.items())
    if frozen.lacks_base(state):
        notes = state[frozen.NOTES]
        result[frozen.NOTES] = {kind: _renamed(notes[kind], rename) for kind in notes}
    return result
