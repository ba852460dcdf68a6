"""Names the outputs of the networks that ``Model`` builds, and stores them."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np

from stepsignal.adapters.mindspore.tensors import read


def training_values(outputs: Any) -> dict[str, Any]:
    """Return the named values among a training network's outputs.

    The loss comes first. A loss-scale manager adds the overflow flag and the scale.
    """
    parts = _parts(outputs)
    if not (isinstance(parts[0], ms.Tensor) and parts[0].size == 1):
        got = f"shape {parts[0].shape}" if isinstance(parts[0], ms.Tensor) else type(parts[0])
        raise TypeError(
            f"the network's first output is not a loss, got {got}; pick one with "
            "TrackerCallback(tracker, values=lambda outputs: {'loss': outputs[1].mean()})"
        )
    values = {"loss": _scalar(parts[0])}
    if is_loss_scaled(parts):
        values.update(overflow=_scalar(parts[1]), loss_scale=_scalar(parts[2]))
    return values


def is_loss_scaled(outputs: Any) -> bool:
    parts = _parts(outputs)
    return len(parts) == 3 and getattr(parts[1], "dtype", None) == ms.bool_ and parts[1].size == 1


def evaluation_values(outputs: Any) -> dict[str, Any]:
    """Return the loss among an evaluation network's outputs, if there is one.

    Such a network returns (loss, prediction, label), or has no loss at all.
    """
    first = _parts(outputs)[0]
    return {"loss": first} if isinstance(first, ms.Tensor) and not first.ndim else {}


def encoded(outputs: Any) -> Any:
    """Return a tensor, or a tuple of them, as JSON's types. Any other or large part gives None."""
    if isinstance(outputs, (tuple, list)):
        return [encoded(part) for part in outputs]
    if not (isinstance(outputs, ms.Tensor) and outputs.size <= 10_000) or outputs.is_complex():
        return None
    return {"dtype": read(outputs).dtype.name, "values": read(outputs).tolist()}


def decoded(saved: Any) -> Any:
    if isinstance(saved, list):
        return tuple(map(decoded, saved))
    return None if saved is None else ms.Tensor(np.array(saved["values"], saved["dtype"]))


def _parts(outputs: Any) -> Any:
    return outputs if isinstance(outputs, (tuple, list)) and outputs else (outputs,)


def _scalar(tensor: Any) -> Any:
    return tensor.reshape(()) if getattr(tensor, "ndim", 0) else tensor
