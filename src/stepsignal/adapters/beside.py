"""Keeps the tracker's state in a file, for a trainer whose own checkpoints cannot hold it."""

from __future__ import annotations

import json
import os
import warnings
from pathlib import Path
from typing import Any

from stepsignal.storage.local import RefusedError, retry_while_in_use, sync
from stepsignal.support.errors import logger
from stepsignal.tracker import Tracker


def save_state(tracker: Tracker, path: str, **notes: Any) -> None:
    """Write the tracker's state to ``path``, with the adapter's ``notes`` as further keys.

    If the process is killed meanwhile, the file is either complete or unchanged.
    """
    partial = Path(f"{path}.partial")
    partial.write_text(json.dumps({**tracker.state_dict(), **notes}))
    sync(partial)
    try:
        retry_while_in_use(os.replace, partial, path)
    except RefusedError as error:
        logger.warning("%s stays as it was until the next checkpoint: %s", path, error)


def read_state(path: str, step: int) -> dict[str, Any] | None:
    """Return the state saved with the checkpoint at ``step``, or None if there is none."""
    try:
        state = json.loads(Path(path).read_bytes())
        if not isinstance(state, dict):
            raise ValueError("it holds no JSON object")
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}); remove it to go on without it") from None
    if state.get("step") != step:
        warnings.warn(
            f"{path} is of step {state.get('step')}, and the checkpoint of step {step}, so "
            "patience and best scores start afresh; Resume and Snapshot keep both together",
            stacklevel=2,
        )
        return None
    return state


def load_state(tracker: Tracker, path: str, step: int) -> bool:
    """Load the state saved with the checkpoint at ``step``. Return False if there is none."""
    state = read_state(path, step)
    if state is not None:
        tracker.load_state_dict(state)
    return state is not None
