"""Turns images and histograms into the plain values that a run file holds."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from stepsignal.arrays.pending import Media
from stepsignal.rows.media import Histogram, Image
from stepsignal.rows.table import to_columns
from stepsignal.rows.window import Window
from stepsignal.storage.local import retry_while_in_use, sync
from stepsignal.storage.runfile.meta import sibling_path


def without_media(window: Window, run_path: str) -> tuple[Window, dict[str, bytes]]:
    """Return the window with plain values in place of media, and the PNGs to write, by path."""
    table, images = window.table, {}
    if not any(
        isinstance(value, Media) for values, _ in table.columns.values() for value in values
    ):
        return window, {}
    folder = sibling_path(run_path, ".media")
    rows: list[dict[str, Any]] = [{} for _ in table.steps]
    for name, column in table.columns.items():
        for value, row in zip(*column):
            if isinstance(value, Histogram):
                rows[row].update({f"{name}/counts": value.counts, f"{name}/edges": value.edges})
            elif isinstance(value, Image):
                file_name = value.file_name(name, table.steps[row])
                images[os.path.join(folder, file_name)] = value.png()
                rows[row][name] = f"{os.path.basename(folder)}/{file_name}"
            else:
                rows[row][name] = value
    return Window(window.phase, table._replace(columns=to_columns(rows))), images


def write_images(images: dict[str, bytes]) -> None:
    """Write and sync the images, so that they are on the disk before any row names them."""
    for path, png in images.items():
        if os.path.isfile(path) and retry_while_in_use(Path(path).read_bytes) == png:
            continue  # a resumed run has made it again, and a viewer may have it open
        os.makedirs(os.path.dirname(path), exist_ok=True)
        retry_while_in_use(Path(path).write_bytes, png)
        sync(path)
