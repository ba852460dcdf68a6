"""PyTorch's random state, as text. Release 0.1 saved tensors, which are taken too."""

from __future__ import annotations

from typing import Any, Iterable

import torch


def random_state(devices: Iterable[Any] = ()) -> dict[str, Any]:
    """The CPU's, the current CUDA device's, and that of each of ``devices``."""
    cuda = as_text(torch.cuda.get_rng_state()) if torch.cuda.is_initialized() else None
    others = [[one.type, as_text(module.get_rng_state(one))] for one, module in _modules(devices)]
    return {"cpu": as_text(torch.get_rng_state()), "cuda": cuda, "devices": others}


def set_random_state(state: dict[str, Any], devices: Iterable[Any] = ()) -> None:
    torch.set_rng_state(as_tensor(state["cpu"]))
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(as_tensor(state["cuda"]))
    # By order, because a restarted job may be given other indices.
    for (device, module), (kind, saved) in zip(_modules(devices), state.get("devices", ())):
        if kind == device.type:
            module.set_rng_state(as_tensor(saved), device)


def _modules(devices: Iterable[Any]) -> list[tuple[Any, Any]]:
    modules = ((one, getattr(torch, one.type, None)) for one in sorted(devices, key=str))
    return [(device, module) for device, module in modules if hasattr(module, "get_rng_state")]


def as_text(state: Any) -> str:
    return bytes(state.cpu().numpy()).hex()


def as_tensor(state: Any) -> Any:
    if isinstance(state, str):
        return torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)
    return state
