"""Reads ``<stem>.meta.json``, which has a run's config and status. See docs/formats.md."""

from __future__ import annotations

import json
import math
import os
import platform
from pathlib import Path
from typing import Any, NamedTuple

from stepsignal.storage.local import retry_while_in_use
from stepsignal.storage.remote import store
from stepsignal.support.config import as_config
from stepsignal.support.paths import is_url, resolved
from stepsignal.support.stops import DIVERGED, FAILED, FINISHED, INTERRUPTED
from stepsignal.support.system import is_alive

VERSION = 1
RUNNING = "running"


class Status(NamedTuple):
    state: str
    reason: str = ""
    total_steps: int = 0  # 0 if unknown
    host: str = ""
    pid: int = 0

    def __str__(self) -> str:
        return f"{self.state} ({self.reason})" if self.reason else self.state


#: The status of a run that ended without a chance to say so.
KILLED = Status(INTERRUPTED, "its process is gone")


class Meta(NamedTuple):
    run_id: str
    config: dict[str, Any]
    starts: list[dict[str, Any]]
    #: The status of the run's training, if it is known.
    status: Status | None
    #: Why the file could not be read. It is empty if the file was read, or does not exist.
    problem: str


def sibling_path(run_path: str | os.PathLike[str], suffix: str) -> str:
    """Return the run file's path with ``suffix`` in place of its extension."""
    path = resolved(run_path)
    stem, extension = os.path.splitext(path)
    return (stem if extension[1:].isalpha() else path) + suffix  # lr0.1 and lr0.2 share no stem


def meta_path(run_path: str | os.PathLike[str]) -> str:
    return sibling_path(run_path, ".meta.json")


def hidden_status_path(run_path: str | os.PathLike[str]) -> Path:
    """Return the path at which release 0.1 kept a `Status`."""
    path = Path(os.path.realpath(run_path))
    return path.with_name(f".{path.name}.status")


def read_meta(run_path: str | os.PathLike[str]) -> Meta:
    """Read a run's meta file. It never raises: what is missing or damaged is left empty."""
    stored, problem = _load(meta_path(run_path))
    if stored is not None and stored.get("version") != VERSION:
        stored, problem = None, f"is not of version {VERSION}"
    starts = [start for start in _field(stored, "starts", list) if isinstance(start, dict)]
    run_id, config = _field(stored, "run_id", str), {}
    try:
        config = as_config(_field(stored, "config", dict))  # release 0.2 masked fewer secrets
    except ValueError as error:
        problem = f"cannot be read ({error})"
    if problem:  # a page may show this, so it names no folder that the caller did not
        problem = f"{os.path.basename(meta_path(run_path))} of {os.fspath(run_path)} {problem}"
    if starts:
        last: dict[str, Any] | None = last_training(starts, run_id)
    else:
        last = None if is_url(resolved(run_path)) else _load(str(hidden_status_path(run_path)))[0]
    return Meta(run_id, config, starts, _status_of(last), problem)


def last_training(starts: list[dict[str, Any]], run_id: str) -> dict[str, Any]:
    """Return the last start that trained this run; failing that, any run; or else the last start.

    A script that opened the file as another run, only to evaluate, must not hide the training.
    """
    trainings = [start for start in starts if start.get("phase") == "train"]
    own_trainings = [start for start in trainings if start.get("run_id", run_id) == run_id]
    return (own_trainings or trainings or starts)[-1]


def read_status(run_path: str) -> Status:
    """Return the status of the file's last writer while it runs, and afterwards the training's."""
    meta = read_meta(run_path)
    latest = _status_of(meta.starts[-1]) if meta.starts else None
    if latest and latest.state == RUNNING:
        return latest
    return meta.status or Status(FINISHED)


def _load(path: str) -> tuple[dict[str, Any] | None, str]:
    """Return a file's JSON object or None, and what is wrong with it, such as "is no JSON"."""
    try:
        content = store.read(path) if is_url(path) else retry_while_in_use(Path(path).read_bytes)
        if content is None:
            return None, ""
        stored = json.loads(content, parse_constant=str, parse_float=_finite_or_text)
    except (FileNotFoundError, NotADirectoryError):
        return None, ""
    except (OSError, ValueError, RecursionError) as error:
        return None, f"cannot be read ({getattr(error, 'strerror', None) or error})"
    return (stored, "") if isinstance(stored, dict) else (None, "is no JSON object")


def _finite_or_text(text: str) -> float | str:
    return float(text) if math.isfinite(float(text)) else text


def _field(stored: dict[str, Any] | None, name: str, kind: type) -> Any:
    """Return a field, or an empty value of ``kind`` if it is missing or has another type."""
    value = (stored or {}).get(name)
    return value if isinstance(value, kind) else kind()


def _status_of(start: dict[str, Any] | None) -> Status | None:
    kinds = zip(Status._fields, (str, str, int, str, int))
    status = Status._make(_field(start, name, kind) for name, kind in kinds)
    if status.state == RUNNING and status.host == platform.node() and not is_alive(status.pid):
        return status._replace(state=KILLED.state, reason=KILLED.reason)
    return status if status.state in (RUNNING, FINISHED, INTERRUPTED, FAILED, DIVERGED) else None
