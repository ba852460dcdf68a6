"""Reaches the streams, random state and memory of PyTorch's accelerators.

CUDA, XPU and NPU offer the same functions, each in a module of its name, even in versions of
PyTorch that have no ``torch.accelerator``. MPS has some of those functions, and XLA has none.
"""

from __future__ import annotations

import importlib
from functools import lru_cache, partial
from typing import Any, Callable, NamedTuple

import torch

from stepsignal.support.errors import logger


def _call(device: Any, name: str, *arguments: Any) -> Any:
    """Call a function of the device's module. Return None if it has no such function."""
    function = getattr(getattr(torch, device.type, None), name, None)
    return None if function is None else function(*arguments)


def is_capturing(device: Any) -> bool:
    """Return whether the device's work is being captured in a CUDA graph or the like."""
    return bool(_call(device, "is_current_stream_capturing"))


def current_stream(device: Any) -> Any:
    """Return the device's current stream, or None if the device does all its work in order."""
    return _call(device, "current_stream", device)


def follow(device: Any, stream: Any) -> None:
    """Make the device's current stream wait for ``stream``. The host does not wait."""
    current = current_stream(device)
    if current != stream:
        current.wait_stream(stream)


def start_copy(tensor: Any) -> Callable[[], Any]:
    """Start copying a tensor to the host, and return the function that waits for the copy.

    On a device without streams nothing is started, and the returned function makes the copy.
    """
    stream = current_stream(tensor.device)
    if stream is None:
        return tensor.cpu  # type: ignore[no-any-return]
    pinned, arrived = tensor.to("cpu", non_blocking=True), stream.record_event()

    def finish() -> Any:
        arrived.synchronize()
        return pinned

    return finish


def watch_queued_work(device: Any) -> Callable[[], bool] | None:
    """Return a function that says, without waiting, whether the work queued so far is done.

    Return None for a device without streams, which cannot tell.
    """
    stream = current_stream(device)
    return None if stream is None else stream.record_event().query


@lru_cache(maxsize=None)  # so that it warns once for each kind
def warn_if_lazy(kind: str) -> None:
    """Warn if this kind of device runs its work only when the loop marks a step's end."""
    if kind in ("xla", "lazy"):
        logger.warning(
            "the device %r is not supported: the values are right, but reading them before "
            "mark_step repeats the step's work, and each length of window compiles a new graph",
            kind,
        )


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
    """The getter and setter of a generator's state: a tensor of bytes, or under XLA an integer."""

    get: Callable[[], Any]
    put: Callable[[Any], object]


def random_source(device: Any) -> RandomSource | None:
    """Return access to the device's default generator, or None if the device offers none."""
    module = getattr(torch, device.type, None)
    keywords = {"device": device}
    if device.type == "xla":
        module = importlib.import_module("torch_xla.core.xla_model")
        keywords = {"device": str(device)}
    elif device.type == "mps":
        keywords = {}  # there is only one such device, and PyTorch 2.3 takes no argument
    if module is None or not hasattr(module, "get_rng_state"):
        return None
    return RandomSource(
        partial(module.get_rng_state, **keywords), partial(module.set_rng_state, **keywords)
    )
