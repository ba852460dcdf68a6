"""Streams, random state and memory of PyTorch's accelerators.

CUDA, XPU and NPU give the same calls in a module of their name, also where PyTorch has no
``torch.accelerator`` yet. MPS has some of them, and XLA none.
"""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any, Callable, NamedTuple

import torch


def _call(device: Any, name: str, *arguments: Any) -> Any:
    """None if the device has no such call."""
    function = getattr(getattr(torch, device.type, None), name, None)
    return None if function is None else function(*arguments)


def is_capturing(device: Any) -> bool:
    """Whether work on it goes into a CUDA graph, or another accelerator's."""
    return bool(_call(device, "is_current_stream_capturing"))


def current_stream(device: Any) -> Any:
    """None on a device that does all its work in order."""
    return _call(device, "current_stream", device)


def follow(device: Any, stream: Any) -> None:
    """Have the device's coming work wait for that stream's. The host does not wait."""
    current = current_stream(device)
    if current != stream:
        current.wait_stream(stream)


def start_copy(tensor: Any) -> Callable[[], Any]:
    """Return the function that waits for its copy on the host. Without streams, that copies."""
    stream = current_stream(tensor.device)
    if stream is None:
        return tensor.cpu  # type: ignore[no-any-return]
    pinned, arrived = tensor.to("cpu", non_blocking=True), stream.record_event()

    def finish() -> Any:
        arrived.synchronize()
        return pinned

    return finish


def can_view_bytes(device: Any) -> bool:
    return bool(device.type != "xla")


def allocated_bytes(device: Any) -> int | None:
    if device.type == "mps":
        return int(torch.mps.current_allocated_memory())
    size = _call(device, "memory_allocated", device)
    return None if size is None else int(size)


def is_initialized(device: Any) -> bool:
    return bool(_call(device, "is_initialized"))


class RandomSource(NamedTuple):
    """A state is a tensor of bytes, or under XLA an integer."""

    get: Callable[[], Any]
    put: Callable[[Any], object]


def random_source(device: Any) -> RandomSource | None:
    """Its default generator, unless that is out of reach."""
    module, which = getattr(torch, device.type, None), {"device": device}
    if device.type == "xla":
        module, which = importlib.import_module("torch_xla.core.xla_model"), {"device": str(device)}
    elif device.type == "mps":
        which = {}  # there is only one, and PyTorch 2.3 takes no argument
    if module is None or not hasattr(module, "get_rng_state"):
        return None
    return RandomSource(
        partial(module.get_rng_state, **which), partial(module.set_rng_state, **which)
    )
