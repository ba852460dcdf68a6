"""The W&B run that a sink writes to: the user's active one, or one that the sink starts."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from stepsignal.support.errors import logger
from stepsignal.support.stops import FINISHED, INTERRUPTED, Outcome

_EXIT_CODES = {FINISHED: 0, INTERRUPTED: 255}  # W&B shows 255 as killed, and any other as failed


class Connection:
    def __init__(self, wandb: Any) -> None:
        self.wandb = wandb
        #: W&B's own object, or None until a run has been found or started.
        self.run: Any = wandb.run
        self._has_started_run = self._has_warned = False
        self._is_global = True  # whether the run is ``wandb.run`` for as long as it is open

    def find_active_run(self) -> None:
        if self.run is None:
            self.run = self.wandb.run

    def start_run(self, run_id: str) -> str:
        """Start the run with this id, or continue it if it exists. Return the id that it has."""
        self.run = self.wandb.init(id=run_id, resume="allow")
        self._has_started_run = True
        self._is_global = self.wandb.run is self.run  # not with reinit="create_new"
        return str(self.run.id)

    def is_open(self) -> bool:
        """Return whether the run is still open, and warn once if it is not."""
        if self._is_finished() and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "W&B's run %s was finished before the tracker, and gets no more rows; "
                "call wandb.finish() after the tracker's block",
                self.run.id,
            )
        return not self._is_finished()

    def _is_finished(self) -> bool:
        return self._is_global and self.wandb.run is not self.run

    def close(self, outcome: Outcome) -> None:
        """Put the outcome into the run's summary, and finish the run if it was started here."""
        if self._is_finished():
            return
        self.run.summary.update(
            {f"stepsignal/{key}": value for key, value in outcome._asdict().items()}
        )
        if self._has_started_run:
            self.run.finish(exit_code=_EXIT_CODES.get(outcome.state, 1))

    def read_note(self, name: str) -> str | None:
        """Return the text that `write_note` has left under this name, if there is any.

        An online run has it in its summary. An offline run cannot be asked, so a file has it.
        """
        if not self.run.offline:
            note: str | None = self.run.summary.get(name)
            return note
        with suppress(FileNotFoundError):
            return self._note_file(name).read_text()
        return None

    def write_note(self, name: str, note: str) -> None:
        if self.run.offline:
            partial = self._note_file(name).with_suffix(".partial")
            partial.write_text(note)
            partial.replace(self._note_file(name))
        else:
            self.run.summary[name] = note

    def _note_file(self, name: str) -> Path:
        return Path(self.run.settings.wandb_dir, f"{name}-{self.run.id}.json")
