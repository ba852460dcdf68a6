"""Keeps a run's meta file up to date. A failure here never disturbs training."""

from __future__ import annotations

import json
import os
import platform
from contextlib import suppress
from pathlib import Path
from time import time
from typing import Any

from stepsignal.process.origin import git_commit, package_versions
from stepsignal.storage.local import RefusedError, patiently
from stepsignal.storage.runfile import meta
from stepsignal.support.config import as_config
from stepsignal.support.errors import logger
from stepsignal.support.paths import kept_name

_MOST_STARTS = 1000


class MetaWriter:
    """For one start. It is made by the holder of the run file's lock."""

    def __init__(self, run_path: str) -> None:
        self._run_path, self._path = run_path, meta.meta_path(run_path)
        self._earlier = earlier = meta.read_meta(run_path)
        self._run_id, self._config = earlier.run_id, earlier.config
        # An evaluation is listed only until the next start, since there may be one each epoch.
        self._starts = [one for one in earlier.starts if one.get("phase") == "train"]
        for start in self._starts:
            if start.get("run_id") == earlier.run_id:
                start.setdefault("config", earlier.config)  # release 0.2 kept only the latest
            if isinstance(start.get("config"), dict):
                start["config"] = as_config(start["config"])  # and it masked less
        if earlier.status and not earlier.starts:
            self._starts.append({"phase": "train", **earlier.status._asdict()})
        self.start: dict[str, Any] = {
            "state": meta.RUNNING,
            "reason": "",
            "started": time(),
            "git_commit": git_commit(),
            "packages": package_versions(),
            "host": platform.node(),
            "pid": os.getpid(),
        }
        self._must_move_aside, self._has_warned = bool(earlier.problem), False
        self.is_behind = False
        #: What the file held before this start first wrote to it, as a list of one item or none.
        self._found: list[bytes] | None = None

    def describe(self, run_id: str, config: dict[str, Any], has_trained: bool) -> None:
        """The run is that of the training rows. Resumed without a config, it keeps its own."""
        self.start.update(run_id=run_id, config=as_config(config))
        if has_trained or not (self._earlier.run_id or self._earlier.status):
            is_same = run_id == self._earlier.run_id
            self._run_id, self._config = run_id, config or (self._earlier.config if is_same else {})

    def write(self, **changes: Any) -> None:
        self.start.update(changes)
        starts = [*self._starts[1 - _MOST_STARTS :], self.start]
        trained = meta.last_training(starts, self._run_id)
        stored = {
            "version": meta.VERSION,
            "run_id": self._run_id,
            "config": as_config(self._config),  # the user may have added to it
            "git_commit": trained.get("git_commit"),
            "packages": trained.get("packages", {}),
            "starts": starts,
        }
        try:
            if self._found is None:
                self._found = [Path(self._path).read_bytes()] if os.path.exists(self._path) else []
            self._move_aside()
            self._store(json.dumps(stored).encode() + b"\n")
            self.is_behind = False
        except OSError as error:
            self.is_behind = True
            if not self._has_warned:
                self._has_warned = True
                logger.warning("could not write %s: %s", self._path, error)
        else:
            with suppress(OSError):
                meta.hidden_status_path(self._run_path).unlink()

    def take_back(self) -> None:
        """Leave the file as this start found it."""
        with suppress(OSError):
            if self._found:
                self._store(self._found[0])
            elif self._found is not None:
                os.remove(self._path)

    def _store(self, content: bytes) -> None:
        partial = Path(f"{self._path}.partial")
        partial.write_bytes(content)
        try:
            patiently(os.replace, partial, self._path)
        except RefusedError:
            with suppress(OSError):
                partial.unlink()
            # In one write that covers all of the old text, for whoever has it open.
            with open(self._path, "r+b", buffering=0) as file:
                file.write(content.ljust(os.path.getsize(self._path)))

    def _move_aside(self) -> None:
        if self._must_move_aside:
            kept = kept_name(self._path)
            os.rename(self._path, kept)
            self._must_move_aside = False
            logger.warning("%s, so it moves to %s", self._earlier.problem, kept)
