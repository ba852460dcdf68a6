"""What the parts of the adapter contract share."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar, Mapping

import pytest

from stepsignal.storage.runfile.reader import iter_rows
from stepsignal.testing.job import Job
from stepsignal.tracker import Tracker

_COMPARED = ("phase", "step", "epoch", "loss", "eval/loss")


def close_to(expected: float | list[float]) -> Any:
    """Return an approximate match, since frameworks train in float32 and `Job` uses float64."""
    return pytest.approx(expected, rel=1e-4)


def rows_in(run_file: Path) -> list[list[Any]]:
    """Return the fields of each row that a resumed run must share with an uninterrupted one."""
    return [[row.get(key) for key in _COMPARED] for row in iter_rows(run_file)]


class ContractBase:
    #: The features that the framework lacks, each with the reason for skipping its tests.
    lacks: ClassVar[Mapping[str, str]] = {}

    def train(self, tracker: Tracker, job: Job) -> Any:
        """Run the job on the real framework, with the adapter attached to ``tracker``.

        Return whatever ``evaluate_after`` needs, such as the model.
        """
        raise NotImplementedError("write train(self, tracker, job)")

    def _needs(self, feature: str) -> None:
        """Skip the test if the class lists this feature in `lacks`."""
        if feature in self.lacks:
            pytest.skip(f"lacks {feature}: {self.lacks[feature]}")
