"""Evaluations with weights that are swapped in, beside the Trainer's checkpoints and our own."""

import math

import pytest
import torch
import transformers

import stepsignal as ss
from stepsignal.adapters.transformers import TrackerCallback
from stepsignal.testing import Job
from transformers_model import InOrder, trainer_for


def swap_in(model):
    model.trained = model.weight.item()
    model.weight.data.fill_((model.trained + 1) / 2)


def swap_back(model):
    model.weight.data.fill_(model.trained)


class Swap(transformers.TrainerCallback):
    """Swaps after each step that is evaluated, and back at the event ``until``."""

    def __init__(self, until):
        setattr(self, until, lambda *_, model, **parts: swap_back(model))

    def on_step_end(self, args, state, control, model, **parts):
        if control.should_evaluate:
            swap_in(model)


def swapping_in(method):
    def swapped(self, *args, **kwargs):
        swap_in(self.model)
        result = getattr(InOrder, method)(self, *args, **kwargs)
        swap_back(self.model)
        return result

    return type("Swapping", (InOrder,), {method: swapped})


def train(job, *callbacks, swap=None, is_first=False, checkpoint=None):
    """Each third step is evaluated and saved. ``swap`` is an event, or a method of the Trainer."""
    history, is_event = ss.History(), swap is not None and swap.startswith("on_")
    tracker = ss.Tracker([history, *callbacks])
    options = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
    kind = InOrder if is_event or swap is None else swapping_in(swap)
    trainer = trainer_for(job, TrackerCallback(tracker), kind, **options)
    if is_event:
        trainer.callback_handler.callbacks.insert(1 if is_first else 99, Swap(swap))
    trainer.train(checkpoint)
    return history, tracker


SWAPS = pytest.mark.parametrize(
    "swapping",
    [
        {"swap": "on_evaluate"},
        {"swap": "on_evaluate", "is_first": True},
        {"swap": "on_save"},
        {"swap": "evaluate"},
    ],
    ids=str,
)


@SWAPS
def test_a_best_snapshot_has_the_scored_weights_and_resumes_from_the_trained_ones(
    swapping, tmp_path
):
    def run(epochs):
        saving = ss.Snapshot(best, ss.Improved("eval/loss")), ss.Resume(best)
        return train(Job(tmp_path, epochs, validation=(1.0,)), *saving, **swapping)[0]

    best, job = tmp_path / "best", Job(tmp_path)
    run(1)
    saved = torch.load(best / "model.pt")["model"]["weight"].item()
    assert saved == pytest.approx((job.weight_after(3) + 1) / 2)
    assert run(2).window()["loss"].tolist() == pytest.approx([*map(job.loss_of, (4, 5, 6))])


@SWAPS
def test_a_rollback_to_a_best_snapshot_trains_on_from_the_trained_weights(swapping, tmp_path):
    job, best = Job(tmp_path, 3, validation=(1.0,)), tmp_path / "best"
    keep = ss.Snapshot(best, ss.Improved("eval/loss", mode="max"))
    back = ss.Rollback(best, ss.Stalled("eval/loss", mode="max"))
    losses = train(job, keep, back, **swapping)[0].window()["loss"]
    assert losses[6:].tolist() == pytest.approx([*map(job.loss_of, (4, 5, 6))])


@pytest.mark.parametrize("swap", ["on_evaluate", "on_save", "_save_checkpoint"])
def test_the_rollback_of_nan_weights_outlasts_a_swap_back(swap, tmp_path):
    job = Job(tmp_path, 1, batches=(1.0, 0.5, math.nan, 1.5), validation=(1.0,))
    steering = ss.Snapshot(tmp_path / "s", ss.At(2)), ss.Rollback(tmp_path / "s", ss.Spike())
    losses = train(job, *steering, swap=swap)[0].window()["loss"]
    assert losses[3] == pytest.approx((1.5 * job.weight_after(2)) ** 2)


@pytest.mark.parametrize("swap", [None, "on_save"])
def test_a_checkpoint_resumes_with_its_evaluation_counted_once(swap, tmp_path):
    def run(checkpoint=None):
        stop = ss.StopWhen(ss.Stalled("eval/loss", 3, mode="max"))
        keep = ss.Snapshot(tmp_path / "best", ss.Improved("eval/loss", mode="max"))
        job = Job(tmp_path, 9, validation=(1.0,))
        rows = ss.JsonLines(tmp_path / "run.jsonl")
        step = train(job, rows, ss.Averages(), stop, keep, swap=swap, checkpoint=checkpoint)[1].step
        return step, ss.read_run(tmp_path / "run.jsonl", "report").steps_of("eval/loss").tolist()

    assert run() == run(str(tmp_path / "checkpoint-6")) == (12, [3, 6, 9, 12])


@pytest.mark.parametrize("event", ["on_epoch_end", "on_evaluate"])
def test_a_callback_that_saves_the_model_ends_no_epoch_early(event, tmp_path):
    history, saver = ss.History(), transformers.TrainerCallback()
    setattr(saver, event, lambda *_, **parts: trainer.save_model(tmp_path / "model"))
    tracker = ss.Tracker([history, ss.Averages()])
    job = Job(tmp_path, validation=(1.0,))
    trainer = trainer_for(job, TrackerCallback(tracker), save_strategy="epoch")
    trainer.add_callback(saver)
    trainer.train()
    scores = [row["epoch"] for row in history.window("report").rows() if "eval/loss" in row]
    assert (scores, tracker.epoch) == ([0, 1], 2)


def test_a_validation_is_recorded_but_saves_nothing_if_a_later_callback_fails(tmp_path):
    class Fails(transformers.TrainerCallback):
        def on_evaluate(self, *arguments, **parts):
            raise FloatingPointError

    job, history = Job(tmp_path, validation=(1.0,)), ss.History()
    best = ss.Snapshot(tmp_path / "best", ss.Improved("eval/loss"))
    trainer = trainer_for(job, TrackerCallback(ss.Tracker([history, best])))
    trainer.add_callback(Fails())
    with pytest.raises(FloatingPointError):
        trainer.train()
    assert history.window("report")["eval/loss"] == pytest.approx([job.weight_after(3) ** 2])
    assert not (tmp_path / "best").exists()
