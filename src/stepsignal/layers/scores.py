"""Notices validations, and notices when they come without the score that a trigger waits for."""

from __future__ import annotations

import warnings
from enum import IntEnum
from typing import Any, Sequence

from stepsignal.core.layer import Layer
from stepsignal.core.progress import Phase, Progress
from stepsignal.core.protocols import WatchesName
from stepsignal.core.windows import Windows
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.protocols import WaitsForScore
from stepsignal.layers.validations import Validations
from stepsignal.rows.closed import ClosedWindow
from stepsignal.rows.names import is_log
from stepsignal.support.errors import logger

_MOST_NAMES_SHOWN = 30


class _Seen(IntEnum):
    """The strongest sign so far that the script validates."""

    NOTHING = 0
    #: Some report of numbers. It may be a validation whose names the user has got wrong.
    NUMBERS = 1
    VALIDATION = 2


class Scores(Layer):
    def __init__(
        self,
        progress: Progress,
        triggers: Sequence[object],
        validations: Validations,
        outcome: RunOutcome,
    ) -> None:
        self._progress = progress
        self._validations = validations
        self._outcome = outcome
        self._waiting = [one for one in triggers if isinstance(one, WaitsForScore)]
        watched = (getattr(one, "name", "") for one in triggers if isinstance(one, WatchesName))
        self._watched = {name for name in watched if not is_log([name])}
        #: The first names that were reported, in order, for the messages.
        self._reported: dict[str, None] = {}
        self._seen = _Seen.NOTHING
        #: Whether that sign has grown stronger since the triggers were last looked at.
        self._is_check_due = False

    def _note_report(self, report: ClosedWindow) -> None:
        columns = report.table.columns
        numbers = [name for name in columns if isinstance(columns[name].values[-1], (int, float))]
        if any(
            report.is_of_evaluation or name in self._watched or name.startswith("eval/")
            for name in numbers
        ):
            self._validations.note_validation()
            seen = _Seen.VALIDATION
        elif numbers and not is_log(numbers):
            seen = _Seen.NUMBERS
        else:
            return
        if len(self._reported) < _MOST_NAMES_SHOWN:
            self._reported.update(dict.fromkeys(numbers[:_MOST_NAMES_SHOWN]))
        if seen > self._seen:
            self._seen, self._is_check_due = seen, True

    def _warn_of_missing(self) -> None:
        """Warn of each score that has not come. A validation may make several reports first."""
        self._is_check_due = False
        for problem in self._problems():
            warnings.warn(f"{problem}. Watch one of those, unless it comes later", stacklevel=2)

    def _problems(self) -> list[str]:
        seen = f"; the names reported are {list(self._reported)}" if self._reported else ""
        return [
            f"{type(trigger).__name__} watches {trigger.name!r}, which has not appeared{seen}"
            for trigger in self._waiting
            # A report that came while a rollback waited was kept from the triggers.
            if not trigger.has_had_score and trigger.name not in self._reported
        ]

    # Hooks

    def screen_windows(self, tracker: Any, windows: list[ClosedWindow]) -> None:
        for window in windows:
            if window.phase == "report" and window.steers:
                self._note_report(window)

    def before_step_end(self, phase: Phase) -> None:
        if self._is_check_due and phase.trains:
            self._warn_of_missing()

    def phase_ending(self, tracker: Any, phase: Phase, error: BaseException | None) -> None:
        is_inside_training = self._progress.is_training and not phase.trains
        if self._is_check_due and error is None and not is_inside_training:
            self._warn_of_missing()

    def check_training(self, tracker: Any) -> None:
        """Raise if training has finished, and has been saved, without a score that was due."""
        if not self._outcome.has_finished_its_work:
            return
        Windows.of(tracker).unused_rules.warn_at_end()
        # A run that was stopped may not have got as far as its first validation.
        was_due = self._seen >= (_Seen.VALIDATION if tracker.stop_requested else _Seen.NUMBERS)
        for problem in self._problems():
            if was_due:
                raise ValueError(
                    f"{problem}. Watch one of those; or if the score comes only after training, "
                    "put `with tracker:` around both"
                )
            logger.warning("%s; report it in training, or in an evaluation that follows", problem)
