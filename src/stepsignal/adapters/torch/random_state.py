"""PyTorch's random state, as text. Release 0.1 saved tensors, which are taken too."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import torch

from stepsignal.arrays.torch_devices import RandomSource, is_initialized, random_source


def devices_of(tensors: Iterable[Any]) -> list[Any]:
    """The accelerators that they are on."""
    return sorted({one.device for one in tensors if not (one.is_cpu or one.is_meta)}, key=str)


def random_state(devices: Sequence[Any] = ()) -> dict[str, Any]:
    """The CPU's, that of each of ``devices``, and that of the current device of their kinds."""
    state: dict[str, Any] = {"cpu": as_text(torch.get_rng_state()), "cuda": None}
    for kind, source in _sources(filter(is_initialized, _current(devices))):
        state[kind] = as_text(source.get())
    return {**state, "devices": [[kind, as_text(one.get())] for kind, one in _sources(devices)]}


def set_random_state(state: dict[str, Any], devices: Sequence[Any] = ()) -> None:
    torch.set_rng_state(as_tensor(state["cpu"]))
    for kind, source in _sources(_current(devices)):
        if state.get(kind) is not None and getattr(torch, kind).is_available():
            source.get()  # starts CUDA, whose start would apply an earlier manual_seed over ours
            source.put(as_tensor(state[kind]))
    # By order, because a restarted job may be given other indices.
    for (kind, source), (saved_kind, saved) in zip(_sources(devices), state.get("devices", ())):
        if kind == saved_kind:
            source.put(as_tensor(saved))


def _current(devices: Iterable[Any]) -> list[Any]:
    """Where a tensor goes whose device has no index."""
    return list(map(torch.device, {"cuda", *(one.type for one in devices)}))


def _sources(devices: Iterable[Any]) -> list[tuple[str, RandomSource]]:
    sources = ((one.type, random_source(one)) for one in devices)
    return [(kind, source) for kind, source in sources if source is not None]


def as_text(state: Any) -> Any:
    return state if isinstance(state, int) else bytes(state.cpu().numpy()).hex()


def as_tensor(state: Any) -> Any:
    if isinstance(state, str):
        return torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)
    return state
