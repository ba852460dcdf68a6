from __future__ import annotations

from typing import Any, Callable

import torch

from stepsignal.adapters.torch import TorchControls
from stepsignal.controls import Controls
from stepsignal.testing.check.rig import Rig


class TorchRig(Rig):
    framework = f"PyTorch {torch.__version__}"

    def __init__(self, device: str | None) -> None:
        self._device = torch.empty(0, device=device or _accelerator()).device
        name_of = getattr(getattr(torch, self._device.type, None), "get_device_name", None)
        self.device_name = f"{self._device} {name_of(self._device) if name_of else ''}"

    def put(self, array: Any) -> Any:
        return torch.from_numpy(array).to(self._device, copy=True)

    def seeded(self, seed: int) -> tuple[Controls, Callable[[], Any]]:
        torch.manual_seed(seed)
        controls = TorchControls(model=torch.nn.Linear(1, 1, device=self._device))
        return controls, lambda: torch.rand((), device=self._device)


def _accelerator() -> Any:
    if hasattr(torch, "accelerator") and torch.accelerator.is_available():
        return torch.accelerator.current_accelerator()
    return "cuda" if torch.cuda.is_available() else "cpu"


make = TorchRig
