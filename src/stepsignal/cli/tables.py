"""Tables for a terminal."""

from __future__ import annotations

from typing import Sequence

from tqdm.utils import disp_len  # counts a Chinese character as two

_GAP = "  "


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = _widths(table)
    padded = ((cell + " " * (n - disp_len(cell)) for cell, n in zip(row, widths)) for row in table)
    return [_GAP.join(cells).rstrip() for cells in padded]


def folded(table: Sequence[Sequence[str]], room: float) -> str:
    """Columns that do not fit go on below, beside a copy of the first."""
    first, *widths = _widths(table)
    parts: list[list[int]] = []
    used = 0
    for column, width in enumerate(widths, 1):
        if not parts or used + len(_GAP) + width > room:
            parts.append([0])
            used = first
        parts[-1].append(column)
        used += len(_GAP) + width
    tables = ([[row[column] for column in part] for row in table] for part in parts)
    return "\n\n".join("\n".join(aligned(one)) for one in tables)


def _widths(table: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(disp_len, column)) for column in zip(*table)]
