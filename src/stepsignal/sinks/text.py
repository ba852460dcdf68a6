"""Formats values as short text that is safe to show in a terminal."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

_LONGEST_TEXT = 40


def printable(text: str) -> str:
    """Spell out control codes, which a terminal would otherwise obey."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"array{list(value.shape)}"
    if isinstance(value, (float, complex)):
        return f"{value:.5g}"
    text = str(value)
    return printable(text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "...")


def format_values(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{printable(name)}={format_value(value)}" for name, value in values.items())
