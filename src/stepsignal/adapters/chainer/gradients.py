"""The norms of the gradients that one of Chainer's optimizers is about to apply."""

from __future__ import annotations

from typing import Any

import chainer

from stepsignal.adapters.chainer import internals


def gradient_norms(optimizer: Any, per_layer: bool) -> tuple[Any, dict[str, Any]] | None:
    """They stay on the device. A layer is the link that owns a weight."""
    named = {id(one): (path, one) for path, one in optimizer.target.namedparams(False)}.values()
    trained = [(path, one) for path, one in named if _is_trained(one)]
    if not trained or internals.skips_update(optimizer):
        return None
    device, scale = trained[0][1].device, max(internals.loss_scale(one) for _, one in trained)
    layers: dict[str, list[Any]] = {}
    for path, one in trained:
        layer = (path.rpartition("/")[0] or path)[1:].replace("/", ".") if per_layer else ""
        gradient = one.grad if one.device == device else device.send(one.grad)
        layers.setdefault(layer, []).append(gradient)
    with chainer.using_device(device):
        squares = {name: _sum_of_squares(device.xp, parts) for name, parts in layers.items()}
        norms = {name: one**0.5 / scale for name, one in squares.items() if per_layer}
        return sum(squares.values()) ** 0.5 / scale, norms


def _is_trained(parameter: Any) -> bool:
    return parameter.grad is not None and getattr(parameter.update_rule, "enabled", False)


def _sum_of_squares(xp: Any, gradients: list[Any]) -> Any:
    joined = xp.concatenate([one.ravel() for one in gradients])
    joined = joined.astype("float32") if joined.itemsize < 4 else joined
    return xp.dot(joined, joined)
