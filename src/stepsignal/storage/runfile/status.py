"""A hidden file beside the run file, for what no row says: the total, and how the run ended."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

RUNNING, FINISHED, INTERRUPTED = "running", "finished", "interrupted"


class Status(NamedTuple):
    state: str
    reason: str = ""
    total_steps: int = 0  # 0 if unknown
    host: str = ""
    pid: int = 0


def write_status(run_path: str, state: str, reason: str, total_steps: int | None) -> None:
    """It serves only `stepsignal watch`, so a failure must not disturb training."""
    path = _path_of(run_path)
    status = Status(state, reason, total_steps or 0, _host(), os.getpid())
    with contextlib.suppress(OSError):
        Path(f"{path}.partial").write_text(json.dumps(status._asdict()))
        os.replace(f"{path}.partial", path)


def read_status(run_path: str) -> Status:
    try:
        stored = json.loads(_path_of(run_path).read_bytes())
        kinds = (str, str, int, str, int)
        status = Status._make(kind(stored[name]) for kind, name in zip(kinds, Status._fields))
    except (OSError, ValueError, KeyError, TypeError):
        return Status(FINISHED)
    if status.state == RUNNING and _is_gone(status):
        return status._replace(state=INTERRUPTED, reason="its process is gone")
    return status


def _is_gone(status: Status) -> bool:
    if not status.host or status.host != _host():
        return False
    try:
        os.kill(status.pid, 0)
    except (OSError, OverflowError) as error:
        return not isinstance(error, PermissionError)
    return False


def _host() -> str:
    return os.uname().nodename if os.name == "posix" else ""


def _path_of(run_path: str) -> Path:
    path = Path(os.path.realpath(run_path))
    return path.with_name(f".{path.name}.status")
