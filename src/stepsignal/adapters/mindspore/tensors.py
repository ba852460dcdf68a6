"""Finds, reads and writes MindSpore's parameters."""

from __future__ import annotations

from typing import Any, Sequence

import mindspore as ms
from mindspore import nn, ops


def read(parameter: Any) -> Any:
    return (parameter.float() if parameter.dtype == ms.bfloat16 else parameter).asnumpy()


def write(parameter: Any, value: Any) -> None:
    """Change a parameter in place, on its own device. PyNative mode would not see a set_data."""
    tensor = value if isinstance(value, ms.Tensor) else ms.Tensor(value)
    ops.Assign()(parameter, tensor.to(parameter.dtype))


def parameters_of(owner: Any) -> list[Any]:
    if isinstance(owner, nn.Cell):
        rates = [group["lr"] for group in getattr(owner, "param_groups", ())]
        found = [*owner.get_parameters(), *rates]
    elif isinstance(owner, (ms.Parameter, tuple, list)):  # a ParameterTuple is a tuple
        found = [owner] if isinstance(owner, ms.Parameter) else list(owner)
    else:
        found = [*getattr(owner, "__dict__", {}).values()]
    return [part for part in found if isinstance(part, ms.Parameter)]


def assign_saved(
    parameters: dict[str, Any], saved: dict[str, Any], path: str, may_differ: Sequence[Any]
) -> None:
    """Assign the saved values to the parameters.

    Raise if a value is missing or has another shape. A parameter in ``may_differ`` is left as it is
    instead.
    """
    shapes = {name: getattr(value, "shape", None) for name, value in saved.items()}
    unfit = {name for name, one in parameters.items() if shapes.get(name) != one.shape}
    needed = sorted(name for name in unfit if id(parameters[name]) not in map(id, may_differ))
    if needed:
        raise ValueError(f"{path} lacks {needed}, or has them in another shape")
    for name in parameters.keys() - unfit:
        write(parameters[name], saved[name])
