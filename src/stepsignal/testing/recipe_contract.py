"""The part of the adapter contract for recipes, such as gradient accumulation."""

from __future__ import annotations

import copy
import logging
import math
import re
import warnings
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Collection, Iterator, Mapping

import pytest

from stepsignal.actions.decay import Decay
from stepsignal.actions.restore import RestoreWeights
from stepsignal.actions.resume import Resume
from stepsignal.actions.snapshot import Snapshot
from stepsignal.core.callback import Callback
from stepsignal.core.progress import Progress
from stepsignal.core.trigger import Every
from stepsignal.sinks.history import History
from stepsignal.sinks.jsonlines import JsonLines
from stepsignal.support.errors import logger
from stepsignal.testing.contract_base import ContractBase, close_to, rows_in
from stepsignal.testing.job import RECIPES, Job
from stepsignal.tracker import Tracker
from stepsignal.triggers.position import At
from stepsignal.triggers.values import Improved

_CLOSED_FORMS = [name for name in RECIPES if name != "skipped update"]
_BOTH_ORDERS = pytest.mark.parametrize("adapter_first", [False, True], ids=["last", "first"])


@contextmanager
def _messages_before_first_step(tracker: Tracker) -> Iterator[list[str]]:
    """Collect the warnings, and stepsignal's log lines, until this training records a step."""
    messages: list[str] = []
    training = Progress.of(tracker).training

    def note(message: object, *details: object) -> bool:
        if not training.recorded:
            text = message.getMessage() if type(message) is logging.LogRecord else f"{message}"
            messages.append(text)
        return True

    logger.addFilter(note)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = note  # type: ignore[assignment]
            yield messages
    finally:
        logger.removeFilter(note)


class RecipeContract(ContractBase):
    #: The recipes that `train` can build. The tests of the others are skipped.
    recipes: ClassVar[Collection[str]] = ()
    #: The recipes that the adapter may refuse, each with a pattern of its error or warning.
    refuses: ClassVar[Mapping[str, str]] = {}

    def _job(self, folder: Path, recipe: str, **options: Any) -> Job:
        """Return a job with this recipe, or skip the test if `train` cannot build it."""
        self._needs(recipe)
        if recipe not in self.recipes:
            pytest.skip(f"{recipe!r} is not among this class's recipes")
        return Job(folder, recipe=recipe, **options)

    def _is_refused(self, tracker: Tracker, job: Job) -> bool:
        """Train, and return whether the refusal listed in `refuses` came before the first step."""
        pattern = self.refuses.get(str(job.recipe))
        if pattern is None:
            self.train(tracker, job)
            return False
        with _messages_before_first_step(tracker) as messages:
            try:
                self.train(tracker, job)
            except (ValueError, RuntimeError) as error:
                if Progress.of(tracker).training.recorded or not re.search(pattern, str(error)):
                    raise
                return True
        return any(re.search(pattern, text) for text in messages)

    def _losses(self, job: Job, *callbacks: Callback) -> list[float] | None:
        """Train, and return the finite losses, or None after a refusal. A step may have no loss."""
        history = History()
        if self._is_refused(Tracker([history, *callbacks]), job):
            return None
        window = history.window()
        stride = 2 if job.recipe == "two optimizers" and window.steps[0] == 2 else 1
        assert window.steps.tolist() == [stride * (row + 1) for row in range(len(window))]
        # Frameworks differ in how they count the steps of these two recipes.
        if job.recipe not in ("two optimizers", "skipped update"):
            assert len(window) == job.epochs * len(job.batches)
        return [loss for loss in window["loss"].tolist() if math.isfinite(loss)]

    @pytest.mark.parametrize("recipe", _CLOSED_FORMS)
    def test_a_recipe_has_its_own_losses(self, tmp_path: Path, recipe: str) -> None:
        job = self._job(tmp_path, recipe, validation=(1.0,))
        expected = close_to([job.loss_of(step) for step in range(1, 7)])
        assert self._losses(job) in (None, expected)

    def test_a_skipped_update_spoils_no_other_step(self, tmp_path: Path) -> None:
        job = self._job(tmp_path, "skipped update", batches=(1.0, math.inf, 1.5))
        without = Job(tmp_path, batches=(1.0, 1.5))
        expected = close_to([without.loss_of(step) for step in range(1, 5)])
        assert self._losses(job) in (None, expected)

    @pytest.mark.parametrize("recipe", ["accumulation", "two optimizers", "own schedule"])
    def test_a_decay_under_a_recipe_takes_effect(self, tmp_path: Path, recipe: str) -> None:
        self._needs("controls")
        job = self._job(tmp_path, recipe, epochs=3)
        expected = [job.loss_of(step, decay_at=3, factor=0.25) for step in range(1, 10)]
        losses = self._losses(job, Decay("lr", 0.25, At(epoch=1)))
        assert losses in (None, close_to(expected))

    @_BOTH_ORDERS
    def test_the_best_snapshot_has_the_weights_that_were_scored(
        self, tmp_path: Path, adapter_first: bool
    ) -> None:
        self._needs("controls")
        options: dict[str, Any] = {"validation": (1.0,), "adapter_first": adapter_first}
        job = self._job(tmp_path, "swapped weights", epochs=3, **options)
        best = tmp_path / "best"
        history = History()
        # The loss falls, so with the mode "max" the first score stays the best.
        keep = Snapshot(best, Improved("eval/loss", mode="max"))
        losses = self._losses(job, history, keep, RestoreWeights(best, At(epoch=2)))
        if losses is not None:
            score = history.window("report")["eval/loss"][0]
            assert score != pytest.approx(job.weight_after(3) ** 2), "nothing was swapped"
            assert losses[:6] == close_to([job.loss_of(n) for n in range(1, 7)])
            assert losses[6] == close_to(score)

    @_BOTH_ORDERS
    def test_a_restore_at_the_step_of_a_validation_outlasts_the_swap_back(
        self, tmp_path: Path, adapter_first: bool
    ) -> None:
        self._needs("controls")
        options: dict[str, Any] = {"validation": (1.0,), "adapter_first": adapter_first}
        job, first = self._job(tmp_path, "swapped weights", **options), tmp_path / "first"
        losses = self._losses(job, Snapshot(first, At(1)), RestoreWeights(first, At(3)))
        if losses is not None:
            assert losses[3] == close_to((job.weight_after(1) * job.batches[0]) ** 2)

    @pytest.mark.parametrize(
        ("recipe", "adapter_first"),
        [
            *((name, False) for name in _CLOSED_FORMS),
            ("swapped weights", True),
            ("own schedule", True),
        ],
    )
    @pytest.mark.parametrize("trigger", [Every(1, "epoch"), At(4)], ids=["epoch", "mid-epoch"])
    def test_a_resumed_recipe_equals_an_uninterrupted_one(
        self, tmp_path: Path, recipe: str, adapter_first: bool, trigger: Any
    ) -> None:
        self._needs("controls")
        options: dict[str, Any] = {"validation": (1.0,), "adapter_first": adapter_first}
        job = self._job(tmp_path, recipe, epochs=3, momentum=0.125, **options)

        def run(name: str, attempt: int, fail_at: int | None = None) -> list[Any] | None:
            folder, path = tmp_path / name, tmp_path / name / "resume.{step}"
            callbacks = [JsonLines(folder / "run.jsonl"), Resume(path)]
            tracker = Tracker([*callbacks, Snapshot(path, copy.deepcopy(trigger))])
            started = replace(job, folder=folder / str(attempt), fail_at=fail_at)
            if self._is_refused(tracker, started):
                return None
            return rows_in(folder / "run.jsonl")

        expected = run("whole", 1)
        if expected is not None:
            with pytest.raises(FloatingPointError, match="as planned"):
                run("cut", 1, fail_at=6)
            # The second attempt reaches `fail_at` only if it starts afresh instead of resuming.
            assert run("cut", 2, fail_at=9) in (None, expected)
