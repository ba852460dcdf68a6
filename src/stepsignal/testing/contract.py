"""The pytest suite that every adapter passes."""

from __future__ import annotations

import json
from itertools import groupby
from pathlib import Path
from typing import Any

import pytest

from stepsignal.core.callback import Callback, when
from stepsignal.core.trigger import Every
from stepsignal.rows.rules import Rule, Weighted
from stepsignal.rows.window import Window
from stepsignal.sinks.history import History
from stepsignal.testing.contract_base import close_to
from stepsignal.testing.job import RECIPES, Job
from stepsignal.testing.scores_contract import ScoresContract
from stepsignal.testing.steering_contract import SteeringContract
from stepsignal.testing.stopping_contract import StoppingContract
from stepsignal.tracker import Tracker
from stepsignal.triggers.position import At

_OPTIONAL = ("evaluation batches", "controls", *RECIPES)


class _Stages(Callback):
    """Notes the phase, the stage and the step of each call that it gets."""

    def __init__(self) -> None:
        self.seen: list[tuple[str | None, str, int]] = []
        self.error: BaseException | None = None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.seen.append((None, "exit", 0))
        self.error = error

    def on_begin(self, tracker: Tracker) -> None:
        self._note(tracker, "begin")

    def on_epoch_begin(self, tracker: Tracker) -> None:
        self._note(tracker, "epoch_begin")

    def on_step_begin(self, tracker: Tracker) -> None:
        self._note(tracker, "step_begin")

    def on_step_end(self, tracker: Tracker) -> None:
        self._note(tracker, "step_end")

    def on_window(self, tracker: Tracker, window: Window) -> None:
        if window.phase == "report":
            self.seen.append(("train", "report", tracker.step))

    def on_epoch_end(self, tracker: Tracker) -> None:
        self._note(tracker, "epoch_end")

    def on_end(self, tracker: Tracker) -> None:
        self._note(tracker, "end")

    def _note(self, tracker: Tracker, stage: str) -> None:
        self.seen.append((tracker.phase, stage, tracker.step))

    def of(self, phase: str) -> list[tuple[str, int]]:
        """Return the stage and the step of each call in one phase."""
        return [(stage, step) for seen_in, stage, step in self.seen if seen_in == phase]


class _Adds(Callback):
    """Adds values to each step as it begins and ends, and discards some of them."""

    def on_step_begin(self, tracker: Tracker) -> None:
        if tracker.phase == "train":
            tracker.add(tokens=1000, abandoned=True)
            tracker.discard()
            tracker.add(tokens=1, share=0.0)
            tracker.add(tokens=3, share=tracker.step + 1.0)

    def on_step_end(self, tracker: Tracker) -> None:
        tracker.add(ended=tracker.step)


def _assert_rows(history: History, job: Job, first: int, last: int) -> None:
    """Assert that the history has exactly these steps, with the right epochs and losses."""
    window = history.window()
    steps = range(first, last + 1)
    assert window.steps.tolist() == list(steps)
    assert window.epochs.tolist() == [(step - 1) // len(job.batches) for step in steps]
    assert window["loss"].tolist() == close_to([job.loss_of(step) for step in steps])


class AdapterContract(SteeringContract, StoppingContract, ScoresContract):
    """The tests that an adapter must pass. Subclass this as ``Test...``, and write `train`.

    It trains the `Job` that it gives to ``train``, and checks each step's loss, the order of the
    stages, validations, stops, errors, signals, resumes and actions. In ``lacks``, give a reason
    for each feature that the framework cannot offer: "evaluation batches", "controls" or a recipe.

    List in ``recipes`` the kinds of training that ``train`` can build. It then gets one of them as
    ``job.recipe``:

    - "accumulation": Pass over ``job.micro_batches``, and update with the mean gradient of each
      two.
    - "skipped update": One batch is infinite, and a loss scaler skips its update.
    - "two optimizers": Train two such weights, each with its own optimizer. The step's loss is the
      mean of their losses.
    - "swapped weights": Another callback validates an average of the weights, and then puts the
      trained ones back.
    - "own schedule": The trainer's own scheduler sets ``job.lr_after(steps)``, and the trainer
      writes its own checkpoints.
    - "endless data": One iterator repeats ``job.stream``, and an epoch is ``len(job.batches)``
      steps of it.
    - "two passes": Each step computes its loss again at other weights, and then makes a plain
      update.

    If the adapter refuses a recipe before the first step, give a pattern of that message in
    ``refuses``.
    """

    def __init_subclass__(cls) -> None:
        unknown = sorted(set(cls.lacks) - set(_OPTIONAL))
        if unknown:
            raise ValueError(f"an adapter may lack only {list(_OPTIONAL)}, got {unknown}")
        unknown = sorted({*cls.recipes, *cls.refuses} - set(RECIPES))
        if unknown:
            raise ValueError(f"the recipes are {list(RECIPES)}, got {unknown}")

    @pytest.mark.parametrize("flush_every", [1, 100])
    def test_each_step_has_its_own_loss(self, tmp_path: Path, flush_every: int) -> None:
        history, job = History(), Job(tmp_path)
        tracker = Tracker([history], flush_every=flush_every)
        self.train(tracker, job)
        _assert_rows(history, job, 1, 6)
        assert (tracker.step, tracker.epoch, tracker.phase) == (6, 2, None)

    def test_added_values_join_their_own_step(self, tmp_path: Path) -> None:
        history, job = History(), Job(tmp_path, validation=(1.0,))
        rules: dict[str, Rule] = {"tokens": "sum", "share": Weighted("tokens")}
        self.train(Tracker([history, _Adds()], reduce=rules), job)
        _assert_rows(history, job, 1, 6)
        window, steps = history.window(), range(1, 7)
        assert "abandoned" not in window
        assert (window["tokens"].tolist(), window["ended"].tolist()) == ([4] * 6, list(steps))
        assert window["share"].tolist() == [0.75 * step for step in steps]

    def test_stages_come_in_order(self, tmp_path: Path) -> None:
        stages = _Stages()
        self.train(Tracker([stages]), Job(tmp_path, validation=(2.0,)))
        expected = [("begin", 0)]
        for start in (0, 3):
            expected.append(("epoch_begin", start))
            for step in range(start, start + 3):
                expected += [("step_begin", step), ("step_end", step + 1)]
            expected += [("report", start + 3), ("epoch_end", start + 3)]
        assert stages.of("train") == [*expected, ("end", 6)]
        assert stages.seen[-1][1] == "exit"

    def test_validation_is_reported_and_moves_no_step(self, tmp_path: Path) -> None:
        history, job = History(), Job(tmp_path, validation=(2.0, 1.0))
        self.train(Tracker([history]), job)
        _assert_rows(history, job, 1, 6)
        reports = history.window("report")
        assert (reports.steps.tolist(), reports.epochs.tolist()) == ([3, 6], [0, 1])
        expected = [2.5 * job.weight_after(step) ** 2 for step in (3, 6)]
        assert reports["eval/loss"].tolist() == close_to(expected)

    def test_evaluation_is_a_phase_inside_its_epoch(self, tmp_path: Path) -> None:
        self._needs("evaluation batches")
        history, stages, job = History(), _Stages(), Job(tmp_path, 1, validation=(2.0, 1.0))
        self.train(Tracker([history, stages]), job)
        batch = ["step_begin", "step_end"]
        order = ["begin", "epoch_begin", *batch, *batch, "epoch_end", "end"]
        assert stages.of("eval") == [(stage, 3) for stage in order]
        phases = [phase for phase, stage, _ in stages.seen if stage != "report"]
        assert [phase for phase, _ in groupby(phases)] == ["train", "eval", "train", None]
        expected = [(job.weight_after(3) * x) ** 2 for x in job.validation]
        assert history.window("eval")["loss"].tolist() == close_to(expected)

    @pytest.mark.parametrize(("trigger", "steps"), [(At(4), 4), (At(3), 3), (Every(1, "epoch"), 3)])
    def test_a_stop_is_obeyed_and_only_whole_epochs_count(
        self, tmp_path: Path, trigger: Any, steps: int
    ) -> None:
        history, stages, job = History(), _Stages(), Job(tmp_path, epochs=3)
        tracker = Tracker([history, stages, when(trigger)(Tracker.request_stop)])
        self.train(tracker, job)
        _assert_rows(history, job, 1, steps)
        assert [step for stage, step in stages.of("train") if stage == "epoch_end"] == [3]

    def test_a_fraction_of_an_epoch_fires_at_the_step_that_reaches_it(self, tmp_path: Path) -> None:
        steps: list[int] = []
        note = when(Every(0.5, "epoch"))(lambda tracker: steps.append(tracker.step))
        self.train(Tracker([note]), Job(tmp_path, validation=(1.0,)))
        assert steps == [2, 3, 5, 6]

    def test_an_error_reaches_the_caller_and_loses_no_row(self, tmp_path: Path) -> None:
        history, stages, job = History(), _Stages(), Job(tmp_path, fail_at=6)
        tracker = Tracker([history, stages], flush_every=100)
        with pytest.raises(FloatingPointError, match="as planned"):
            self.train(tracker, job)
        _assert_rows(history, job, 1, 5)
        assert isinstance(stages.error, FloatingPointError)
        assert (stages.of("train")[-1], tracker.epoch, tracker.phase) == (("end", 5), 1, None)

    def test_a_resumed_run_counts_on(self, tmp_path: Path) -> None:
        first = Tracker([History()])
        self.train(first, Job(tmp_path, epochs=1))
        history, job = History(), Job(tmp_path, epochs=3, epochs_done=1)
        tracker = Tracker([history])
        tracker.load_state_dict(json.loads(json.dumps(first.state_dict())))
        self.train(tracker, job)
        _assert_rows(history, job, 4, 9)

    def test_a_tracker_can_be_used_again(self, tmp_path: Path) -> None:
        history, job = History(), Job(tmp_path, epochs=1)
        tracker = Tracker([history, when(At(3))(Tracker.request_stop)])
        self.train(tracker, job)
        self.train(tracker, Job(tmp_path, epochs=2, epochs_done=1))
        _assert_rows(history, job, 1, 6)
        assert not tracker.stop_requested
