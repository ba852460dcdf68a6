"""The part of the adapter contract that needs `Controls`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from stepsignal.actions.decay import Decay
from stepsignal.actions.restore import RestoreWeights
from stepsignal.actions.resume import Resume
from stepsignal.actions.snapshot import Snapshot
from stepsignal.actions.stop import StopWhen
from stepsignal.controls import Controls
from stepsignal.core.callback import Callback, when
from stepsignal.core.trigger import Every
from stepsignal.sinks.history import History
from stepsignal.sinks.jsonlines import JsonLines
from stepsignal.testing.contract_base import ContractBase, close_to, rows_in
from stepsignal.testing.job import Job
from stepsignal.tracker import Tracker
from stepsignal.triggers.position import At, AtEnd
from stepsignal.triggers.values import Improved, Stalled


def steering(folder: Path) -> list[Callback]:
    """Return callbacks that save, restore the best weights, decay the rate and stop early.

    The loss falls, so with the mode "max" the first epoch stays the best, and each later one is
    a setback.
    """
    worse = Stalled("eval/loss", mode="max")
    return [
        Snapshot(folder / "snapshot.ep.{epoch}", (1, "epoch"), keep=3),
        Snapshot(folder / "model.best", Improved("eval/loss", mode="max")),
        RestoreWeights(folder / "model.best", worse),
        Decay("lr", 0.5, worse),
        StopWhen(Stalled("eval/loss", 3, mode="max")),
    ]


class SteeringContract(ContractBase):
    def test_a_decay_shows_in_the_losses_that_follow(self, tmp_path: Path) -> None:
        self._needs("controls")
        history, job = History(), Job(tmp_path)
        self.train(Tracker([history, Decay("lr", 0.25, At(2))]), job)
        expected = [job.loss_of(step, decay_at=2, factor=0.25) for step in range(1, 7)]
        assert history.window()["loss"].tolist() == close_to(expected)

    def test_neither_the_tracker_nor_its_controls_are_patched(self, tmp_path: Path) -> None:
        self._needs("controls")
        patched: set[str] = set()

        def note_patches(tracker: Tracker) -> None:
            for owner in (tracker, tracker.controls):
                if type(owner) is not Controls:  # that class is given its methods as arguments
                    methods = (
                        name for name in vars(owner) if callable(getattr(type(owner), name, None))
                    )
                    patched.update(methods)

        tracker = Tracker([when(At(4))(note_patches), *steering(tmp_path)])
        self.train(tracker, Job(tmp_path, validation=(1.0,)))
        assert (tracker.step, patched) == (6, set())

    def test_an_unknown_setting_fails_before_any_step(self, tmp_path: Path) -> None:
        self._needs("controls")
        tracker = Tracker([Decay("speed", 0.5, At(5))])
        with pytest.raises(ValueError, match=r"'speed'.*'lr'"):
            self.train(tracker, Job(tmp_path))
        assert tracker.step == 0

    def test_setbacks_restore_and_decay_until_patience_runs_out(self, tmp_path: Path) -> None:
        self._needs("controls")
        history, job = History(), Job(tmp_path, epochs=9, validation=(1.0,))
        self.train(Tracker([history, *steering(tmp_path)]), job)
        expected = [job.loss_of(step) for step in range(1, 7)]
        for factor in (0.5, 0.25):  # the second epoch again, from the same weights
            expected += [job.loss_of(step, decay_at=3, factor=factor) for step in (4, 5, 6)]
        assert history.window()["loss"].tolist() == close_to(expected)
        kept = sorted(path.name for path in tmp_path.glob("snapshot.*"))
        assert kept == ["snapshot.ep.2", "snapshot.ep.3", "snapshot.ep.4"]

    @pytest.mark.parametrize(
        ("trigger", "fail_at"),
        [((1, "epoch"), 8), (At(7), 9), (At(6), 7), (Every(100) | AtEnd(), None)],
        ids=["at an epoch's end", "in mid-epoch", "before a validation", "after the last step"],
    )
    def test_a_resumed_run_equals_an_uninterrupted_one(
        self, tmp_path: Path, trigger: Any, fail_at: int | None
    ) -> None:
        self._needs("controls")
        job = Job(tmp_path, epochs=9 if fail_at else 2, validation=(1.0,), momentum=0.125)

        def run(name: str, attempt: int, fail_at: int | None = None) -> list[Any]:
            folder, path = tmp_path / name, tmp_path / name / "resume.{step}"
            callbacks = [JsonLines(folder / "run.jsonl"), *steering(folder)]
            tracker = Tracker([*callbacks, Snapshot(path, trigger), Resume(path)])
            self.train(tracker, replace(job, folder=folder / str(attempt), fail_at=fail_at))
            return rows_in(folder / "run.jsonl")

        expected = run("whole", 1)
        if fail_at:
            with pytest.raises(FloatingPointError, match="as planned"):
                run("cut", 1, fail_at)
        else:
            run("cut", 1)
        # The second attempt fails if it trains the steps before the snapshot once more.
        assert run("cut", 2, fail_at=7 if fail_at else 1) == expected
        assert expected[-1][1] == (12 if fail_at else 6)
