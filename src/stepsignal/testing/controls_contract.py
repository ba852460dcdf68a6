"""The pytest suite that every `Controls` for a hand-written loop passes."""

from __future__ import annotations

import contextlib
import math
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np
import pytest

from stepsignal.actions.decay import Decay
from stepsignal.actions.restore import RestoreWeights
from stepsignal.actions.resume import Resume
from stepsignal.actions.snapshot import Snapshot
from stepsignal.controls import Controls
from stepsignal.core.callback import Callback
from stepsignal.core.trigger import Every
from stepsignal.monitors.updates import OptimizerSettings
from stepsignal.sinks.history import History
from stepsignal.storage.snapshots.loading import load_snapshot
from stepsignal.testing.contract_base import close_to
from stepsignal.testing.job import Job
from stepsignal.testing.monitors_contract import POISONED, check_recovery, recovery
from stepsignal.tracker import Tracker
from stepsignal.triggers.position import At


class _Crash(Exception):
    pass


class ControlsContract:
    """The tests that a `Controls` must pass. Subclass this as ``Test...``, and write `make`.

    Each action is judged by the losses of the steps that follow it.
    """

    def make(self, job: Job) -> tuple[Controls, Callable[[float], Any], Callable[[], float]]:
        """Build the job's model and optimizer afresh, seed the framework, and return three things.

        They are the controls; a function that trains on a batch ``x`` and returns its loss; and
        one that draws a number from 0 to 1 with a generator that the controls keep.
        """
        raise NotImplementedError("write make(self, job)")

    def _losses(self, job: Job, *callbacks: Callback, xs: Sequence[float] = ()) -> list[float]:
        """Train on the batches ``xs``, or else on the job's, and return the losses."""
        controls, step, _ = self.make(job)
        history = History()
        with Tracker([history, *callbacks], controls=controls) as tracker:
            for x in tracker.steps(xs or job.batches * job.epochs):
                loss = step(x)
                tracker.record(loss=loss if math.isfinite(x) else 0.0)
        return list(history.window()["loss"])

    def _noisy_run(self, job: Job, trigger: Any, crash_at: int | None) -> dict[int, float]:
        """Train or resume a run that uses every random generator. Return its losses by step."""
        random.seed(0)
        np.random.seed(0)
        controls, step, draw = self.make(job)
        history = History()
        path = job.folder / "{step}"
        callbacks = [history, Resume(path), Snapshot(path, trigger), Decay("lr", 0.5, At(2))]
        with contextlib.suppress(_Crash), Tracker(callbacks, controls=controls) as tracker:
            for _ in tracker.epochs(job.epochs):
                order = sorted(job.batches, key=lambda x: draw() + np.random.rand())
                for x in tracker.steps(order):
                    tracker.record(loss=step(x * draw() + random.random() * np.random.rand()))
                    if tracker.step == crash_at:
                        raise _Crash
        return dict(zip(history.window().steps.tolist(), history.window()["loss"].tolist()))

    @pytest.mark.parametrize(
        ("trigger", "first"),
        [(At(4), 5), (At(3), 4), (Every(1, "epoch"), 4)],
        ids=["in mid-epoch", "on an epoch's last step", "at an epoch's end"],
    )
    def test_a_resumed_run_has_the_very_same_losses(
        self, tmp_path: Path, trigger: Any, first: int
    ) -> None:
        whole, cut = (Job(tmp_path / name, 3, momentum=0.5) for name in ("whole", "cut"))
        expected = self._noisy_run(whole, trigger, None)
        self._noisy_run(cut, trigger, crash_at=5)
        assert self._noisy_run(cut, trigger, None) == {n: expected[n] for n in range(first, 10)}

    def test_a_staged_copy_is_not_changed_by_later_steps(self, tmp_path: Path) -> None:
        job = Job(tmp_path, momentum=0.5)
        controls, step, _ = self.make(job)
        step(job.batch_of(1))
        try:
            write = controls.stage()
        except NotImplementedError:
            pytest.skip("these controls have no stage, so the loop waits for their save")
        expected = [float(step(job.batch_of(number))) for number in (2, 3, 4)]
        path = str(tmp_path / controls.snapshot_file_name())
        with ThreadPoolExecutor() as worker:
            worker.submit(write, path).result()
            # After a full disk, the files are removed and the same copy is written again.
            shutil.rmtree(tmp_path)
            tmp_path.mkdir()
            worker.submit(write, path).result()
        controls, step, _ = self.make(job)
        controls.load(path)
        assert [float(step(job.batch_of(number))) for number in (2, 3, 4)] == expected

    def test_a_decay_shows(self, tmp_path: Path) -> None:
        job = Job(tmp_path)
        expected = [job.loss_of(step, decay_at=2, factor=0.25) for step in range(1, 7)]
        assert self._losses(job, Decay("lr", 0.25, At(2))) == close_to(expected)

    def test_an_unknown_setting_is_refused(self, tmp_path: Path) -> None:
        with pytest.raises(ValueError, match=r"'speed'.*'lr'"):
            self._losses(Job(tmp_path), Decay("speed", 0.5, At(100)))

    def test_restoring_weights_leaves_the_optimizer_alone(self, tmp_path: Path) -> None:
        job, path = Job(tmp_path, momentum=0.5), tmp_path / "best"
        weight, velocity = 1.0, 0.0
        expected = []
        for step in range(1, 7):
            expected.append((weight * job.batch_of(step)) ** 2)
            velocity = 0.5 * velocity + 2 * weight * job.batch_of(step) ** 2
            weight = job.weight_after(1) if step == 3 else weight - job.lr * velocity
        losses = self._losses(job, Snapshot(path, At(1)), RestoreWeights(path, At(3)))
        assert losses == close_to(expected)

    @pytest.mark.parametrize("poison", [math.nan, math.inf])
    def test_broken_weights_are_not_saved(self, tmp_path: Path, poison: float) -> None:
        job, path = Job(tmp_path), tmp_path / "{step}"
        self._losses(job, Snapshot(path, Every(1), keep=1), xs=[1.0, poison])
        controls, step, _ = self.make(job)
        assert load_snapshot(path, controls).step == 1
        assert float(step(job.batch_of(2))) == close_to(job.loss_of(2))

    @POISONED
    def test_a_rollback_leaves_the_rate_and_the_random_state_alone(
        self, tmp_path: Path, batches: tuple[float, ...], every: int
    ) -> None:
        history, job = History(), Job(tmp_path, batches=batches, momentum=0.25)
        controls, step, draw = self.make(job)
        decays = controls.why_unable("get") is None
        callbacks = [history, *recovery(job, every, decays)]
        if decays:
            callbacks.append(OptimizerSettings())
        with Tracker(callbacks, controls=controls, flush_every=1) as tracker:
            for x in tracker.steps(batches * 2):
                tracker.record(loss=step(x), drawn=draw())
        check_recovery(history, job, every, decays)
        assert len(set(history.window()["drawn"])) == 10
        if decays:
            assert list(history.window()["lr"]) == close_to([job.lr] * 3 + [job.lr / 2] * 7)

    def test_a_rate_that_the_script_has_changed_is_refused_or_accepted(
        self, tmp_path: Path
    ) -> None:
        job, slower = Job(tmp_path), Job(tmp_path, lr=0.015625)
        path = tmp_path / "last"

        def others() -> list[Callback]:
            return [Snapshot(path, At(3)), Decay("lr", 0.5, At(3))]

        self._losses(job, *others())
        with pytest.raises(ValueError, match=r"lr' was 0.0625, and is now 0.015625"):
            self._losses(slower, Resume(path), *others())
        losses = self._losses(slower, Resume(path, accept_changes=["lr"]), *others())
        assert losses == close_to([job.loss_of(n, decay_at=3, factor=0.125) for n in (4, 5, 6)])
