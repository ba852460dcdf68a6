"""Shows rows as an HTML table in a notebook."""

from __future__ import annotations

from html import escape
from typing import Any, Sequence

import numpy as np

_MOST_COLUMNS = 20
_LONGEST_TEXT = 80
_THUMBNAIL_SIDE = 96
_IMAGE_STYLE = 'style="width: 96px; max-height: 96px; object-fit: contain"'


def table_html(caption: str, names: Sequence[str], rows: Sequence[dict[str, Any] | None]) -> str:
    """Return a table with these columns. A row of None stands for rows that are left out."""
    if len(names) > _MOST_COLUMNS:
        caption += f"; {len(names) - _MOST_COLUMNS:,} more names are not shown"
    names = names[:_MOST_COLUMNS]
    head = "".join(f"<th>{_cell(name)}</th>" for name in names)
    cells = (("..." if row is None else _cell(row.get(name, "")) for name in names) for row in rows)
    body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in cells)
    # The classes keep a notebook from reading a formula between dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x: auto">'
        f"<p>{escape(caption)}</p><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        "</div>"
    )


def _cell(value: Any) -> str:
    if hasattr(value, "as_url"):
        return f'<img src="{value.as_url(_THUMBNAIL_SIDE)}" alt="an image" {_IMAGE_STYLE}>'
    if isinstance(value, np.ndarray):
        return f"array{list(value.shape)}"
    text = f"{value:.6g}" if isinstance(value, (float, complex)) else str(value)
    text = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
    return escape(text.encode(errors="backslashreplace").decode())
