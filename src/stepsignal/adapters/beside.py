"""The tracker's state in a file, for a trainer whose own checkpoints cannot hold it."""

from __future__ import annotations

import json
import os
import warnings
from pathlib import Path

from stepsignal.core.tracker import Tracker
from stepsignal.storage.snapshots.folder import sync


def save_state(tracker: Tracker, path: str) -> None:
    """A kill leaves the file whole, or as it was."""
    partial = Path(f"{path}.partial")
    partial.write_text(json.dumps(tracker.state_dict()))
    sync(partial)
    os.replace(partial, path)


def load_state(tracker: Tracker, path: str, step: int) -> bool:
    """Go on from the state of the checkpoint at ``step``. Return False if there is none."""
    try:
        state = json.loads(Path(path).read_bytes())
        if not isinstance(state, dict):
            raise ValueError("it holds no JSON object")
    except FileNotFoundError:
        return False
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}); remove it to go on without it") from None
    if state.get("step") != step:
        warnings.warn(
            f"{path} is of step {state.get('step')}, and the checkpoint of step {step}, so "
            "patience and best scores start afresh",
            stacklevel=2,
        )
        return False
    tracker.load_state_dict(state)
    return True
