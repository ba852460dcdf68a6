"""The four environment variables that Ascend's runtime reads before each graph run."""

from __future__ import annotations

import math
import numbers
import os
from contextlib import suppress
from typing import Any

import numpy as np

STEP_NOW, TOTAL_STEP = "STEP_NOW", "TOTAL_STEP"
LOSS_NOW, TARGET_LOSS = "LOSS_NOW", "TARGET_LOSS"
NO_LOSS_YET = 0.0
LARGEST_STEP = 2**32 - 1
LONGEST_LOSS = 31  # characters


def step_text(what: str, value: Any) -> str:
    """Return a step as text that the runtime can parse. ``what`` names it in an error."""
    step = _one_number(what, value)
    if not (0 <= step <= LARGEST_STEP and step == int(step)):
        raise ValueError(
            f"{what} must be a whole number from 0 to {LARGEST_STEP}, which is all that "
            f"the Ascend runtime can parse; got {value!r}"
        )
    return str(int(step))


def loss_text(what: str, value: Any) -> str:
    """Return a finite loss as text, without an exponent unless it would be too long."""
    loss = _one_number(what, value)
    if not math.isfinite(loss):
        raise ValueError(f"{what} must be finite, got {value!r}")
    text: str = np.format_float_positional(float(loss), trim="0")
    return text if len(text) <= LONGEST_LOSS else repr(float(loss))


def publish_loss(value: Any) -> None:
    """Set the current loss. One that is not finite is skipped, since the runtime must parse it."""
    if math.isfinite(_one_number("the loss", value)):
        publish(LOSS_NOW, loss_text("the loss", value))


def publish(name: str, text: str) -> None:
    if os.environ.get(name) != text:
        os.environ[name] = text


def _one_number(what: str, value: Any) -> Any:
    number = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    if isinstance(number, str):  # as from a command line
        with suppress(ValueError):
            number = float(number)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{what} must be one number, got {value!r}")
    return number
