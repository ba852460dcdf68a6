"""Computes the norms of the gradients that one of Chainer's optimizers is about to apply."""

from __future__ import annotations

from typing import Any

import chainer

from stepsignal.adapters.chainer import internals


def gradient_norms(optimizer: Any, per_layer: bool) -> tuple[Any, dict[str, Any]] | None:
    """Return the total norm and the norms by layer, or None if no weight is about to be updated.

    The norms stay on the device. A layer is the link that owns a weight.
    """
    named = {id(weight): (path, weight) for path, weight in optimizer.target.namedparams(False)}
    trained = [(path, weight) for path, weight in named.values() if _is_trained(weight)]
    if not trained or internals.skips_update(optimizer):
        return None
    device, scale = trained[0][1].device, max(internals.loss_scale(weight) for _, weight in trained)
    layers: dict[str, list[Any]] = {}
    for path, weight in trained:
        layer = (path.rpartition("/")[0] or path)[1:].replace("/", ".") if per_layer else ""
        gradient = weight.grad if weight.device == device else device.send(weight.grad)
        layers.setdefault(layer, []).append(gradient)
    with chainer.using_device(device):
        squares = {name: _sum_of_squares(device.xp, parts) for name, parts in layers.items()}
        norms = {name: square**0.5 / scale for name, square in squares.items() if per_layer}
        return sum(squares.values()) ** 0.5 / scale, norms


def _is_trained(parameter: Any) -> bool:
    return parameter.grad is not None and getattr(parameter.update_rule, "enabled", False)


def _sum_of_squares(xp: Any, gradients: list[Any]) -> Any:
    joined = xp.concatenate([gradient.ravel() for gradient in gradients])
    joined = joined.astype("float32") if joined.itemsize < 4 else joined
    return xp.dot(joined, joined)
