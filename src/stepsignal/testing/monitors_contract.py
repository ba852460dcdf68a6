"""The part of the adapter contract for monitors and rollbacks."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, ClassVar, Collection

import pytest

from stepsignal.actions.decay import Decay
from stepsignal.actions.rollback import Rollback
from stepsignal.actions.snapshot import Snapshot
from stepsignal.actions.stop import StopOnNonFinite
from stepsignal.core.callback import Callback
from stepsignal.core.trigger import Every
from stepsignal.monitors.averages import Averages
from stepsignal.monitors.throughput import Throughput
from stepsignal.monitors.updates import GradientNorms, OptimizerSettings
from stepsignal.sinks.history import History
from stepsignal.testing.contract_base import ContractBase, close_to
from stepsignal.testing.job import Job
from stepsignal.tracker import Tracker
from stepsignal.triggers.position import At
from stepsignal.triggers.spike import Spike

#: Batches with a poisoned one, and how often snapshots are taken.
POISONED = pytest.mark.parametrize(
    ("batches", "every"),
    [((1.0, 0.5, 1.5, math.nan, 0.75), 2), ((1.0, 0.5, math.nan, 1.5, 0.75), 100)],
    ids=["to a snapshot", "to the start"],
)


def recovery(job: Job, every: int, decays: bool) -> list[Callback]:
    path = job.folder / "snapshots" / "{step}"
    callbacks = [Snapshot(path, Every(every, at_start=True)), Rollback(path, Spike())]
    return [*callbacks, StopOnNonFinite(), *([Decay("lr", 0.5, At(3))] if decays else [])]


def check_recovery(history: History, job: Job, every: int, decays: bool) -> None:
    """Each poisoned step is undone at once; the momentum comes back, and the rate goes on."""
    (losses, rollbacks), (as_in_keras, _) = (
        _recovered(job, every, decays, rate_is_in_velocity) for rate_is_in_velocity in (False, True)
    )
    reports, name = history.window("report"), "rollback/to_step"
    assert list(zip(reports.steps_of(name).tolist(), reports[name].tolist())) == rollbacks
    expected = [pytest.approx(one, rel=1e-4, nan_ok=True) for one in (losses, as_in_keras)]
    assert history.window()["loss"].tolist() in expected


def _recovered(
    job: Job, every: int, decays: bool, rate_is_in_velocity: bool
) -> tuple[list[float], list[tuple[int, int]]]:
    weight, velocity, saved, losses, rollbacks = 1.0, 0.0, (1.0, 0.0, 0), [], []
    for step in range(1, job.epochs * len(job.batches) + 1):
        x, lr = job.batch_of(step), job.lr * (0.5 if decays and step > 3 else 1)
        before, after = (lr, 1.0) if rate_is_in_velocity else (1.0, lr)
        losses.append((weight * x) ** 2)
        velocity = job.momentum * velocity + before * 2 * weight * x**2
        weight -= after * velocity
        if math.isnan(x):
            weight, velocity = saved[:2]
            rollbacks.append((step, saved[2]))
        if step % every == 0:
            saved = weight, velocity, step
    return losses, rollbacks


class MonitorsContract(ContractBase):
    #: Which of "OptimizerSettings" and "GradientNorms" must work. The others may be refused.
    monitors: ClassVar[Collection[str]] = ()

    def _monitored(self, job: Job, monitor: Callback, *others: Callback) -> Any:
        """The training rows, or None after a refusal before the first step."""
        self._needs("controls")
        history = History()
        tracker = Tracker([history, monitor, *others])
        try:
            self.train(tracker, job)
        except ValueError as error:
            is_refusal = f"{type(monitor).__name__} cannot work" in str(error) and not tracker.step
            if type(monitor).__name__ in self.monitors or not is_refusal:
                raise
            return None
        return history.window()

    def test_each_step_has_the_rate_that_it_used(self, tmp_path: Path) -> None:
        job = Job(tmp_path, validation=(1.0,))
        rows = self._monitored(job, OptimizerSettings(), Decay("lr", 0.25, At(2)))
        assert rows is None or rows["lr"].tolist() == close_to([job.lr] * 2 + [job.lr / 4] * 4)

    def test_each_step_has_the_norm_of_its_gradient(self, tmp_path: Path) -> None:
        job = Job(tmp_path, validation=(1.0,))
        rows = self._monitored(job, GradientNorms())
        expected = [2 * job.weight_after(done) * job.batch_of(done + 1) ** 2 for done in range(6)]
        assert rows is None or rows["grad/norm"].tolist() == close_to(expected)

    def test_epochs_are_averaged_and_an_evaluation_is_reported_once(self, tmp_path: Path) -> None:
        history, job = History(), Job(tmp_path, validation=(1.0, 2.0))
        self.train(Tracker([history, Averages(), Throughput()], flush_every=3), job)
        reports, losses = history.window("report"), [job.loss_of(n) for n in range(1, 7)]
        assert reports["epoch/loss"].tolist() == close_to(
            [sum(losses[:3]) / 3, sum(losses[3:]) / 3]
        )
        # If a loop reports after its evaluation has ended, that is known from the second on.
        steps = reports.steps_of("eval/loss").tolist()
        assert steps in ([3, 6], [3, 3, 6])
        assert reports["eval/loss"].tolist() == close_to(
            [2.5 * job.weight_after(n) ** 2 for n in steps]
        )
        assert history.window().steps_of("speed/steps_per_second").tolist() == [3, 6]

    @POISONED
    def test_a_rollback_undoes_a_poisoned_step(
        self, tmp_path: Path, batches: tuple[float, ...], every: int
    ) -> None:
        self._needs("controls")
        history, job = History(), Job(tmp_path, batches=batches, momentum=0.25)
        decays = "OptimizerSettings" in self.monitors
        self.train(Tracker([history, *recovery(job, every, decays)], flush_every=1), job)
        check_recovery(history, job, every, decays)
