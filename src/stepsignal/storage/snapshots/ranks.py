"""The files in a snapshot that hold each rank's own state."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


def files_of_rank(rank: int, library_state: Any, controls_state: bytes | None) -> dict[str, bytes]:
    """Return the contents of a rank's files, by name.

    ``library_state`` is JSON-safe, and ``controls_state`` comes from `Controls.rank_state`.
    """
    files = {f"rank-{rank}.json": json.dumps(library_state).encode()}
    if controls_state is not None:
        files[f"rank-{rank}.bin"] = bytes(controls_state)
    return files


def read_rank(folder: str, rank: int) -> tuple[Any, bytes | None]:
    """Return the two states that `files_of_rank` was given, or None for one that is missing."""
    library_file = Path(folder, f"rank-{rank}.json")
    controls_file = Path(folder, f"rank-{rank}.bin")
    return (
        json.loads(library_file.read_bytes()) if library_file.exists() else None,
        controls_file.read_bytes() if controls_file.exists() else None,
    )
