"""Which run this is."""

from __future__ import annotations

from typing import Any

from stepsignal.process.identity import new_run_id
from stepsignal.support.part import Part


class RunIdentity(Part):
    """The run's id, which its snapshots and its meta file carry."""

    def __init__(self) -> None:
        self._run_id: str | None = None
        #: Whether it has resumed from a state without an id, so that such snapshots are its own.
        self.inherits = False
        #: The snapshot of another run that this one began from, if that happened in this process.
        self.parent: dict[str, Any] | None = None

    @property
    def run_id(self) -> str:
        # It is drawn at first use, so that a copy of an unused tracker is another run.
        self._run_id = self._run_id or new_run_id()
        return self._run_id

    def adopt(self, run_id: str) -> None:
        """Take on rank 0's id."""
        self._run_id = run_id

    def load(self, run_id: str | None, inherits: bool) -> None:
        """Take on a saved state's id. The states of release 0.1 have none."""
        self._run_id = run_id or self._run_id
        self.inherits = inherits or not run_id

    def note_parent(self, path: str, run_id: str | None, step: int) -> None:
        self.parent = {"path": path, "run_id": run_id, "step": step}
