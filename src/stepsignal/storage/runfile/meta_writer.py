"""Keeps a run's meta file up to date. A failure here never disturbs training."""

from __future__ import annotations

import json
import os
import platform
from contextlib import suppress
from pathlib import Path
from time import time
from typing import Any, Callable

from stepsignal.process.origin import git_commit, package_versions
from stepsignal.storage.local import RefusedError, retry_while_in_use
from stepsignal.storage.runfile import meta
from stepsignal.support.config import as_config
from stepsignal.support.errors import logger
from stepsignal.support.paths import kept_name

_MOST_STARTS = 1000


class MetaWriter:
    """Writes the meta file during one start of a run. Its maker must hold the run file's lock."""

    def __init__(self, run_path: str) -> None:
        self._run_path, self._path = run_path, meta.meta_path(run_path)
        self._earlier = earlier = meta.read_meta(run_path)
        self._run_id, self._config = earlier.run_id, earlier.config
        # An evaluation is listed only until the next start, since there may be one each epoch.
        self._starts = [start for start in earlier.starts if start.get("phase") == "train"]
        for start in self._starts:
            if start.get("run_id") == earlier.run_id:
                start.setdefault("config", earlier.config)  # release 0.2 kept only the latest
            if isinstance(start.get("config"), dict):
                start["config"] = as_config(start["config"])  # release 0.2 masked fewer secrets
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
        self._must_move_unreadable = bool(earlier.problem)
        self._has_warned = False
        #: True while the last write has failed.
        self.is_behind = False
        #: What the file held before this start first wrote to it, or [] if it did not exist.
        self._original: list[bytes] | None = None

    @property
    def branched_at(self) -> int:
        """The step at which an earlier start began from another run's snapshot, or else 0."""
        parents = (start.get("parent") for start in reversed(self._starts))
        steps = (parent.get("step") for parent in parents if isinstance(parent, dict))
        return next((step for step in steps if isinstance(step, int)), 0)

    def note_kill(self, last_train_step: Callable[[], int]) -> None:
        """If the training before this start never ended, note the last step that it has written."""
        if self._starts and self._starts[-1].get("state") == meta.RUNNING:
            with suppress(OSError, ValueError):  # a damaged run file is reported by its writer
                self._starts[-1].setdefault("killed_at", last_train_step())

    def describe(self, run_id: str, config: dict[str, Any], has_trained: bool) -> None:
        """Set this start's run id and config.

        They become the file's own once this start has written training rows, or if the file
        described no run. A run that is resumed without a config keeps the one that it had.
        """
        self.start.update(run_id=run_id, config=as_config(config))
        if has_trained or not (self._earlier.run_id or self._earlier.status):
            is_same = run_id == self._earlier.run_id
            earlier_config = self._earlier.config if is_same else {}
            self._run_id = run_id
            self._config = config or earlier_config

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
            if self._original is None:
                self._original = (
                    [Path(self._path).read_bytes()] if os.path.exists(self._path) else []
                )
            self._move_unreadable()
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

    def undo_writes(self) -> None:
        """Leave the file as this start found it."""
        with suppress(OSError):
            if self._original:
                self._store(self._original[0])
            elif self._original is not None:
                os.remove(self._path)

    def _store(self, content: bytes) -> None:
        partial = Path(f"{self._path}.partial")
        partial.write_bytes(content)
        try:
            retry_while_in_use(os.replace, partial, self._path)
        except RefusedError:
            with suppress(OSError):
                partial.unlink()
            # Another program has the file open, so overwrite all of the old text in one write.
            with open(self._path, "r+b", buffering=0) as file:
                file.write(content.ljust(os.path.getsize(self._path)))

    def _move_unreadable(self) -> None:
        if self._must_move_unreadable:
            kept = kept_name(self._path)
            os.rename(self._path, kept)
            self._must_move_unreadable = False
            logger.warning("%s, so it moves to %s", self._earlier.problem, kept)
