"""Branches under the Trainer, beside closed forms."""

from contextlib import suppress

import pytest
import transformers

import stepsignal as ss
from frozen_bases import CrashAt
from helpers import contents
from stepsignal.adapters.transformers import TrackerCallback
from stepsignal.testing import Job
from transformers_model import trainer_for


def train(folder, epochs, *others, crash=None, start_from=None, **options):
    """Return the trainer, and the rates of all the folder's steps."""
    callbacks = ss.defaults(
        folder, snapshot=ss.Every(1, at_start=True) | ss.AtEnd(), keep=9, start_from=start_from
    )
    tracker = ss.Tracker([*callbacks, ss.OptimizerSettings(), CrashAt(crash)])
    job = Job(folder / "own", epochs, validation=(1.0,))
    trainer = trainer_for(job, TrackerCallback(tracker), **options)
    for callback in others:
        trainer.add_callback(callback)
    with suppress(InterruptedError):
        trainer.train()
    rows = ss.read_run(folder / "run.jsonl")
    return trainer, rows["lr"].tolist()


@pytest.mark.parametrize("parents", ["cosine", "reduce_lr_on_plateau"])
def test_a_longer_branch_has_its_own_curve_at_that_step_also_if_it_is_cut_off(parents, tmp_path):
    train(tmp_path / "parent", 2, lr_scheduler_type=parents)
    options = {"lr_scheduler_type": "linear", "start_from": tmp_path / "parent/snapshots/4"}
    whole, _ = train(tmp_path / "whole", 3, **options)
    train(tmp_path / "cut", 3, crash=5, **options)
    resumed, rates = train(tmp_path / "cut", 3, **options)
    assert rates == pytest.approx([Job.lr * (1 - step / 9) for step in range(4, 9)])
    assert resumed.model.weight == whole.model.weight


def test_a_branch_of_a_stopped_run_has_new_patience_and_a_best_checkpoint_of_its_own(tmp_path):
    def run(name, **options):
        best = {"metric_for_best_model": "loss", "greater_is_better": True}  # it only gets worse
        saving = {"save_strategy": "epoch", "save_total_limit": 1, "load_best_model_at_end": True}
        stopping = transformers.EarlyStoppingCallback(1)
        return train(tmp_path / name, 9, stopping, **best, **saving, **options)[0]

    assert run("parent").state.global_step == 6
    before = contents(tmp_path / "parent")
    branch = run("branch", start_from=tmp_path / "parent/snapshots/{step}")
    assert branch.state.global_step == 12
    assert branch.state.best_model_checkpoint == str(tmp_path / "branch/own/checkpoint-9")
    assert branch.model.weight.item() == pytest.approx(Job(None).weight_after(9))
    assert contents(tmp_path / "parent") == before
