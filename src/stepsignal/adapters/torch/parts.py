"""Sorts the objects that the controls are given by the part that each plays in training."""

from __future__ import annotations

from typing import Any, Mapping

import torch

from stepsignal.adapters.torch import compiled, frozen, internals, states
from stepsignal.adapters.torch.random_state import devices_of
from stepsignal.adapters.torch.shards import tensors_of


class Parts:
    """Each field maps the names that the user gave to objects with a ``state_dict``."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.all = {name: _with_state(name, one) for name, one in given.items()}
        self.modules = self._where(lambda one: isinstance(one, torch.nn.Module))
        self.optimizers = self._where(lambda one: hasattr(one, "param_groups"))
        self.schedulers = self._where(_is_scheduler)
        self.scalers = self._where(lambda one: hasattr(one, "get_scale"))
        self.in_place = self._where(lambda one: isinstance(one, states.InPlace))
        self.loaders = self._where(
            lambda one: hasattr(one, "__iter__") and not isinstance(one, torch.nn.Module)
        )

    def _where(self, test: Any) -> dict[str, Any]:
        return {name: one for name, one in self.all.items() if test(one)}

    def weights(self) -> dict[str, Any]:
        """Return the objects that hold the model's weights."""
        trained = {name: one for name, one in self.in_place.items() if one.is_trained}
        return {**self.modules, **trained}

    def named_weights(self) -> dict[str, Any]:
        """Return the tensors that an optimizer may train, by names that every start has alike."""
        found = {}
        for name, module in self.modules.items():
            # The state comes first, since taking it makes FSDP put its sharded weights back.
            for key, value in (*frozen.entries(module).items(), *module.named_parameters()):
                found[f"{name}.{compiled.plain_name(key)}"] = value
        for name, one in self.in_place.items():
            found.update(states.leaves(one.held, name))
        return {name: value for name, value in found.items() if torch.is_tensor(value)}

    def trained_state(self) -> dict[str, Any] | None:
        """Return the trained tensors and the optimizers' state, or None if nothing is trained.

        A frozen tensor counts if an optimizer has state for it, since a GAN may have frozen one of
        its networks for the moment.
        """
        optimizers = self.optimizers.values()
        optimized = {id(tensor) for one in optimizers for tensor in getattr(one, "state", ())}
        trained = {}
        for name, one in self.weights().items():
            named = one.named_parameters() if name in self.modules else states.leaves(one.held, "")
            trained[name] = {
                key.lstrip("."): tensor
                for key, tensor in named
                if getattr(tensor, "requires_grad", False) or id(tensor) in optimized
            }
        if not any(trained.values()):
            return None
        for name, optimizer in self.optimizers.items():
            trained[name] = {"state": optimizer.state_dict().get("state", {})}
        return trained

    def is_rolled_back(self, name: str) -> bool:
        """Return whether a rollback restores this object.

        It restores weights, optimizers, scalers, averages of the weights, and any other state that
        is not finite, but never loaders or schedulers. An average is told from data by having the
        shapes of the model's tensors.
        """
        if name in self.loaders or name in self.schedulers:
            return False
        if name in (*self.weights(), *self.optimizers, *self.scalers):
            return True
        state = {name: self.all[name].state_dict()}
        weights = states.floats_in([one.state_dict() for one in self.weights().values()])
        shapes = {tensor.shape for tensor in states.floats_in(state) if tensor.ndim}
        is_average = shapes and shapes <= {weight.shape for weight in weights}
        return bool(is_average or states.find_non_finite(state))

    def devices(self) -> list[Any]:
        """Return the accelerators that the tensors are on.

        The devices of the weights come first, because older snapshots have the state of no others.
        """
        weights = [tensor for one in self.optimizers.values() for tensor in tensors_of(one)]
        weights += [tensor for one in self.modules.values() for tensor in one.parameters()]
        others = [tensor for one in self.modules.values() for tensor in one.buffers()]
        others += [tensor for one in self.in_place.values() for tensor in tensors_of(one)]
        return [*devices_of(weights), *devices_of(filter(torch.is_tensor, others))]


def _is_scheduler(given: Any) -> bool:
    if {"DeepSpeedEngine", "DeepSpeedOptimizer"} & {kind.__name__ for kind in type(given).__mro__}:
        return getattr(given, "lr_scheduler", None) is not None  # they only look like schedulers
    return hasattr(getattr(given, "optimizer", None), "param_groups") and hasattr(given, "step")


def _with_state(name: str, given: Any) -> Any:
    """Return an object with ``state_dict`` and ``load_state_dict`` for what the user gave.

    Parallel and compiled wrappers are left out, so that the saved weights fit the plain model.
    """
    is_parallel = isinstance(
        given, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    )
    inner = given.module if is_parallel else internals.uncompiled(given)
    if inner is not None:
        return _with_state(name, inner)
    if hasattr(given, "state_dict") and hasattr(given, "load_state_dict"):
        return given
    if isinstance(given, (torch.Tensor, dict)):
        return states.InPlace(name, given)
    raise TypeError(
        f"{name} must have state_dict and load_state_dict, or be a random generator, a tensor or "
        f"a dict, got {given!r}"
    )
