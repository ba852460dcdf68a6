import copy
import json

import pytest
import torch
import transformers

import stepsignal as ss
from helpers import check_demo, check_page
from public_api import check_api
from released import ReleasedSample
from resuming import Resuming
from stepsignal.adapters.transformers import TrackerCallback
from stepsignal.testing import AdapterContract, Job
from transformers_model import arguments, trainer_for


class TestTrainer(AdapterContract, ReleasedSample, Resuming):
    sample = "transformers"
    lacks = {"evaluation batches": "the Trainer shows only their means"}

    def train(self, tracker, job):
        trainer = trainer_for(job, TrackerCallback(tracker), save_strategy="epoch")
        trainer.train(resume_from_checkpoint=job.epochs_done > 0)


def test_accumulation_gives_the_mean_of_the_micro_batches(tmp_path):
    job, history = Job(tmp_path, 1, batches=(1.0, 3.0, 2.0, 2.0, 1.0), lr=0.0), ss.History()
    trainer = trainer_for(
        job, TrackerCallback(ss.Tracker([history])), gradient_accumulation_steps=2
    )
    trainer.train()
    assert history.window()["loss"].tolist() == [5, 4, 1]
    assert "training_step" not in vars(trainer)


def test_what_the_model_adds_in_an_evaluation_joins_no_step(tmp_path):
    job, history = Job(tmp_path, batches=(1.0, 3.0), validation=(100.0,)), ss.History()
    tracker = ss.Tracker([history], reduce={"x": "sum"})
    trainer = trainer_for(job, TrackerCallback(tracker), gradient_accumulation_steps=2)
    trainer.model.register_forward_pre_hook(
        lambda model, args, inputs: tracker.add(x=inputs["labels"].sum()), with_kwargs=True
    )
    trainer.train()
    assert history.window()["x"].tolist() == [4, 4]


def language_model(folder, *callbacks, dropout=0.0, **options):
    """Llama's architecture, which normalises by token count, on rows of unequal length."""
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 50}
    config = transformers.LlamaConfig(num_attention_heads=2, attention_dropout=dropout, **sizes)
    rows = [torch.randint(50, (3 + index % 9,)) for index in range(24)]
    history = ss.History()
    trainer = transformers.Trainer(
        transformers.LlamaForCausalLM(config),
        arguments(folder, gradient_accumulation_steps=3, learning_rate=0.01, **options),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        callbacks=[TrackerCallback(ss.Tracker([history, *callbacks]))],
    )
    return trainer, history, rows


def test_losses_go_by_tokens_and_agree_with_the_trainers_log(tmp_path):
    trainer, history, rows = language_model(tmp_path, num_train_epochs=1, logging_steps=4)
    sums = [
        trainer.model(row[None], labels=row[None]).loss.item() * (len(row) - 1) for row in rows[:3]
    ]
    trainer.train()
    losses = history.window()["loss"]
    assert losses[0] == pytest.approx(sum(sums) / (2 + 3 + 4), rel=1e-5)
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses.reshape(2, 4).mean(axis=1) == pytest.approx(logged, rel=1e-4)


@pytest.mark.parametrize("trigger", [ss.At(11), (1, "epoch")])
def test_a_resume_repeats_shuffling_dropout_and_the_schedule(trigger, tmp_path):
    def run(folder, stop_at):
        steering = [ss.Snapshot(folder / "s", trigger), ss.Resume(folder / "s")]
        steering += [ss.StopWhen(ss.At(stop_at)), ss.Decay("lr", 0.5, ss.At(3))]
        options = {"dropout": 0.3, "train_sampling_strategy": "random"}
        language_model(folder, ss.JsonLines(folder / "run"), *steering, **options)[0].train()
        return ss.read_run(folder / "run")["loss"].tolist()

    assert len(run(tmp_path / "cut", 13)) == 13
    assert run(tmp_path / "cut", 99) == run(tmp_path / "whole", 99)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"labels": x} for x in Job.batches)


@pytest.mark.parametrize("trigger", [ss.At(5), ss.At(8), ss.AtEnd()])
def test_a_stream_resumes_in_its_pass_and_a_finished_one_ends(trigger, tmp_path):
    job, path = Job(tmp_path), tmp_path / "s"
    for _ in range(2):
        tracker = ss.Tracker(
            [ss.JsonLines(tmp_path / "run"), ss.Snapshot(path, trigger), ss.Resume(path)]
        )
        trainer = trainer_for(job, TrackerCallback(tracker), max_steps=8)
        trainer.train_dataset = Stream()
        trainer.train()
    losses = ss.read_run(tmp_path / "run")["loss"].tolist()
    assert (losses, tracker.epoch) == (pytest.approx([*map(job.loss_of, range(1, 9))]), 2)


def test_a_snapshot_waits_for_the_evaluation_of_its_step(tmp_path):
    tracker = ss.Tracker([ss.Snapshot(tmp_path / "s", ss.At(2))])
    trainer = trainer_for(Job(tmp_path, validation=(1.0,)), TrackerCallback(tracker), eval_steps=2)
    trainer.args.eval_strategy = transformers.IntervalStrategy.STEPS
    trainer.train()
    saved = json.loads((tmp_path / "s" / "snapshot.json").read_text())["latest"]
    assert saved["eval/loss"] == pytest.approx(Job(tmp_path).weight_after(2) ** 2)


def test_patience_travels_in_the_trainers_checkpoints(tmp_path):
    for epochs in (3, 9):
        tracker = ss.Tracker([ss.StopWhen(ss.Stalled("eval/loss", 3, mode="max"))])
        job = Job(tmp_path, epochs, validation=(1.0,))
        trainer = trainer_for(job, TrackerCallback(tracker), save_strategy="epoch")
        trainer.train(resume_from_checkpoint=epochs == 9)
    assert (tracker.step, tracker.epoch) == (12, 4)
    assert trainer.evaluate([{"labels": 5.0}])["eval_loss"] == tracker.latest["eval/loss"]


def test_the_demo_and_the_manual(tmp_path):
    check_demo("transformers", tmp_path)
    check_page("docs/transformers.md", tmp_path)


def test_the_public_signatures_stand():
    check_api("stepsignal.adapters.transformers")


def test_an_unused_callback_can_be_copied(tmp_path):
    original, job = TrackerCallback(ss.Tracker()), Job(tmp_path)
    callback = copy.deepcopy(original)
    trainer_for(job, callback).train()
    assert (callback.tracker.step, original.tracker.step) == (6, 0)


def test_a_private_name_that_has_moved_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_load_rng_state")
    with pytest.raises(RuntimeError, match=r"_load_rng_state, which transformers 5\."):
        trainer_for(Job(tmp_path), TrackerCallback(ss.Tracker())).train()


def test_a_resume_does_not_evaluate_on_start_again(tmp_path):
    def reports():
        job, history, path = Job(tmp_path, validation=(1.0,)), ss.History(), tmp_path / "s"
        tracker = ss.Tracker([history, ss.Resume(path), ss.Snapshot(path, ss.At(2))])
        trainer_for(job, TrackerCallback(tracker), eval_on_start=True).train()
        return history.window("report").steps.tolist()

    assert (reports(), reports()) == ([0, 3, 6], [3, 6])
