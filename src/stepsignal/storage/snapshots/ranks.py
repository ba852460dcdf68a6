"""The files in a snapshot that hold what each rank has for itself."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Optional, Sequence, Tuple

#: The library's own, JSON-safe; and what `Controls.rank_state` gave.
RankState = Tuple[Any, Optional[bytes]]


def write_ranks(folder: str, states: Sequence[RankState]) -> None:
    for rank, (own, of_controls) in enumerate(states):
        Path(folder, f"rank-{rank}.json").write_text(json.dumps(own))
        if of_controls is not None:
            Path(folder, f"rank-{rank}.bin").write_bytes(of_controls)


def read_rank(folder: str, rank: int) -> RankState:
    own, of_controls = Path(folder, f"rank-{rank}.json"), Path(folder, f"rank-{rank}.bin")
    return (
        json.loads(own.read_bytes()) if own.exists() else None,
        of_controls.read_bytes() if of_controls.exists() else None,
    )
