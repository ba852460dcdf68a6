"""Reports an evaluation's results so that each counts once, also if the user reports it too."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from stepsignal.core.progress import Warner
from stepsignal.layers.attached import Attached
from stepsignal.layers.epochs import EpochPlan
from stepsignal.layers.repeats import Repeats
from stepsignal.rows.names import Values, flatten
from stepsignal.rows.queue import Report
from stepsignal.support.part import LazyPart
from stepsignal.tracker import Tracker


class Reports(LazyPart):
    """Reports the hook's metrics, and screens all of a tracker's reports from its first session."""

    def __init__(self) -> None:
        self._step: int | None = None  # the step of the last evaluation
        self.validated: int | None = None  # the step of the last validation
        self.name_of_validation: str | None = None  # as ``Estimator.evaluate`` was given it
        self.loaded_step: int | None = None  # the step of a state that an evaluation has loaded
        #: Whether triggers must pass over what is reported under ``eval/``.
        self.is_muted = False
        #: What the hook has reported for the last evaluation.
        self._ours: Values = {}
        #: The names that have been reported at that step since that evaluation began.
        self._by_hand: set[str] = set()
        #: The names that the hook reported, if a checkpoint's save began that evaluation.
        self._of_checkpoint: list[str] = []
        #: The names that the hook leaves out, because the user reports other values for them.
        self._left_to_user: set[str] = set()

    def add_to(self, tracker: Tracker) -> Reports:
        Attached.of(tracker).screen_reports(self._screen)
        return super().add_to(tracker)

    def begin_evaluation(self, step: int, is_validation: bool) -> bool:
        """Note that an evaluation begins, and return whether it is the step's first validation."""
        self._step = step
        self._ours = {}
        self._by_hand = set()
        is_first = is_validation and self.validated != step
        if is_validation:
            self.validated = step
        return is_first

    def report(
        self, tracker: Tracker, prefix: str, metrics: Mapping[str, Any], by_checkpoint: bool
    ) -> None:
        values = {
            name: value
            for name, value in flatten({prefix: metrics}).items()
            if _is_numeric(value) and name not in self._by_hand | self._left_to_user
        }
        if values:
            tracker.report(values)
            self._ours = values
            self._of_checkpoint = [*values] if by_checkpoint else []

    def expect_again(self, tracker: Tracker) -> None:
        """Keep a repeat of this step's evaluation from the triggers.

        ``train_and_evaluate`` scores its last checkpoint again, even if nothing has trained.
        """
        if self._of_checkpoint and self._step == tracker.step:
            Repeats.of(tracker).expect(self._of_checkpoint)
        self._of_checkpoint = []

    def _screen(self, tracker: Tracker, report: Report) -> Report:
        values = report.values
        if tracker.step == self._step:
            self._by_hand.update(values)
            values = self._without_ours(tracker, values)
        if self.is_muted and any(name.startswith("eval/") for name in values):
            return report._replace(values=values, steers=False)
        if values and EpochPlan.of(tracker).has_no_epoch_left:  # a finished run, started again
            Repeats.of(tracker).expect([*values])
        return report._replace(values=values)

    def _without_ours(self, tracker: Tracker, values: Values) -> Values:
        """Return ``values`` without the names that the hook has already reported.

        Values that differ from the hook's are reported separately, and triggers pass over them.
        """
        ours = {name: self._ours.pop(name) for name in values if name in self._ours}
        differing = {name: values[name] for name in ours if not _agree(ours[name], values[name])}
        if "eval/loss" in differing:  # the hook always reports it, so this is another evaluation
            del differing["eval/loss"], ours["eval/loss"]
        if differing:
            self._left_to_user.update(differing)
            Repeats.of(tracker).expect([*differing])
            tracker.report(differing)
            Warner.of(tracker).warn_once(
                "reported twice",
                f"the hook has reported {sorted(differing)} from the Estimator's metrics, with "
                "other values. Triggers have seen the Estimator's this once, and will see yours "
                "from now on; give yours another name to have both",
                stacklevel=4,
            )
        return {name: value for name, value in values.items() if name not in ours}


def _is_numeric(value: Any) -> bool:
    """Return whether a metric is a number or a numeric array, and not a serialized summary."""
    return isinstance(value, (int, float)) or (
        isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf"
    )


def _agree(ours: Any, theirs: Any) -> bool:
    is_comparable = _is_numeric(theirs) and np.shape(ours) == np.shape(theirs)
    return is_comparable and bool(np.allclose(ours, theirs, rtol=1e-5, atol=0, equal_nan=True))
