"""Hooks the moment before an optimizer update, and computes the norms of the gradients."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch

from stepsignal.adapters.torch import internals
from stepsignal.adapters.torch.shards import is_dtensor
from stepsignal.adapters.torch.updates import closure_in, with_closure


def before_each_update(optimizer: Any, function: Callable[[], object]) -> Any:
    """Call ``function`` before each update of the optimizer, and return the hook's handle.

    If the update has a closure, ``function`` is called after the closure's first call, which
    computes the gradients.
    """

    def hook(optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        closure, is_due = closure_in(args, kwargs), True

        def then_function(*arguments: Any, **keywords: Any) -> Any:
            nonlocal is_due
            loss, was_due, is_due = closure(*arguments, **keywords), is_due, False
            if was_due:
                function()
            return loss

        if closure is None:
            function()
            return None
        return with_closure(then_function, args, kwargs)

    return optimizer.register_step_pre_hook(torch.compiler.disable(hook))


def _norm_of_each(gradients: list[Any]) -> Any:
    """Return the norm of each gradient, in one call if possible.

    Tensor parallelism leaves some weights plain or on another mesh, and no call takes such a mix.
    """
    is_spread = any(kind.__name__ == "DTensor" for kind in set(map(type, gradients)))
    if not is_spread or len({getattr(grad, "device_mesh", None) for grad in gradients}) == 1:
        return internals.norm_of_each(gradients)
    norms = map(torch.linalg.vector_norm, gradients)
    return [norm.full_tensor() if is_dtensor(norm) else norm for norm in norms]


class Norms:
    """Computes gradient norms in the same few calls to a device, however many layers there are."""

    def __init__(self, modules: Mapping[str, Any]) -> None:
        self._modules = modules
        #: By the id of an optimizer: the ids of its weights, and what `_layers_of` returned.
        self._layouts: dict[int, tuple[list[int], list[str], Any]] = {}

    def of(self, optimizer: Any, per_layer: bool) -> tuple[Any, dict[str, Any]] | None:
        """Return the total norm and any norms by layer, or None if there are no gradients."""
        groups = optimizer.param_groups
        weights = [
            weight for group in groups for weight in group["params"] if weight.grad is not None
        ]
        if not weights:
            return None
        gradients = [weight.grad for weight in weights]
        gradients = [grad.coalesce().values() if grad.is_sparse else grad for grad in gradients]
        separate, device = _norm_of_each(gradients), gradients[0].device
        if len({grad.device for grad in gradients}) > 1:
            separate = [norm.to(device, non_blocking=device.type != "cpu") for norm in separate]
        norms = torch.stack(separate)
        norms = norms.full_tensor() if is_dtensor(norms) else norms
        norms = norms.float() if norms.element_size() < 4 else norms  # or squares would overflow
        # A fused optimizer unscales the gradients during its update, so they are still scaled.
        scale = getattr(optimizer, "grad_scale", None)
        norms = norms if scale is None else norms / scale.to(device)
        total = torch.linalg.vector_norm(norms)
        if not per_layer:
            return total, {}
        names, indices = self._layers_of(optimizer, weights, device)
        squares = norms.new_zeros(len(names)).index_add_(0, indices, norms.square())
        return total, dict(zip(names, squares.sqrt().unbind()))

    def _layers_of(self, optimizer: Any, weights: list[Any], device: Any) -> tuple[list[str], Any]:
        """Return the names of the layers, and a tensor with the index of each weight's layer."""
        ids, known = list(map(id, weights)), self._layouts.get(id(optimizer))
        if known is None or known[0] != ids:
            layers = self._layer_names()
            names = [layers.get(weight_id, "other") for weight_id in ids]
            numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
            indices = torch.tensor([numbers[name] for name in names])
            # On MPS, a non-blocking copy would still read the host's tensor after it is freed.
            indices = indices.to(device, non_blocking=device.type != "mps")
            known = self._layouts[id(optimizer)] = ids, list(numbers), indices
        return known[1:]

    def _layer_names(self) -> dict[int, str]:
        """Return the name of each weight's layer, by the weight's id.

        A layer is the module that owns a weight. A weight that the model owns directly goes by its
        own name.
        """
        found: dict[int, str] = {}
        for key, module in self._modules.items():
            prefix = key if len(self._modules) > 1 else ""
            for name, weight in module.named_parameters(prefix):
                found.setdefault(id(weight), name.rpartition(".")[0] or name)
        return found
