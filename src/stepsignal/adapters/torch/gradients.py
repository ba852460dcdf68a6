"""The moment before an update, and the norms of the gradients then."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch

from stepsignal.adapters.torch import internals
from stepsignal.adapters.torch.shards import is_dtensor


def before_each_update(optimizer: Any, function: Callable[[], object]) -> Any:
    """With a closure, that is after its first call, which makes the gradients. Return the hook."""

    def hook(optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        closure, is_due = args[1] if len(args) > 1 else kwargs.get("closure"), True

        def then_function(*arguments: Any, **keywords: Any) -> Any:
            nonlocal is_due
            loss, was_due, is_due = closure(*arguments, **keywords), is_due, False
            if was_due:
                function()
            return loss

        if not callable(closure):
            function()
            return None
        if len(args) > 1:
            return (args[0], then_function, *args[2:]), kwargs
        return args, {**kwargs, "closure": then_function}

    return optimizer.register_step_pre_hook(torch.compiler.disable(hook))


def _norm_of_each(gradients: list[Any]) -> Any:
    """Tensor parallelism leaves some weights plain, or on another mesh, and no call takes both."""
    is_spread = any(kind.__name__ == "DTensor" for kind in set(map(type, gradients)))
    if not is_spread or len({getattr(one, "device_mesh", None) for one in gradients}) == 1:
        return internals.norm_of_each(gradients)
    norms = map(torch.linalg.vector_norm, gradients)
    return [one.full_tensor() if is_dtensor(one) else one for one in norms]


class Norms:
    """It takes the same few calls to a device, however many layers there are."""

    def __init__(self, modules: Mapping[str, Any]) -> None:
        self._modules = modules
        self._layouts: dict[int, tuple[list[int], list[str], Any]] = {}  # by optimizer

    def of(self, optimizer: Any, per_layer: bool) -> tuple[Any, dict[str, Any]] | None:
        groups = optimizer.param_groups
        weights = [one for group in groups for one in group["params"] if one.grad is not None]
        if not weights:
            return None
        gradients = [one.grad for one in weights]
        gradients = [one.coalesce().values() if one.is_sparse else one for one in gradients]
        each, device = _norm_of_each(gradients), gradients[0].device
        if len({one.device for one in gradients}) > 1:
            each = [one.to(device, non_blocking=device.type != "cpu") for one in each]
        norms = torch.stack(each)
        norms = norms.full_tensor() if is_dtensor(norms) else norms
        norms = norms.float() if norms.element_size() < 4 else norms  # or squares would overflow
        scale = getattr(optimizer, "grad_scale", None)  # a fused one takes it off by itself
        norms = norms if scale is None else norms / scale.to(device)
        total = torch.linalg.vector_norm(norms)
        if not per_layer:
            return total, {}
        names, places = self._layers_of(optimizer, weights, device)
        squares = norms.new_zeros(len(names)).index_add_(0, places, norms.square())
        return total, dict(zip(names, squares.sqrt().unbind()))

    def _layers_of(self, optimizer: Any, weights: list[Any], device: Any) -> tuple[list[str], Any]:
        """Their names, and each weight's place among them."""
        ids, known = list(map(id, weights)), self._layouts.get(id(optimizer))
        if known is None or known[0] != ids:
            layers = self._layer_names()
            own = [layers.get(one, "other") for one in ids]
            numbers = {name: number for number, name in enumerate(dict.fromkeys(own))}
            places = torch.tensor([numbers[name] for name in own])
            # MPS would go on reading the host's tensor after that is freed.
            places = places.to(device, non_blocking=device.type != "mps")
            known = self._layouts[id(optimizer)] = ids, list(numbers), places
        return known[1:]

    def _layer_names(self) -> dict[int, str]:
        """A layer is the module that owns a weight. The model's own weights go by their names."""
        found: dict[int, str] = {}
        for key, module in self._modules.items():
            prefix = key if len(self._modules) > 1 else ""
            for name, weight in module.named_parameters(prefix):
                found.setdefault(id(weight), name.rpartition(".")[0] or name)
        return found
