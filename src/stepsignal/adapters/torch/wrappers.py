"""Saves and loads an object, also where its own ``state_dict`` has too little or too much.

An optimizer that wraps another, as sharpness-aware optimizers do, mostly inherits PyTorch's
``state_dict``, which knows nothing of the base optimizer. A model's has all its frozen weights.
"""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from stepsignal.adapters.torch import frozen

_BASES = "stepsignal.bases"


def state_of(owner: Any, is_on_all_ranks: bool = False) -> Any:
    """Return what a snapshot holds of any object. A wrapper's has its base optimizers' states."""
    if frozen.has_base(owner):
        return frozen.state_without_base(owner, is_on_all_ranks)
    bases = {name: base.state_dict() for name, base in _bases_of(owner).items()}
    return {**owner.state_dict(), _BASES: bases} if bases else owner.state_dict()


def load_state(owner: Any, state: Any) -> None:
    """Load what `state_of` returned. What a base shared with its wrapper stays shared."""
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
