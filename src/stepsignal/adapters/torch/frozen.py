"""Leaves a model's frozen base out of its snapshots, and checks that a load finds the same base.

The **base** is what is frozen, in a PEFT model or a `Trainable` one, when a run first prepares to
save or load that model. It is read whole then, and at each load. The script is expected to make it
again, so a snapshot has only a fingerprint of each of its tensors, for as long as that tensor is
unchanged. A tensor that has been unfrozen or written to is saved like any other.

An older snapshot lacks such a tensor. So before an optimizer or a load changes one, its
**original** is copied to the host, and a rollback puts that back.
"""

from __future__ import annotations

import copy
import weakref
from contextlib import suppress
from functools import partial
from typing import Any, Iterable, Mapping, Sequence, TypeVar

import torch

from stepsignal.adapters.torch import fingerprints, peft_models, shards
from stepsignal.adapters.torch.gradients import before_each_update
from stepsignal.support import checks

#: The key, in a module's saved state, of the fingerprints and of the adapters that were merged.
NOTES = "stepsignal.frozen"
Model = TypeVar("Model")

_MARKED: weakref.WeakSet[Any] = weakref.WeakSet()
#: A base outlives the controls, since a later stage has new ones and may freeze what trained.
_BASES: weakref.WeakKeyDictionary[Any, _Base] = weakref.WeakKeyDictionary()


def Trainable(model: Model) -> Model:
    """Mark a module so that snapshots have what trains in it, and a fingerprint of the rest.

    This returns the module itself, which may be the whole model or a part of it. Its snapshots load
    only onto the same frozen weights. A PEFT model needs no mark.

    The device may differ when it is loaded, but not the dtype. Buffers, and frozen weights that
    have changed during the run, are saved too.

    A save looks only at PyTorch's count of the writes to each frozen weight, and at a sample of its
    elements. So it can miss a write through ``.data`` to a few of them. Write to the weight itself
    instead, under ``torch.no_grad()``.
    """
    module: Any = model
    checks.instance("model", module, torch.nn.Module)
    _MARKED.update(module.modules())
    return model


def has_base(owner: Any) -> bool:
    """Return whether this is a module whose snapshots leave frozen weights out."""
    if not isinstance(owner, torch.nn.Module):
        return False
    is_marked = bool(_MARKED) and any(part in _MARKED for part in owner.modules())
    return is_marked or bool(peft_models.peft_models_in(owner))


def lacks_base(saved: Any) -> bool:
    """Return whether this is a state that `state_without_base` has returned."""
    return isinstance(saved, dict) and NOTES in saved


def watch(modules: Iterable[Any], optimizers: Sequence[Any]) -> None:
    """Read the modules' bases, and have the optimizers notice the weights that are unfrozen."""
    for module in filter(has_base, modules):
        base = _base_of(module)
        base.keep_unfrozen(module)
        for optimizer in optimizers:
            if optimizer not in base.watched_optimizers:
                base.watched_optimizers.add(optimizer)
                with suppress(AttributeError):  # some wrappers of an optimizer take no hooks
                    before_each_update(optimizer, partial(base.before_update, weakref.ref(module)))


def state_without_base(module: Any, is_on_all_ranks: bool) -> Any:
    """Return the module's state, with fingerprints in place of the base's unchanged tensors.

    Sharded tensors are left out only if all ranks call this together, since they have to agree.
    """
    base, state = _base_of(module), entries(module)
    frozen = {
        name: tensor
        for name, tensor in base.tensors_in(state).items()
        if not tensor.requires_grad and (is_on_all_ranks or not shards.is_spread(tensor))
    }
    unchanged = fingerprints.find_unchanged(frozen, base.readings)
    spread = {name: tensor for name, tensor in frozen.items() if shards.is_spread(tensor)}
    changes = fingerprints.summed_over_ranks(
        spread, {name: name not in unchanged for name in spread}
    )
    left_out = {
        name: frozen[name] for name in frozen if name in unchanged and not changes.get(name)
    }
    for name, value in list(state.items()):
        if name in left_out:
            del state[name]
        elif torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value):
            state[name] = value.detach()
    state[NOTES] = {
        "fingerprints": _fingerprints_of(left_out, base.readings),
        "merges": peft_models.merges_in(module),
    }
    return state


def check_base(module: Any, saved: Mapping[str, Any], path: str) -> None:
    """Raise unless `load_onto_base` would give the module the weights that it was saved with."""
    base, state, expected = _base_of(module), entries(module), saved[NOTES]["fingerprints"]
    problem = _why_names_differ(set(state), {*saved, *expected} - {NOTES})
    problem = problem or peft_models.why_merges_conflict(module, saved[NOTES]["merges"])
    problem = problem or base.why_not({name: state[name] for name in expected}, expected)
    if problem is not None:
        raise ValueError(f"{path} cannot be loaded: {problem}")


def load_onto_base(module: Any, saved: dict[str, Any]) -> None:
    """Load a state that has passed `check_base`."""
    base, state = _base_of(module), copy.copy(saved)  # a module's state has attributes too
    notes = state.pop(NOTES)
    base.keep_originals({name: one for name, one in entries(module).items() if name in state})
    state.update({k: one for k, one in base.originals.items() if k in notes["fingerprints"]})
    ignored = module.load_state_dict(state, strict=False).unexpected_keys
    if ignored:
        raise ValueError(f"the model cannot load {_listed(ignored)}, which changed in training")
    peft_models.follow_merges(module, notes["merges"])


class _Base:
    """What is known of one module's base. It keeps neither the module nor its weights alive."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.readings = fingerprints.read(tensors)
        self.originals: dict[str, Any] = {}
        self.watched_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._frozen_weights: list[weakref.ref[Any]] = []

    def tensors_in(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {name: one for name, one in state.items() if name in self.readings}

    def before_update(self, module: weakref.ref[Any]) -> None:
        """Keep the originals of the weights that have been unfrozen since the last update."""
        if any(getattr(weight(), "requires_grad", False) for weight in self._frozen_weights):
            self.keep_unfrozen(module())

    def keep_unfrozen(self, module: Any) -> None:
        tensors = self.tensors_in(entries(module)) if module is not None and self.readings else {}
        self.keep_originals({name: one for name, one in tensors.items() if one.requires_grad})
        self._frozen_weights = [
            weakref.ref(one) for one in tensors.values() if not one.requires_grad
        ]

    def keep_originals(self, state: Mapping[str, Any]) -> None:
        """Copy the tensors of the base that are in this state, unless it is too late."""
        tensors = {k: one for k, one in self.tensors_in(state).items() if k not in self.originals}
        for name in fingerprints.find_unchanged(tensors, self.readings):
            self.originals[name] = tensors[name].detach().to("cpu", copy=True)

    def why_not(self, tensors: Mapping[str, Any], expected: Mapping[str, str]) -> str | None:
        """Return why these tensors, or their originals, do not have the expected fingerprints."""
        readable = {name: one for name, one in tensors.items() if fingerprints.can_read(one)}
        readings, changed = dict(self.readings), set()
        now = fingerprints.read({k: one for k, one in readable.items() if k not in self.originals})
        for name, reading in now.items():
            first = self.readings.get(name, reading)
            if reading.checksum != first.checksum:
                if fingerprints.is_only_rounded(tensors[name], first):
                    continue
                changed.add(name)
            readings[name] = reading
        found = _fingerprints_of(readable, readings)
        wrong = [name for name in expected if found.get(name) != expected[name]]
        if not wrong:
            self.readings = readings
            return None
        if changed.issuperset(wrong):
            return (
                f"it leaves out the frozen weights {_listed(wrong)}, which this process has "
                "overwritten since; load it into a newly made model, or keep the weights that "
                "change without gradients outside the PEFT model or the Trainable module"
            )
        return (
            f"it was saved on other frozen weights. {len(wrong)} of the {len(expected)} that it "
            f"leaves out differ: {_listed(wrong)}. The first was {expected[wrong[0]]}, and is "
            f"{found.get(wrong[0], 'without values')}. Load the same base model, with the same "
            "revision and dtype; if a frozen weight is random, set the seed before making the model"
        )


def _base_of(module: Any) -> _Base:
    if module not in _BASES:
        is_in_reach = shards.why_unsupported(module) is None
        _BASES[module] = _Base(_frozen_tensors(module) if is_in_reach else {})
    return _BASES[module]


def entries(module: Any) -> Any:
    """Return the module's state with the parameters themselves, which tell whether they train."""
    try:
        return module.state_dict(keep_vars=True)
    except TypeError:  # a subclass's own method takes no such argument, so nothing is left out
        return module.state_dict()


def _frozen_tensors(module: Any) -> dict[str, Any]:
    """Return the frozen parameters, and the other tensors of quantized layers, by name.

    Other buffers are always saved, since some change in a frozen layer too, as a batch norm's do.
    """
    state = {name: one for name, one in entries(module).items() if fingerprints.can_read(one)}
    models = peft_models.peft_models_in(module)
    parts = [part for part in module.modules() if part in _MARKED]
    parts += [part for model in models for part in model.modules()]
    saved = {id(one) for model in models for one in peft_models.tensors_to_save(model)}
    state = {k: one for k, one in state.items() if not (one.requires_grad or id(one) in saved)}
    weights = {id(one) for part in parts for one in part.parameters(recurse=False)}
    held = weights | {id(one) for part in parts for one in part.buffers(recurse=False)}
    frozen = {name for name, one in state.items() if id(one) in weights}
    quantized = {_owner(name) for name, one in state.items() if id(one) in held and _is_packed(one)}
    return {
        name: tensor
        for name, tensor in state.items()
        # bitsandbytes saves a weight's scales under names that begin with the weight's.
        if _owner(name) in quantized or frozen & {name, _owner(name), _owner(_owner(name))}
    }


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _is_packed(tensor: Any) -> bool:
    """Return whether the tensor is a matrix of small integers, as a quantized weight is."""
    return tensor.ndim > 1 and tensor.dtype in (torch.int8, torch.uint8, torch.int32)


def _fingerprints_of(
    tensors: Mapping[str, Any], readings: Mapping[str, fingerprints.Reading]
) -> dict[str, str]:
    """Return each tensor's fingerprint. If some are sharded, all ranks must call this together."""
    checksums = {name: readings[name].checksum for name in tensors}
    spread = {name: tensor for name, tensor in tensors.items() if shards.is_spread(tensor)}
    shares = {
        name: 0 if fingerprints.is_replica(spread[name]) else checksums[name] for name in spread
    }
    checksums.update(fingerprints.summed_over_ranks(spread, shares))
    return {name: fingerprints.fingerprint(tensors[name], checksums[name]) for name in tensors}


def _why_names_differ(present: set[str], saved: set[str]) -> str | None:
    if present == saved:
        return None
    return (
        f"it is of another model, or of other adapters. Only it has {_listed(saved - present)}, "
        f"and only the model has {_listed(present - saved)}; make the model as the saved run did"
    )


def _listed(names: Iterable[str]) -> str:
    names = sorted(names) if isinstance(names, set) else list(names)
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more or "nothing"
