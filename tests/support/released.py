"""Resumes what earlier releases stored. The files under tests/samples stand for users' data.

Release 0.1.0 wrote the folders at the top, each with `run(..., fail_at=9)`. Release 0.2.0 wrote
those in 0.2, with `run_with_defaults(..., fail_at=9)` or `run_own_loop(..., steps=4)`.
"""

import shutil

import pytest

import stepsignal as ss
from helpers import ROOT
from stepsignal.testing import Job

SAMPLES = ROOT / "tests" / "samples"


def steering(folder):
    worse = ss.Stalled("eval/loss", mode="max")
    return [
        ss.RestoreWeights(folder / "best", worse),
        ss.Decay("lr", 0.5, worse),
        ss.StopWhen(ss.Stalled("eval/loss", 3, mode="max")),
    ]


def numbers_after(train, tracker, folder, own_files, fail_at):
    job = Job(own_files, epochs=9, validation=(1.0,), momentum=0.125, fail_at=fail_at)
    train(tracker, job)
    steps, reports = (ss.read_run(folder / "run.jsonl", phase) for phase in ("train", "report"))
    return [*steps.steps, *steps["loss"], *reports.steps, *reports["eval/loss"]]


def run(train, folder, own_files, fail_at):
    callbacks = [
        ss.JsonLines(folder / "run.jsonl"),
        ss.Snapshot(folder / "best", ss.Improved("eval/loss", mode="max")),
        *steering(folder),
        ss.Snapshot(folder / "last", ss.At(7)),
        ss.Resume(folder / "last"),
    ]
    return numbers_after(train, ss.Tracker(callbacks), folder, own_files, fail_at)


def run_with_defaults(train, folder, own_files, fail_at, snapshot=None):
    """Without a config of its own, so that the snapshots hold the one that a trainer offers."""
    usual = ss.defaults(folder, snapshot=snapshot or ss.At(7), best="eval/loss", mode="max")
    tracker = ss.Tracker([*usual, *steering(folder)])
    return numbers_after(train, tracker, folder, own_files, fail_at)


def run_own_loop(make, folder, steps):
    """Return the steps that this start trained, and the losses of the whole run."""
    job, trained = Job(folder, momentum=0.5), []
    controls, step, _ = make(job)
    callbacks = [*ss.defaults(folder, keep=1), ss.Decay("lr", 0.5, ss.At(2))]
    with ss.Tracker(callbacks, controls=controls, total_steps=steps, config={"seed": 0}) as tracker:
        for _ in tracker.epochs(3):
            for x in tracker.steps(job.batches):
                tracker.record(loss=step(x))
                trained.append(tracker.step)
    return trained, ss.read_run(folder / "run.jsonl")["loss"].tolist()


class ReleasedSample:
    """Goes beside `AdapterContract`, whose ``train`` it uses."""

    sample: str

    def check_sample(self, name, run, tmp_path, steps_left=6):
        shutil.copytree(SAMPLES / name, tmp_path / "cut")
        whole = run(self.train, tmp_path / "whole", tmp_path / "1", None)
        # The job fails if it starts afresh, since that takes more steps than are left.
        resumed = run(self.train, tmp_path / "cut", tmp_path / "2", fail_at=steps_left + 1)
        assert resumed == pytest.approx(whole, rel=1e-6)

    def test_a_snapshot_of_release_0_1_gives_the_same_run(self, tmp_path):
        self.check_sample(self.sample, run, tmp_path)

    def test_a_snapshot_of_release_0_2_gives_the_same_run(self, tmp_path):
        self.check_sample(f"0.2/{self.sample}", run_with_defaults, tmp_path)


class ReleasedControlsSample:
    """Goes beside `ControlsContract`, whose ``make`` it uses."""

    sample: str

    def test_a_snapshot_of_release_0_2_gives_the_same_run(self, tmp_path):
        shutil.copytree(SAMPLES / "0.2" / self.sample, tmp_path / "cut")
        _, whole = run_own_loop(self.make, tmp_path / "whole", 9)
        trained, losses = run_own_loop(self.make, tmp_path / "cut", 9)
        assert (trained, losses) == ([5, 6, 7, 8, 9], pytest.approx(whole, rel=1e-6))
