"""The part of the adapter contract for scores, tests, counts and skipped updates."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Sequence

import pytest

from stepsignal.actions.rollback import Rollback
from stepsignal.monitors.running import Total
from stepsignal.monitors.updates import GradientNorms
from stepsignal.presets import defaults
from stepsignal.sinks.history import History
from stepsignal.storage.snapshots.loading import find_snapshot
from stepsignal.support import checks
from stepsignal.testing.contract_base import close_to
from stepsignal.testing.job import Job
from stepsignal.testing.monitors_contract import MonitorsContract
from stepsignal.testing.recipe_contract import RecipeContract
from stepsignal.tracker import Tracker
from stepsignal.triggers.spike import Spike


def _step_of(path: Path) -> int:
    return find_snapshot(path).position[0]


class ScoresContract(RecipeContract, MonitorsContract):
    def evaluate_after(
        self, tracker: Tracker, trained: Any, batches: Sequence[float], phase: str
    ) -> None:
        """Evaluate the mean loss of the batches, outside training.

        ``trained`` is what `train` has returned. ``phase`` is what the script means the evaluation
        as, "eval" or "test". Pass that on only if the framework has a way to say so. Without this
        method, the tests that need it are skipped.
        """
        raise NotImplementedError

    def _trained_with_best(self, job: Job, history: History) -> tuple[Tracker, Any]:
        """Train while keeping the best model. Return the tracker and the result of `train`."""
        self._needs("controls")
        if not checks.overrides(self, ScoresContract, "evaluate_after"):
            pytest.skip("this class has no evaluate_after")
        tracker = Tracker([history, *defaults(job.folder / "run", best="eval/loss")])
        return tracker, self.train(tracker, job)

    @pytest.mark.parametrize(("mode", "best_step"), [(None, 6), ("max", 3)])
    def test_the_best_model_follows_the_direction_of_its_score(
        self, tmp_path: Path, mode: str | None, best_step: int
    ) -> None:
        self._needs("controls")
        tracker = Tracker(defaults(tmp_path / "run", best="eval/loss", mode=mode))
        self.train(tracker, Job(tmp_path, validation=(1.0,)))
        assert _step_of(tmp_path / "run" / "best") == best_step

    def test_a_test_is_reported_as_one_and_does_not_replace_the_best(self, tmp_path: Path) -> None:
        history, job = History(), Job(tmp_path, validation=(1.0,))
        tracker, trained = self._trained_with_best(job, history)
        self.evaluate_after(tracker, trained, (0.5,), "test")
        reports, scores = history.window("report"), [job.weight_after(n) ** 2 for n in (3, 6)]
        assert reports["eval/loss"].tolist() == close_to(scores)
        assert reports["test/loss"].tolist() == close_to([scores[-1] / 4])
        best = find_snapshot(tmp_path / "run" / "best")
        assert list(best.scores.values()) == close_to(scores[-1:])

    def test_an_evaluation_steers_after_a_training_that_had_none(self, tmp_path: Path) -> None:
        history, job = History(), Job(tmp_path)
        tracker, trained = self._trained_with_best(job, history)
        self.evaluate_after(tracker, trained, (1.0,), "eval")
        best = find_snapshot(tmp_path / "run" / "best")
        assert best.position[0] == 6
        assert list(best.scores.values()) == close_to([job.weight_after(6) ** 2])

    def test_a_count_is_summed_over_micro_batches(self, tmp_path: Path) -> None:
        tracker, calls = Tracker([Total("tokens")]), []

        def count() -> None:
            calls.append(1)
            tracker.add(tokens=5)

        self.train(tracker, self._job(tmp_path, "accumulation", before_micro_batch=count))
        if not calls:
            pytest.skip("this class's train does not call job.before_micro_batch")
        assert (tracker.latest["tokens"], tracker.latest["tokens/total"]) == (10, 60)

    def test_a_skipped_update_is_no_divergence_and_has_no_norm(self, tmp_path: Path) -> None:
        self._needs("controls")
        history = History()
        job = self._job(tmp_path, "skipped update", batches=(1.0, 1.5, math.inf))
        norms = [GradientNorms()] if "GradientNorms" in self.monitors else []
        snapshots = tmp_path / "run" / "snapshots" / "{step}"
        callbacks = [history, *norms, *defaults(tmp_path / "run"), Rollback(snapshots, Spike())]
        tracker = Tracker(callbacks, flush_every=1)
        self.train(tracker, job)
        window, without = history.window(), Job(tmp_path, batches=(1.0, 1.5))
        losses = [loss for loss in window["loss"].tolist() if math.isfinite(loss)]
        assert losses == close_to([without.loss_of(step) for step in range(1, 5)])
        assert tracker.stop_reason is None
        assert _step_of(snapshots) == tracker.step
        if norms:
            assert window.steps_of("grad/norm").tolist() == [1, 2, 4, 5]
