"""Our triggers fire at the same iterations as Chainer's own."""

import pytest
from chainer.training.triggers import IntervalTrigger, ManualScheduleTrigger

import stepsignal as ss
from chainer_model import run, run_with_restarts, trainer_for
from stepsignal.testing import Job

PAIRS = {
    "every 1.5 epochs": (lambda: ss.Every(1.5, "epoch"), IntervalTrigger, 1.5, "epoch"),
    "every 0.75 epochs": (lambda: ss.Every(0.75, "epoch"), IntervalTrigger, 0.75, "epoch"),
    "every 2 epochs": (lambda: ss.Every(2, "epoch"), IntervalTrigger, 2, "epoch"),
    "epochs": (lambda: ss.At(epoch=[0.5, 2, 3.25]), ManualScheduleTrigger, [0.5, 2, 3.25], "epoch"),
    "steps": (lambda: ss.At([1, 4, 5, 9]), ManualScheduleTrigger, [1, 4, 5, 9], "iteration"),
}


@pytest.mark.parametrize("restarts", [[], [2, 4, 5, 6]], ids=["whole", "resumed"])
@pytest.mark.parametrize(("examples", "batch_size"), [(4, 1), (7, 3), (2, 3)])
def test_they_fire_alike(examples, batch_size, restarts, tmp_path):
    def new_trainer():
        job = Job(tmp_path, batches=(1.0,) * examples)
        return trainer_for(job, batch_size, stop=(14, "iteration"))

    theirs, ours = ({name: set() for name in PAIRS} for _ in range(2))
    plain = new_trainer()
    for name, (_, kind, *arguments) in PAIRS.items():
        plain.extend(lambda t, n=name: theirs[n].add(t.updater.iteration), name, kind(*arguments))
    plain.run()

    def start(stopper):
        notes = [
            ss.when(make())(lambda tracker, name=name: ours[name].add(tracker.step))
            for name, (make, *_) in PAIRS.items()
        ]
        saving = ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", ss.AtEnd())
        run(new_trainer(), *notes, *saving, stopper)

    run_with_restarts(start, restarts)
    assert ours == theirs
