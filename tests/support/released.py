"""Resumes what release 0.1.0 stored: under tests/samples, a folder for each kind of controls.

Each holds the run file and the snapshots of `run(..., fail_at=9)`. They stand for users' data.
"""

import shutil

import pytest

import stepsignal as ss
from helpers import ROOT
from stepsignal.testing import Job

SAMPLES = ROOT / "tests" / "samples"


def run(train, folder, own_files, fail_at):
    worse = ss.Stalled("eval/loss", mode="max")
    callbacks = [
        ss.JsonLines(folder / "run.jsonl"),
        ss.Snapshot(folder / "best", ss.Improved("eval/loss", mode="max")),
        ss.RestoreWeights(folder / "best", worse),
        ss.Decay("lr", 0.5, worse),
        ss.StopWhen(ss.Stalled("eval/loss", 3, mode="max")),
        ss.Snapshot(folder / "last", ss.At(7)),
        ss.Resume(folder / "last"),
    ]
    job = Job(own_files, epochs=9, validation=(1.0,), momentum=0.125, fail_at=fail_at)
    train(ss.Tracker(callbacks), job)
    steps, reports = (ss.read_run(folder / "run.jsonl", phase) for phase in ("train", "report"))
    return [*steps.steps, *steps["loss"], *reports.steps, *reports["eval/loss"]]


class ReleasedSample:
    """Goes beside `AdapterContract`, whose ``train`` it uses."""

    sample: str

    def test_a_snapshot_of_the_first_release_gives_the_same_run(self, tmp_path):
        shutil.copytree(SAMPLES / self.sample, tmp_path / "cut")
        whole = run(self.train, tmp_path / "whole", tmp_path / "1", None)
        # Five steps are left, so this fails if it starts afresh.
        resumed = run(self.train, tmp_path / "cut", tmp_path / "2", fail_at=7)
        assert resumed == pytest.approx(whole, rel=1e-6)
