"""Saves and loads an object, also where its own ``state_dict`` has too little or too much.

An optimizer that wraps another, as sharpness-aware optimizers do, mostly inherits PyTorch's
``state_dict``, which knows nothing of the base optimizer. A model's has all its frozen weights.
"""

from __future__ import annotations

from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from stepsignal.adapters.torch import compiled, frozen, lazy

_BASES = "stepsignal.bases"


def state_of(owner: Any, is_on_all_ranks: bool = False) -> Any:
    """Return what a snapshot holds of any object. A wrapper's has its base optimizers' states."""
    if isinstance(owner, Module):
        has_base = frozen.has_base(owner)
        state = (
            frozen.state_without_base(owner, is_on_all_ranks) if has_base else owner.state_dict()
        )
        state = compiled.with_plain_names(state)
        lazy.mark(state)
        return state
    bases = {name: base.state_dict() for name, base in _bases_of(owner).items()}
    return {**owner.state_dict(), _BASES: bases} if bases else owner.state_dict()


def load_state(owner: Any, state: Any) -> None:
    """Load what `state_of` returned. A module's state must have that module's own names.

    What a base optimizer shared with its wrapper stays shared.
    """
    if isinstance(owner, Module):
        lazy.prepare_load(owner, state)
    if frozen.lacks_base(state):
        frozen.load_onto_base(owner, state)
        return
    bases = _bases_of(owner)
    shared = [
        (base, attribute)
        for base in bases.values()
        for attribute in ("param_groups", "state")
        if getattr(base, attribute) is getattr(owner, attribute)
    ]
    owner.load_state_dict(state)
    for name, base in bases.items():
        if name in state.get(_BASES, ()):  # release 0.2 saved none
            base.load_state_dict(state[_BASES][name])
    for base, attribute in shared:
        setattr(base, attribute, getattr(owner, attribute))


def _bases_of(owner: Any) -> dict[str, Any]:
    """Return, by attribute, the optimizers inside a wrapper that has PyTorch's ``state_dict``."""
    if getattr(type(owner), "state_dict", None) is not Optimizer.state_dict:
        return {}
    return {name: one for name, one in vars(owner).items() if isinstance(one, Optimizer)}
