"""Lays out tables for a terminal."""

from __future__ import annotations

from typing import Sequence

from tqdm.utils import disp_len  # counts a Chinese character as two

_GAP = "  "


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each row, with the cells padded so that the columns line up."""
    widths = _widths(table)
    padded = ((cell + " " * (n - disp_len(cell)) for cell, n in zip(row, widths)) for row in table)
    return [_GAP.join(cells).rstrip() for cells in padded]


def wrapped(table: Sequence[Sequence[str]], line_width: float) -> str:
    """Return the table as text. Columns that do not fit continue below, with the first repeated."""
    first_width, *widths = _widths(table)
    parts: list[list[int]] = []
    used = 0
    for column, width in enumerate(widths, 1):
        if not parts or used + len(_GAP) + width > line_width:
            parts.append([0])
            used = first_width
        parts[-1].append(column)
        used += len(_GAP) + width
    subtables = ([[row[column] for column in part] for row in table] for part in parts)
    return "\n\n".join("\n".join(aligned(subtable)) for subtable in subtables)


def _widths(table: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(disp_len, column)) for column in zip(*table)]
