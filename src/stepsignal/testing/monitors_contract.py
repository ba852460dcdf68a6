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

#: Gives a test ``batches``, of which one is NaN, and ``every``, the steps between snapshots.
POISONED = pytest.mark.parametrize(
    ("batches", "every"),
    [((1.0, 0.5, 1.5, math.nan, 0.75), 2), ((1.0, 0.5, math.nan, 1.5, 0.75), 100)],
    ids=["to a snapshot", "to the start"],
)


def recovery(job: Job, every: int, decays: bool) -> list[Callback]:
    """Return callbacks that roll back a NaN step. If ``decays``, the rate halves after step 3."""
    path = job.folder / "snapshots" / "{step}"
    callbacks = [Snapshot(path, Every(every, at_start=True)), Rollback(path, Spike())]
    decay = [Decay("lr", 0.5, At(3))] if decays else []
    return [*callbacks, StopOnNonFinite(), *decay]


def check_recovery(history: History, job: Job, every: int, decays: bool) -> None:
    """Assert that each NaN step was undone at once, in a run with the callbacks of `recovery`.

    The momentum must be rolled back with the weight, and the learning rate must not be.
    """
    losses, rollbacks = _simulate_recovery(job, every, decays, rate_is_in_velocity=False)
    keras_losses, _ = _simulate_recovery(job, every, decays, rate_is_in_velocity=True)
    reports, name = history.window("report"), "rollback/to_step"
    assert list(zip(reports.steps_of(name).tolist(), reports[name].tolist())) == rollbacks
    expected = [pytest.approx(values, rel=1e-4, nan_ok=True) for values in (losses, keras_losses)]
    assert history.window()["loss"].tolist() in expected


def _simulate_recovery(
    job: Job, every: int, decays: bool, rate_is_in_velocity: bool
) -> tuple[list[float], list[tuple[int, int]]]:
    """Return the expected losses, and each rollback as its step and the step that it goes back to.

    Keras applies the learning rate to the gradient before that is added to the velocity. PyTorch
    applies it to the velocity. The two differ once the rate changes.
    """
    weight, velocity = 1.0, 0.0
    saved_weight, saved_velocity, saved_step = weight, velocity, 0
    losses = []
    rollbacks = []
    for step in range(1, job.epochs * len(job.batches) + 1):
        x = job.batch_of(step)
        lr = job.lr * (0.5 if decays and step > 3 else 1)
        gradient_scale, velocity_scale = (lr, 1.0) if rate_is_in_velocity else (1.0, lr)
        losses.append((weight * x) ** 2)
        velocity = job.momentum * velocity + gradient_scale * 2 * weight * x**2
        weight -= velocity_scale * velocity
        if math.isnan(x):
            weight, velocity = saved_weight, saved_velocity
            rollbacks.append((step, saved_step))
        if step % every == 0:
            saved_weight, saved_velocity, saved_step = weight, velocity, step
    return losses, rollbacks


class MonitorsContract(ContractBase):
    #: Which of "OptimizerSettings" and "GradientNorms" must work. The others may be refused.
    monitors: ClassVar[Collection[str]] = ()

    def _monitored(self, job: Job, monitor: Callback, *others: Callback) -> Any:
        """Train with a monitor, and return the training rows.

        Return None if the monitor was refused before the first step and is not among `monitors`.
        """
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
        # A loop may report only after its evaluation has ended. `Averages` learns that from the
        # first evaluation, which may therefore be reported twice.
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
