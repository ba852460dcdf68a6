"""Monitors and rollbacks, beside the Trainer's own features."""

import math
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file

import stepsignal as ss
from stepsignal.adapters.transformers import TrackerCallback
from stepsignal.testing import Job
from transformers_model import InOrder, trainer_for


def prepared(job, *callbacks, kind=InOrder, overlap=False, **options):
    history = ss.History()
    tracker = ss.Tracker([history, *callbacks], overlap=overlap)
    return trainer_for(job, TrackerCallback(tracker), kind, **options), history


def recovery(folder):
    path = folder / "s" / "{step}"
    snapshot = ss.Snapshot(path, ss.Every(1, "epoch", at_start=True))
    return snapshot, ss.Rollback(path, ss.Spike()), ss.StopOnNonFinite()


def poisoned(step, factor=math.nan):
    class Poisoned(InOrder):
        def compute_loss(self, model, *args, **kwargs):
            loss = super().compute_loss(model, *args, **kwargs)
            return loss * factor if model.training and self.state.global_step + 1 == step else loss

    return Poisoned


@pytest.mark.parametrize("recipe", [None, "skipped update"])
def test_rates_and_norms_agree_with_the_trainers_log(recipe, tmp_path, monkeypatch):
    job = Job(tmp_path, 1, batches=(0.5, 1.0, 2.0, 2.0, 0.5, 0.5, 1.0, 0.5), recipe=recipe)
    options = {"lr_scheduler_type": "linear", "max_grad_norm": 2, "gradient_accumulation_steps": 2}
    monitors, kind = (ss.OptimizerSettings(), ss.GradientNorms()), poisoned(recipe and 3, math.inf)
    trainer, history = prepared(job, *monitors, kind=kind, logging_steps=1, **options)
    if recipe:  # what fp16=True sets on an accelerator, so that clipping unscales first
        trainer.accelerator.native_amp = True
        monkeypatch.setattr(trainer.accelerator.state, "_mixed_precision", "fp16")
    trainer.train()
    rows, theirs = history.window(), trainer.state.log_history[:-1]
    assert rows["lr"].tolist() == [one["learning_rate"] for one in theirs]
    norms = [min(2, one["grad_norm"]) for one in theirs if math.isfinite(one["grad_norm"])]
    assert (rows["grad/norm"].tolist(), norms[:2]) == (pytest.approx(norms), [1.25, 2])


def test_the_trainers_log_is_no_evaluation_that_lacks_a_watched_name(tmp_path):
    job, stop = Job(tmp_path, batches=(1.0,) * 5, validation=(1.0,)), ss.Stalled("eval/loss", 3)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* has not appeared")
        prepared(job, ss.StopWhen(stop), logging_steps=1)[0].train()


@pytest.mark.parametrize("several", [False, True])
def test_averages_give_one_score_for_a_validation_and_none_for_a_test(several, tmp_path):
    def run_test(tracker):
        trainer.evaluate([{"labels": 9.0}], metric_key_prefix="test")

    job = Job(tmp_path, validation=(1.0, 3.0), lr=0.0)
    trainer, history = prepared(job, ss.Averages(), ss.when(ss.At(2))(run_test))
    if several:
        trainer.eval_dataset = {"a": [{"labels": 1.0}], "b": [{"labels": 3.0}]}
    trainer.train()
    run_test(None)
    reports = history.window("report")
    assert [*zip(reports.steps_of("eval/loss"), reports["eval/loss"])] == [(3, 5), (6, 5)]
    assert [*zip(reports.steps_of("test/loss"), reports["test/loss"])] == [(2, 81), (6, 81)]


def test_what_a_callback_logs_for_an_evaluation_is_reported(tmp_path):
    class Scoring(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, **parts):
            trainer.log({"bleu": state.global_step})

    trainer, history = prepared(Job(tmp_path, validation=(1.0,)))
    trainer.add_callback(Scoring())
    trainer.train()
    assert history.window("report")["bleu"].tolist() == [3, 6]


def test_speed_leaves_out_evaluations_and_checkpoints_and_has_the_wait_for_data(tmp_path):
    now = [0.0]

    def spend(seconds, result):
        now[0] += seconds
        return result

    class Slow(InOrder):
        def compute_loss(self, model, *args, **kwargs):
            return spend(3 if model.training else 99, super().compute_loss(model, *args, **kwargs))

        def get_batch_samples(self, *args):
            return spend(1, super().get_batch_samples(*args))

        def save_model(self, *args, **kwargs):
            spend(99, super().save_model(*args, **kwargs))

    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 3}
    job, speed = (
        Job(tmp_path, batches=(1.0,) * 6, validation=(1.0,)),
        ss.Throughput(clock=lambda: now[0]),
    )
    trainer, history = prepared(job, speed, kind=Slow, logging_steps=5, **options)
    trainer.train()
    for name in ("speed/steps_per_second", "speed/data_wait"):
        assert history.window()[name][1:].tolist() == pytest.approx([0.25] * 8, rel=0.01)


@pytest.mark.parametrize(("factor", "overlap"), [(math.nan, False), (30.0, True)])
def test_a_spike_is_undone_before_the_trainer_saves_it(factor, overlap, tmp_path):
    job = Job(tmp_path, 2, batches=(1.0,) * 80, lr=0.001, momentum=0.5)
    options = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 77}
    options.update(logging_nan_inf_filter=False, logging_steps=80, overlap=overlap)
    trainer, history = prepared(job, *recovery(tmp_path), kind=poisoned(76, factor), **options)
    trainer.train()
    losses = history.window()["loss"]
    assert history.window("report").steps_of("rollback/to_step").tolist() == [77]
    assert losses[77:].tolist() == losses[40:43].tolist()
    saved = load_file(tmp_path / "checkpoint-77" / "model.safetensors")["weight"]
    assert saved.square().item() == pytest.approx(losses[40])
    assert math.isfinite(trainer.state.log_history[0]["loss"])


@pytest.mark.parametrize("adapter_first", [False, True])
def test_a_rollback_after_a_resume_outlasts_the_swap_back(adapter_first, tmp_path):
    for epochs in (1, 3):
        swapping = {"recipe": "swapped weights", "adapter_first": adapter_first}
        job = Job(tmp_path, epochs, validation=(1.0,), **swapping)
        resume = ss.Resume(tmp_path / "s" / "{step}")
        trainer, history = prepared(job, *recovery(tmp_path), resume, kind=poisoned(5))
        trainer.train()
    assert history.window()["loss"][3:].tolist() == pytest.approx([*map(job.loss_of, (4, 5, 6))])
    assert torch.tensor(history.window("report")["eval/loss"]).isfinite().all()


def test_an_evaluation_at_the_start(tmp_path):
    job = Job(tmp_path, validation=(2.0,))
    first = ss.when(ss.Every(100, at_start=True))(lambda tracker: tracker.native.evaluate())
    trainer, history = prepared(job, first, ss.Averages())
    trainer.train()
    reports = history.window("report")
    assert (reports.steps_of("eval/loss").tolist(), reports["eval/loss"][0]) == ([0, 3, 6], 4)
    assert history.window()["loss"].tolist() == pytest.approx([*map(job.loss_of, range(1, 7))])
