from __future__ import annotations

from pathlib import Path
from typing import Any, Callable

import numpy as np

from stepsignal.controls import Controls
from stepsignal.testing.check.rig import Rig


class NumpyRig(Rig):
    framework = f"NumPy {np.__version__}"
    device_name = "cpu"

    def put(self, array: Any) -> Any:
        return np.array(array)

    def seeded(self, seed: int) -> tuple[Controls, Callable[[], Any]]:
        np.random.seed(seed)
        controls = Controls(save=lambda path: Path(path).touch(), load=lambda path: None)
        return controls, np.random.rand


def make(device: str | None) -> Rig:
    if device not in (None, "cpu"):
        raise ValueError("NumPy has only the device cpu")
    return NumpyRig()
