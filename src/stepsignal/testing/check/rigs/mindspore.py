from __future__ import annotations

from typing import Any, Callable

import mindspore as ms
import numpy as np

from stepsignal.adapters.mindspore import MindSporeControls
from stepsignal.controls import Controls
from stepsignal.testing.check.rig import Rig


class MindSporeRig(Rig):
    framework = f"MindSpore {ms.__version__}"

    def __init__(self, device: str | None) -> None:
        if device is not None:
            target, _, index = device.partition(":")
            ms.set_device(target, int(index) if index else None)
        self.device_name = ms.get_context("device_target")

    def put(self, array: Any) -> Any:
        return ms.ops.Identity()(ms.Tensor(array))  # a tensor stays on the host until an op runs

    def variable(self, array: Any) -> Any:
        return ms.Parameter(ms.Tensor(array))

    def overwrite(self, variable: Any) -> Any:
        ms.ops.Assign()(variable, variable + 1)
        return variable

    def seeded(self, seed: int) -> tuple[Controls, Callable[[], Any]]:
        ms.manual_seed(seed)
        np.random.seed(seed)
        return MindSporeControls(network=ms.nn.Dense(1, 1)), self._draw

    def _draw(self) -> Any:
        """Draw a random number, with NumPy unless the device is Ascend.

        Only on Ascend can MindSpore draw from a generator whose state can be saved.
        """
        if self.device_name == "Ascend":
            return ms.mint.rand(1)[0]
        return self.put(np.array(np.random.rand(), np.float32))


make = MindSporeRig
