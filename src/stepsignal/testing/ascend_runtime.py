"""Imitates how Ascend's ``accelerate_train_mode`` reads the progress signal, by its manual."""

from __future__ import annotations

import os
import re

from stepsignal.progress import ascend_signal as signal
from stepsignal.support import checks

_LOW_PRECISION = {"fast": "float16", "fast1": "bfloat16"}
_RATIOS = {"step": (0.2, 0.9, 0.9), "loss": (1.01, 1.5, 1.05)}  # lowest, highest, default


class PrecisionRule:
    """Decides when to switch from low to full precision, by a mode such as ``fast|step|0.9``."""

    def __init__(self, mode: str) -> None:
        parts = mode.split("|")
        if len(parts) not in (2, 3):
            raise ValueError(f"accelerate_train_mode must look like 'fast|step|0.9', got {mode!r}")
        self.low_precision = _LOW_PRECISION[checks.one_of("its speed", parts[0], [*_LOW_PRECISION])]
        self._by = checks.one_of("its mode", parts[1], [*_RATIOS])
        lowest, highest, default = _RATIOS[self._by]
        has_ratio = len(parts) == 3 and parts[2] != ""
        self._ratio = float(parts[2]) if has_ratio else default
        if not lowest <= self._ratio <= highest:
            raise ValueError(f"its ratio must be from {lowest} to {highest}, got {self._ratio}")

    def switches(self, iterations_per_loop: int) -> bool:
        """Read the signal from the environment, and return whether it is time to switch."""
        if self._by == "step":
            step, total = _read_step(signal.STEP_NOW), _read_step(signal.TOTAL_STEP)
            return step >= int(self._ratio * total) or step + iterations_per_loop >= total
        loss, target = _read_loss(signal.LOSS_NOW), _read_loss(signal.TARGET_LOSS)
        return loss != signal.NO_LOSS_YET and loss <= self._ratio * target


def _read_step(name: str) -> int:
    step = int(_read(name, r"[0-9]+"))
    if step > signal.LARGEST_STEP:
        raise RuntimeError(f"the runtime cannot parse {name}={step}")
    return step


def _read_loss(name: str) -> float:
    text = _read(name, r"-?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?")
    if len(text) > signal.LONGEST_LOSS:
        raise RuntimeError(f"the runtime cannot parse {name}={text}, which is too long")
    return float(text)


def _read(name: str, pattern: str) -> str:
    text = os.environ.get(name)
    if text is None or not re.fullmatch(pattern, text):
        raise RuntimeError(f"the runtime cannot parse {name}={text!r}")
    return text
