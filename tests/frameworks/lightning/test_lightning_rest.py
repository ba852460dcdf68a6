"""Validations with weights that are swapped in, beside Lightning's checkpoints and our own."""

import math
import os
import shutil
import signal

import pytest
import torch

import stepsignal as ss
from lightning_model import Scale, Swap, loader, pl, trainer_for
from released import SAMPLES
from stepsignal.adapters.lightning import TrackerCallback
from stepsignal.adapters.torch import TorchControls
from stepsignal.testing import Job

WeightAveraging = vars(pl.callbacks).get("WeightAveraging")


class SwapsItself(Scale):
    """It swaps its weight back after every callback's hook, and so after Lightning's checkpoint."""

    def on_validation_start(self):
        self.trained = self.weight.item()
        self.weight.data.fill_((self.trained + 1) / 2)

    def on_validation_end(self):
        self.weight.data.fill_(self.trained)


def fit(module, *callbacks, others=(), order=1, ckpt_path=None, controls=None, **options):
    history, job = ss.History(), module.job
    tracker = ss.Tracker([history, *callbacks], controls=controls)
    trainer = trainer_for(job, *[TrackerCallback(tracker), *others][::order], **options)
    trainer.fit(module, loader(job.batches), loader(job.validation), ckpt_path=ckpt_path)
    return history, tracker


def at_each_validation(folder):
    """Return the options of `fit` for a checkpoint that is saved in ``on_validation_end``."""
    saving = pl.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, save_on_train_epoch_end=False
    )
    return {"others": [saving], "enable_checkpointing": True}


SWAPS = {
    "a later callback": lambda job: (Scale(job), {"others": [Swap()]}),
    "an earlier callback": lambda job: (Scale(job), {"others": [Swap()], "order": -1}),
    "within the validation's epoch": lambda job: (
        Scale(job),
        {"others": [Swap("on_validation_epoch_start", "on_validation_epoch_end")]},
    ),
    "the module": lambda job: (SwapsItself(job), at_each_validation(job.folder / "own")),
}


@pytest.mark.parametrize("has_own_controls", [False, True])
@pytest.mark.parametrize("swap", SWAPS)
def test_a_best_snapshot_has_the_scored_weights_and_resumes_from_the_trained_ones(
    swap, has_own_controls, tmp_path
):
    def run(epochs):
        module, options = SWAPS[swap](Job(tmp_path, epochs, validation=(1.0,)))
        controls = TorchControls(model=module) if has_own_controls else None
        saving = ss.Snapshot(best, ss.Improved("eval/loss")), ss.Resume(best)
        return fit(module, *saving, controls=controls, **options)[0]

    best, job = tmp_path / "best", Job(tmp_path)
    score = run(1).window("report")["eval/loss"][0]
    assert score != pytest.approx(job.weight_after(3) ** 2)
    assert torch.load(best / "model.pt")["model"]["weight"].square().item() == score
    assert run(2).window()["loss"].tolist() == pytest.approx([*map(job.loss_of, (4, 5, 6))])


@pytest.mark.parametrize("swap", SWAPS)
def test_a_rollback_to_a_best_snapshot_trains_on_from_the_trained_weights(swap, tmp_path):
    job, best = Job(tmp_path, 3, validation=(1.0,)), tmp_path / "best"
    module, options = SWAPS[swap](job)
    keep = ss.Snapshot(best, ss.Improved("eval/loss", mode="max"))
    back = ss.Rollback(best, ss.Stalled("eval/loss", mode="max"))
    losses = fit(module, keep, back, **options)[0].window()["loss"]
    assert losses[6:].tolist() == pytest.approx([*map(job.loss_of, (4, 5, 6))])


@pytest.mark.parametrize("kind", [Scale, SwapsItself])
@pytest.mark.parametrize("interval", [1.0, 2])
def test_a_checkpoint_in_a_validation_resumes_with_it_counted_once(kind, interval, tmp_path):
    def run(**options):
        job = Job(tmp_path, 9, batches=(1.0,) * 4, validation=(1.0,))
        stop = ss.StopWhen(ss.Stalled("eval/loss", 4, mode="max"))
        options.update(at_each_validation(tmp_path), val_check_interval=interval)
        return fit(kind(job), stop, **options)[1].step

    steps_between = 4 if interval == 1 else 2
    assert run() == run(ckpt_path=tmp_path / f"step={2 * steps_between}.ckpt") == 5 * steps_between


@pytest.mark.parametrize("action", [ss.Rollback, ss.RestoreWeights])
def test_a_checkpoint_in_a_validation_holds_what_its_score_has_restored(action, tmp_path):
    class BadScore(Scale):
        def validation_step(self, x):
            self.log("val_loss", math.nan if self.current_epoch == 1 else 1.0)

    job, path = Job(tmp_path, validation=(1.0,)), tmp_path / "s" / "{step}"
    steering = ss.Snapshot(path, ss.At(3)), action(path, ss.Spike("eval/loss"))
    fit(BadScore(job), *steering, **at_each_validation(tmp_path))
    saved = torch.load(tmp_path / "step=6.ckpt", weights_only=False)["state_dict"]["weight"]
    assert saved.item() == pytest.approx(job.weight_after(3))


def test_early_stopping_counts_once_a_validation_that_a_resume_repeats(tmp_path):
    def run(fail_at):
        stop = pl.callbacks.EarlyStopping("val_loss", patience=3, mode="max")
        saving = ss.Snapshot(best, ss.Improved("eval/loss", mode="max")), ss.Resume(best)
        job = Job(tmp_path, 9, batches=(1.0,) * 4, validation=(1.0,), fail_at=fail_at)
        return fit(Scale(job), *saving, others=[stop], val_check_interval=2)[1].step

    best = tmp_path / "best"
    with pytest.raises(FloatingPointError):
        run(3)
    assert run(None) == 8


def test_sigterm_in_a_validation_leaves_the_restore_at_the_end_for_the_end(tmp_path):
    class Signalled(Scale):
        def validation_step(self, x):
            if self.global_step == 6:
                os.kill(os.getpid(), signal.SIGTERM)
            return super().validation_step(x)

    def run(kind):
        first, last = tmp_path / "first", tmp_path / "last"
        steering = ss.Snapshot(first, ss.At(1)), ss.RestoreWeights(first, ss.AtEnd())
        return fit(kind(job), *steering, ss.Snapshot(last, ss.AtEnd()), ss.Resume(last))[0]

    job = Job(tmp_path, 3, validation=(1.0, 2.0))
    with pytest.raises(SystemExit):
        run(Signalled)
    history = run(Scale)
    assert history.window()["loss"].tolist() == pytest.approx([*map(job.loss_of, (7, 8, 9))])
    assert history.window("report").steps.tolist() == [6, 9]


@pytest.mark.parametrize("key", ["trained", "swapped", "averaging"])
@pytest.mark.filterwarnings("ignore:the callbacks have changed")
def test_a_best_snapshot_of_release_0_2_is_resumed(key, tmp_path):
    """Each is of one epoch with `Swap` before the adapter, after it, or ``WeightAveraging``."""
    if key == "averaging" and WeightAveraging is None:
        pytest.skip("it came with Lightning 2.6")
    best = shutil.copytree(SAMPLES / "0.2/lightning-scored" / key, tmp_path / "best")
    job, other = Job(tmp_path, validation=(1.0,)), WeightAveraging if key == "averaging" else Swap
    first = job.weight_after(3)
    if key == "swapped":  # that release could not save the trained weights
        first = torch.load(best / "model.pt")["model"]["weight"].item()
    history = fit(Scale(job), ss.Resume(best), others=[other()])[0]
    assert history.window().steps.tolist() == [4, 5, 6]
    assert history.window()["loss"][0] == pytest.approx(first**2)
    if key != "swapped":
        whole = fit(Scale(job), others=[other()])[0].window("report")["eval/loss"]
        assert history.window("report")["eval/loss"][-1] == pytest.approx(whole[-1])


def test_a_validation_is_recorded_but_saves_nothing_if_a_later_callback_fails(tmp_path):
    class Fails(pl.Callback):
        def on_validation_end(self, trainer, module):
            raise FloatingPointError

    job, history = Job(tmp_path, validation=(1.0,)), ss.History()
    best = ss.Snapshot(tmp_path / "best", ss.Improved("eval/loss"))
    with pytest.raises(FloatingPointError):
        fit(Scale(job), history, best, others=[Fails()], num_sanity_val_steps=0)
    assert history.window("report")["eval/loss"] == pytest.approx([job.weight_after(3) ** 2])
    assert not (tmp_path / "best").exists()
