"""The files in a snapshot that hold each rank's own state."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Optional, Sequence, Tuple

#: The library's JSON-safe state of a rank, and the bytes from `Controls.rank_state`.
RankState = Tuple[Any, Optional[bytes]]


def write_ranks(folder: str, states: Sequence[RankState]) -> None:
    for rank, (library_state, controls_state) in enumerate(states):
        Path(folder, f"rank-{rank}.json").write_text(json.dumps(library_state))
        if controls_state is not None:
            Path(folder, f"rank-{rank}.bin").write_bytes(controls_state)


def read_rank(folder: str, rank: int) -> RankState:
    library_file = Path(folder, f"rank-{rank}.json")
    controls_file = Path(folder, f"rank-{rank}.bin")
    return (
        json.loads(library_file.read_bytes()) if library_file.exists() else None,
        controls_file.read_bytes() if controls_file.exists() else None,
    )
