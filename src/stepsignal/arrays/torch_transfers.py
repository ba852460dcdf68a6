"""Copies many large tensors from PyTorch's accelerators into pinned host memory."""

from __future__ import annotations

import os
import weakref
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from typing import Any, Callable, Sequence

import torch

from stepsignal.arrays.torch_devices import current_stream
from stepsignal.support.errors import logger
from stepsignal.support.memory import shared_block

_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


def allocator_for(devices: Sequence[Any]) -> Callable[[int], Any]:
    """Return the function that allocates bytes for copies from these devices."""
    with_streams = [device for device in devices if _has_streams(device)]
    return _pinned_allocator(with_streams[0]) if with_streams else shared_block


def _has_streams(device: Any) -> bool:
    return device.type != "cpu" and current_stream(device) is not None


@lru_cache(maxsize=None)  # buffers are reused only while their allocator is the same object
def _pinned_allocator(device: Any) -> Callable[[int], Any]:
    return partial(_pinned_block, device)


def _pinned_block(device: Any, size: int) -> Any:
    """Return an array of bytes that the device can write to directly.

    PyTorch's own pinned memory is rounded up to a power of two, and is kept until the process ends.
    So it is used only for a device that cannot pin memory which it has not allocated.
    """
    module = getattr(torch, device.type)
    if not hasattr(module, "cudart"):
        with suppress(RuntimeError):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        return shared_block(size)
    block, runtime = shared_block(size), module.cudart()
    with module.device(device):  # or the process would take memory on the first device too
        error = int(runtime.cudaHostRegister(block.ctypes.data, block.size, _FOR_ALL_DEVICES))
    if error:
        logger.info("%d bytes could not be pinned (error %d), so copies are slower", size, error)
        with suppress(RuntimeError):  # the next kernel reports that error, whatever it is
            torch.ones(1, device=device)
    else:
        # The finalizer keeps the memory's owner, so that the memory is freed only once unpinned.
        arguments = device, block.ctypes.data, block.base, os.getpid()
        weakref.finalize(block, _unpin, *arguments).atexit = False
    return block


def _unpin(device: Any, address: int, owner: object, pid: int) -> None:
    if os.getpid() == pid:  # a forked child must not touch the device
        module = getattr(torch, device.type)
        with module.device(device):
            module.cudart().cudaHostUnregister(address)


def copy_to_host(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    """Copy each source into its target, and wait until all the copies are complete.

    Each device copies on a stream of its own, after the work that its current stream has been
    given. So all devices copy at the same time, while the host copies its own tensors.
    """
    by_device = defaultdict(list)
    for target, source in zip(targets, sources):
        by_device[source.device].append((target, source))
    with ExitStack() as waits:
        for device in filter(_has_streams, list(by_device)):
            side = _side_stream(device)
            side.wait_stream(current_stream(device))
            waits.callback(side.synchronize)
            with getattr(torch, device.type).stream(side):
                for target, source in by_device.pop(device):
                    target.copy_(source, non_blocking=True)
        for pairs in by_device.values():
            for target, source in pairs:
                target.copy_(source)


@lru_cache(maxsize=None)
def _side_stream(device: Any) -> Any:
    return getattr(torch, device.type).Stream(device)
