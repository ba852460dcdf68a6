"""Knows whether a training had validations, and whether they brought the scores that steer it.

An evaluation outside training steers only if the training before it had no validation of its own,
as when a script alternates training and evaluation. Otherwise it is likely to be of a test set.
"""

from __future__ import annotations

import warnings
from typing import Any, Iterable, Mapping, Sequence

from stepsignal.core.protocols import WaitsForScore, WatchesName
from stepsignal.rows.table import Column
from stepsignal.support.errors import logger

# Rollback and Averages report under the first two. The log of transformers has the third.
_OF_LOGS = ("rollback/", "epoch/", "learning_rate")
_MOST_NAMES_SHOWN = 30


def is_log(names: Iterable[str]) -> bool:
    """Whether a report with these names tells of training itself, and scores nothing."""
    return any(name.startswith(_OF_LOGS) for name in names)


def as_test_results(values: Mapping[str, Any]) -> dict[str, Any]:
    """Name each value ``test/<name>``, without a leading ``eval/`` unless two would then clash."""
    short = {
        name[5:] if name.startswith(("test/", "eval/")) else name: value
        for name, value in values.items()
    }
    return {
        f"test/{name}": one
        for name, one in (short if len(short) == len(values) else values).items()
    }


class _Training:
    def __init__(self, depth: int, first_step: int) -> None:
        self.depth = depth  # of its phase among those that are open
        self.first_step = first_step
        self.has_validated = False


class Validations:
    """Steps are counted as in ``Phase.recorded``. A trainer's training may lie inside the run's."""

    def __init__(self) -> None:
        self._open: list[_Training] = []
        self._last_had_one = False
        self._ended_at: int | None = None

    def begin_training(self, depth: int, steps: int, is_of_trainer: bool) -> None:
        """A bare ``with tracker:`` block may hold nothing but a test of the last training."""
        self._open.append(_Training(depth, steps))
        if is_of_trainer:
            self._ended_at = None

    def note_validation(self) -> None:
        for training in self._open:
            training.has_validated = True

    def leave_phase(self, depth: int, steps: int) -> None:
        """A training without a step, as that of a finished run, leaves the earlier answer."""
        if self._open and self._open[-1].depth == depth:
            training, self._ended_at = self._open.pop(), steps
            if steps > training.first_step or training.has_validated:
                self._last_had_one = training.has_validated

    def follows_training(self, steps: int) -> bool:
        return self._ended_at == steps

    def follows_validated_training(self, steps: int) -> bool:
        return self._last_had_one and self._ended_at == steps

    def save(self, steps: int) -> dict[str, bool]:
        """Return whether the latest training has had a validation, and whether its run has."""
        is_over = not self._open or self._ended_at == steps
        latest = self._last_had_one if is_over else self._open[-1].has_validated
        return {"training": latest, "run": self._open[0].has_validated if self._open else latest}

    def load(self, saved: Mapping[str, bool] | None) -> None:
        """Release 0.2 saved nothing. A finished run of that release is taken to have had one."""
        self._last_had_one = saved is None or saved["training"]
        if saved is not None and self._open:
            self._open[-1].has_validated = saved["training"]
            self._open[0].has_validated = saved["run"]


class Scores:
    """Notices validations, and when they come without the score that a trigger waits for."""

    def __init__(self, triggers: Sequence[object], validations: Validations) -> None:
        self._waiting = [one for one in triggers if isinstance(one, WaitsForScore)]
        watched = (getattr(one, "name", "") for one in triggers if isinstance(one, WatchesName))
        self._watched = {name for name in watched if not is_log([name])}
        self._validations = validations
        self._reported: dict[str, None] = {}  # the first names, in order
        #: It has True once a validation has come, and False once another report of numbers has.
        self._kinds: set[bool] = set()
        #: Whether `warn_of_missing` has yet to look at the first report of a kind.
        self.is_due = False

    def note_report(self, columns: Mapping[str, Column], is_of_evaluation: bool) -> None:
        """Take in a report that triggers are about to read."""
        numbers = [
            name for name, one in columns.items() if isinstance(one.values[-1], (int, float))
        ]
        is_validation = any(
            is_of_evaluation or name in self._watched or name.startswith("eval/")
            for name in numbers
        )
        if is_validation:
            self._validations.note_validation()
        elif not numbers or is_log(numbers):
            return
        # Any other report of numbers may be a validation whose names the user has got wrong.
        if len(self._reported) < _MOST_NAMES_SHOWN:
            self._reported.update(dict.fromkeys(numbers[:_MOST_NAMES_SHOWN]))
        self.is_due |= not self._kinds & {True, is_validation}
        self._kinds.add(is_validation)

    def warn_of_missing(self) -> None:
        """Call it once a validation is over, since one may make several reports."""
        self.is_due = False
        for problem in self._problems():
            warnings.warn(f"{problem}. Watch one of those, unless it comes later", stacklevel=2)

    def check_at_end(self, was_stopped: bool) -> None:
        """Call it when training has finished and has been saved."""
        for problem in self._problems():
            if True in self._kinds or (self._kinds and not was_stopped):
                raise ValueError(
                    f"{problem}. Watch one of those; or if the score comes only after training, "
                    "put `with tracker:` around both"
                )
            logger.warning("%s; report it in training, or in an evaluation that follows", problem)

    def _problems(self) -> list[str]:
        seen = f"; the names reported are {list(self._reported)}" if self._reported else ""
        return [
            f"{type(one).__name__} watches {one.name!r}, which has not appeared{seen}"
            for one in self._waiting
            if not one.has_had_score
        ]
