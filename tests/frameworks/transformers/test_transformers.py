import copy
import json
import os

import pytest
import torch
import transformers

import stepsignal as ss
from helpers import check_demo, check_page
from public_api import check_api
from stepsignal.adapters.transformers import TrackerCallback
from stepsignal.testing import Job
from transformers_model import InOrder, arguments, trainer_for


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
    assert history.window("eval")["x"].tolist() == [100, 100]


def language_model(folder, *callbacks, dropout=0.0, **options):
    """Llama's architecture, which normalises by token count, on rows of unequal length."""
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 50}
    config = transformers.LlamaConfig(num_attention_heads=2, attention_dropout=dropout, **sizes)
    rows = [torch.randint(50, (3 + index % 9,)) for index in range(24)]
    history = ss.History()
    trainer = (transformers.Trainer if dropout else InOrder)(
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
    tokens = 3 + 4 + 5 if transformers.__version__.startswith("4.") else 2 + 3 + 4  # as it counts
    assert losses[0] == pytest.approx(sum(sums) / tokens, rel=1e-5)
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses.reshape(2, 4).mean(axis=1) == pytest.approx(logged, rel=1e-4)


@pytest.mark.parametrize("trigger", [ss.At(11), ss.At(8), (1, "epoch")])
def test_a_resume_repeats_shuffling_dropout_and_the_schedule(trigger, tmp_path):
    def run(folder, stop_at):
        steering = [ss.Snapshot(folder / "s", trigger), ss.Resume(folder / "s")]
        steering += [ss.StopWhen(ss.At(stop_at)), ss.Decay("lr", 0.5, ss.At(3))]
        options = {"dropout": 0.3}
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
    assert trainer.evaluate([{"labels": 5.0}])["eval_loss"] == tracker.latest["test/loss"]


@pytest.mark.own_process
def test_the_demo_and_the_manual(tmp_path):
    check_demo("transformers", tmp_path)
    check_page("docs/pytorch.md", tmp_path, "transformers", transformers=24)


def test_the_public_signatures_stand():
    check_api("stepsignal.adapters.transformers")


def test_an_unused_callback_can_be_copied(tmp_path):
    original, job = TrackerCallback(ss.Tracker()), Job(tmp_path)
    callback = copy.deepcopy(original)
    trainer_for(job, callback).train()
    assert (callback.tracker.step, original.tracker.step) == (6, 0)


def test_a_resume_does_not_evaluate_on_start_again(tmp_path):
    def reports():
        job, history, path = Job(tmp_path, validation=(1.0,)), ss.History(), tmp_path / "s"
        tracker = ss.Tracker([history, ss.Resume(path), ss.Snapshot(path, ss.At(2))])
        trainer_for(job, TrackerCallback(tracker), eval_on_start=True).train()
        return history.window("report").steps.tolist()

    assert (reports(), reports()) == ([0, 3, 6], [3, 6])


@pytest.mark.parametrize("step", [1, 3, 4, 5])
@pytest.mark.parametrize("beside_checkpoint", [False, True])
def test_a_resume_knows_an_epochs_short_last_group(step, beside_checkpoint, tmp_path):
    class OwnOrder(transformers.Trainer):
        def _get_train_sampler(self, *dataset):
            return torch.utils.data.SubsetRandomSampler(range(5))  # from the global generator

    def run(checkpoint=None):
        history, path = ss.History(), tmp_path / "s"
        tracker = ss.Tracker([history, ss.Resume(path), ss.Snapshot(path, ss.At(step))])
        job = Job(tmp_path, 3, batches=(1.0, 0.5, 1.5, 0.25, 2.0), validation=(1.0,))
        options = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
        trainer = trainer_for(job, TrackerCallback(tracker), OwnOrder, logging_steps=1, **options)
        trainer.train(checkpoint)
        logged = [one["epoch"] for one in trainer.state.log_history if "loss" in one]
        window = history.window()
        return [*zip(window["loss"], window.epochs, logged[-len(window) :])]

    whole = run()
    assert run(str(tmp_path / "checkpoint-1") if beside_checkpoint else None) == whole[step:]


def test_the_trainers_log_is_reported_at_its_step(tmp_path):
    class Rewarded(InOrder):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if model.training:
                self.log({"x": inputs["labels"].item()})
            return super().compute_loss(model, inputs, *args, **kwargs)

        def log(self, logs, *rest):
            name = "eval_reward" if "eval_loss" in logs else "reward"
            super().log(logs if "x" in logs else {**logs, name: self.state.global_step}, *rest)

    job, history = Job(tmp_path, batches=(1.0, 3.0, 2.0, 2.0), validation=(1.0,)), ss.History()
    options = {"logging_strategy": "epoch", "max_grad_norm": 99, "gradient_accumulation_steps": 2}
    trainer = trainer_for(job, TrackerCallback(ss.Tracker([history])), Rewarded, **options)
    trainer.train()
    reports = history.window("report")
    for name in ("grad_norm", "learning_rate", "reward", "eval_reward"):
        theirs = [(one["step"], one[name]) for one in trainer.state.log_history if name in one][:2]
        ours = name.replace("eval_", "eval/")
        assert [*zip(reports.steps_of(ours), reports[ours])] == theirs
    assert reports.epochs.tolist() == [0, 0, 1, 1]
    assert (history.window()["x"].tolist(), "loss" in reports) == ([2] * 4, False)


def test_a_test_run_keeps_its_name_and_is_no_best_score(tmp_path):
    job, scores = Job(tmp_path, validation=(1.0,)), []
    note = ss.when(ss.Improved("eval/loss"))(lambda tracker: scores.append(tracker.trigger_row))
    tracker = ss.Tracker([note])
    trainer = trainer_for(job, TrackerCallback(tracker))
    trainer.train()
    loss = trainer.evaluate([{"labels": 0.5}], metric_key_prefix="test")["test_loss"]
    trainer.evaluate()
    assert (tracker.latest["test/loss"], "eval/test_loss" in tracker.latest) == (loss, False)
    assert (len(scores), tracker.latest["eval/loss"]) == (2, pytest.approx(4 * loss))


@pytest.mark.parametrize(("call", "phase"), [("evaluate", "eval"), ("predict", "predict")])
@pytest.mark.parametrize("in_training", [False, True])
def test_each_batch_of_a_call_has_a_row(call, phase, in_training, tmp_path):
    def run(tracker=None):
        getattr(trainer, call)([{"labels": x} for x in (1.0, 2.0, 3.0)])

    job, history = Job(tmp_path, 1, lr=0.0), ss.History()
    tracker = ss.Tracker([history, ss.when(ss.At(2))(run)])
    trainer = trainer_for(job, TrackerCallback(tracker))
    trainer.train() if in_training else run()
    assert history.window(phase)["loss"].tolist() == [1, 4, 9]
    name = "eval/loss" if phase == "eval" else "test/loss"
    assert history.window("report")[name].tolist() == pytest.approx([14 / 3])
    assert (tracker.phase, tracker.step) == (None, 3 * in_training)
    assert not {"evaluation_loop", "prediction_step"} & vars(trainer).keys()


def test_an_evaluation_that_fails_ends_its_phase(tmp_path):
    history = ss.History()
    tracker = ss.Tracker([history])
    trainer = trainer_for(Job(tmp_path), TrackerCallback(tracker))
    trainer.model.register_forward_hook(lambda _, __, out: {**out, "y": 1 / out["loss"].item()})
    with pytest.raises(ZeroDivisionError):
        trainer.evaluate([{"labels": 2.0}, {"labels": 0.0}])
    assert (tracker.phase, history.window("eval")["loss"].tolist()) == (None, [4])


def test_an_error_in_the_optimizer_ends_the_run(tmp_path):
    tracker = ss.Tracker()
    trainer = trainer_for(Job(tmp_path), TrackerCallback(tracker))
    trainer.optimizer.register_step_pre_hook(lambda *_: 1 / (2 - tracker.step) and None)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert (tracker.phase, tracker.step) == (None, 2)


@pytest.mark.parametrize("adapter_first", [False, True])
def test_a_setback_restores_the_swapped_weights_that_were_best(adapter_first, tmp_path):
    job = Job(tmp_path, 3, validation=(1.0,), recipe="swapped weights", adapter_first=adapter_first)
    history, best = ss.History(), tmp_path / "best"
    keep = ss.Snapshot(best, ss.Improved("eval/loss", mode="max"))
    restore = ss.RestoreWeights(best, ss.Stalled("eval/loss", mode="max"))
    trainer_for(job, TrackerCallback(ss.Tracker([history, keep, restore]))).train()
    assert history.window()["loss"][6] == pytest.approx((job.weight_after(3) + 1) ** 2 / 4)


def test_the_trainers_best_checkpoint_and_patience_go_on_after_a_resume(tmp_path):
    def run(fail_at):
        tracker = ss.Tracker([ss.Snapshot(tmp_path / "s", (1, "epoch")), ss.Resume(tmp_path / "s")])
        job = Job(tmp_path / "own", 9, validation=(1.0,), fail_at=fail_at)
        best = {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 1}
        trainer = trainer_for(job, TrackerCallback(tracker), save_strategy="epoch", **best)
        trainer.add_callback(transformers.EarlyStoppingCallback(3))
        trainer.train()
        return tracker.step

    with pytest.raises(FloatingPointError):
        run(8)
    assert (run(None), os.listdir(tmp_path / "own")) == (12, ["checkpoint-3"])


def test_the_last_snapshot_has_the_trainers_best_model_and_resumes_from_the_trained_one(tmp_path):
    def run(epochs):
        history, path = ss.History(), tmp_path / "s"
        tracker = ss.Tracker([history, ss.Snapshot(path, ss.AtEnd()), ss.Resume(path)])
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
        best.update(greater_is_better=True, save_strategy="epoch")
        job = Job(tmp_path, epochs, validation=(1.0,))
        trainer_for(job, TrackerCallback(tracker), **best).train()
        return history.window()["loss"].tolist()

    assert run(2) + run(3) == pytest.approx([*map(Job(tmp_path).loss_of, range(1, 10))])
    saved = torch.load(tmp_path / "s" / "model.pt")["model"]["weight"].item()
    assert saved == pytest.approx(Job(tmp_path).weight_after(3))
