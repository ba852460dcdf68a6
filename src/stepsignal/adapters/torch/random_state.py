"""Reads and sets PyTorch's random state as text. It also accepts the tensors of release 0.1."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import torch

from stepsignal.arrays.torch_devices import RandomSource, is_initialized, random_source


def devices_of(tensors: Iterable[Any]) -> list[Any]:
    """Return the accelerators that the tensors are on."""
    return sorted(
        {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}, key=str
    )


def random_state(devices: Sequence[Any] = ()) -> dict[str, Any]:
    """Return the random state of the CPU, of ``devices``, and of each kind's current device."""
    state: dict[str, Any] = {"cpu": as_text(torch.get_rng_state()), "cuda": None}
    for kind, source in _sources(filter(is_initialized, _current(devices))):
        state[kind] = as_text(source.get())
    return {
        **state,
        "devices": [[kind, as_text(source.get())] for kind, source in _sources(devices)],
    }


def set_random_state(state: dict[str, Any], devices: Sequence[Any] = ()) -> None:
    torch.set_rng_state(as_tensor(state["cpu"]))
    for kind, source in _sources(_current(devices)):
        if state.get(kind) is not None and getattr(torch, kind).is_available():
            # Start CUDA first, or its start would apply an earlier manual_seed over this state.
            source.get()
            source.put(as_tensor(state[kind]))
    # The devices are matched by their order, because a restarted job may be given other indices.
    for (kind, source), (saved_kind, saved) in zip(_sources(devices), state.get("devices", ())):
        if kind == saved_kind:
            source.put(as_tensor(saved))


def _current(devices: Iterable[Any]) -> list[Any]:
    """Return the current device of CUDA and of each kind in ``devices``.

    A tensor goes to the current device if the device that it is given has no index.
    """
    return list(map(torch.device, {"cuda", *(device.type for device in devices)}))


def _sources(devices: Iterable[Any]) -> list[tuple[str, RandomSource]]:
    sources = ((device.type, random_source(device)) for device in devices)
    return [(kind, source) for kind, source in sources if source is not None]


def as_text(state: Any) -> Any:
    return state if isinstance(state, int) else bytes(state.cpu().numpy()).hex()


def as_tensor(state: Any) -> Any:
    if isinstance(state, str):
        return torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)
    return state
