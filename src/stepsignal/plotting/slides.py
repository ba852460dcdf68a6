"""Chooses the images and texts that fit into a page, and reads the images' files."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import Any

from stepsignal.arrays.pictures import data_url
from stepsignal.plotting.run import Run
from stepsignal.rows.media import Image
from stepsignal.sinks.text import printable
from stepsignal.storage.remote import store
from stepsignal.support.paths import is_url, resolved

_BYTES = 8 * 10**6
_LONGEST_SIDE = 800  # in pixels
# How a run file names an image. Nothing else is opened, whatever path a recorded text may hold.
_IMAGE_PATH = re.compile(r"[^/\\:]+\.media/[\w-]+\.png")


def galleries(runs: list[Run]) -> tuple[list[dict[str, Any]], list[str]]:
    """Return each name's slides, and a note if any were left out.

    The last slide of every run and name comes first. Then the gaps are halved while there is room.
    """
    candidates = []
    for index, run in enumerate(runs):
        for name, slides in run.slides.items():
            for from_end, (step, value) in enumerate(reversed(slides.kept)):
                # Every 64th slide from the end has its turn first, then every 32nd, and so on.
                turn = -(from_end & -from_end) if from_end else -math.inf
                candidates.append((turn, index, name, -from_end, step, value))
    found: dict[str, list[dict[str, Any]]] = {name: [] for run in runs for name in run.slides}
    room = _BYTES
    for _, index, name, order, step, value in sorted(candidates, key=lambda one: one[:2]):
        kind, content = _content(runs[index], value)
        room -= len(content) + 60
        if room < 0:
            break
        found[name].append({"run": index, "step": step, "order": order, kind: content})
    total = sum(slides.count for run in runs for slides in run.slides.values())
    count = sum(map(len, found.values()))
    note = f"{total - count:,} of the {total:,} images and texts are left out."
    shown = [{"name": printable(name), "slides": own} for name, own in found.items() if own]
    return shown, [note] if count < total else []


def _content(run: Run, value: Image | str) -> tuple[str, str]:
    """Return "image" and a data URL, or "text" and the text."""
    import PIL.Image

    if isinstance(value, Image):
        return "image", value.as_url(_LONGEST_SIDE)
    if run.meta is not None and _IMAGE_PATH.fullmatch(value):
        path = f"{os.path.dirname(resolved(run.path))}/{value}"
        try:
            png = (store.read(path) or b"") if is_url(path) else Path(path).read_bytes()
            return "image", data_url(png, _LONGEST_SIDE)
        except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError):
            value += " is missing or damaged"
    return "text", value.encode(errors="backslashreplace").decode()
