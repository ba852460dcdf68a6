import copy
import os
import pickle
import signal

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging

import stepsignal as ss
from helpers import check_demo, check_page, timeless
from lightning_model import Scale, loader, trainer_for
from public_api import check_api
from released import ReleasedSample
from resuming import Resuming
from stepsignal.adapters.lightning import TrackerCallback
from stepsignal.testing import AdapterContract, Job


class TestLightning(AdapterContract, ReleasedSample, Resuming):
    sample = "lightning"

    def train(self, tracker, job):
        trainer, path = trainer_for(job, TrackerCallback(tracker)), job.folder / "own.ckpt"
        loaders = loader(job.batches), loader(job.validation)
        trainer.fit(Scale(job), *loaders, ckpt_path=path if job.epochs_done else None)
        trainer.save_checkpoint(path)


def fit(module, *callbacks, others=(), ckpt_path=None, **options):
    history, job = ss.History(), module.job
    callback = TrackerCallback(ss.Tracker([history, *callbacks]))
    trainer = trainer_for(job, callback, *others, **options)
    trainer.fit(module, loader(job.batches), loader(job.validation), ckpt_path=ckpt_path)
    return history, callback.tracker


@pytest.mark.parametrize(("factor", "expected"), [(2, [5, 4, 1]), (4, [4.5, 1])])
def test_accumulation_gives_the_undivided_mean(factor, expected, tmp_path):
    job = Job(tmp_path, 1, batches=(1.0, 3.0, 2.0, 2.0, 1.0), lr=0.0)
    history, tracker = fit(Scale(job), accumulate_grad_batches=factor)
    assert history.window()["loss"].tolist() == expected
    assert (tracker.total_steps, tracker.epoch) == (len(expected), 1)


def test_the_module_adds_weights_and_abandons_a_batch(tmp_path):
    class Adding(Scale):
        def training_step(self, x):
            tracker.add(tokens=x.sum())
            self.log("largest", x.sum())
            if x == 9:
                return tracker.discard()
            return super().training_step(x)

        def validation_step(self, x):
            tracker.add(tokens=100)  # also in the sanity check
            return super().validation_step(x)

    job, history = Job(tmp_path, 1, 0, (3.0, 1.0, 9.0, 2.0), (1.0,), lr=0.0), ss.History()
    rules = {"tokens": "sum", "loss": ss.Weighted("tokens"), "largest": "max"}
    tracker = ss.Tracker([history], reduce=rules)
    trainer = trainer_for(job, TrackerCallback(tracker), accumulate_grad_batches=2)
    trainer.fit(Adding(job), loader(job.batches), loader(job.validation))
    window = history.window()
    assert window["loss"].tolist() == [(9 * 3 + 1) / 4, 4]
    assert (window["tokens"].tolist(), window["largest"][0]) == ([4, 2], 3)
    assert history.window("eval")["tokens"].tolist() == [100]


def test_a_logged_value_belongs_to_its_own_step_alone(tmp_path):
    class Logging(Scale):
        def training_step(self, x):
            self.log("x", x.sum(), on_epoch=True)
            if self.global_step == 1:
                self.log("step", 7.0)
            return super().training_step(x)

        def on_train_epoch_end(self):
            self.log("late", 3.0)

    history, _ = fit(Logging(Job(tmp_path, 1)))
    assert history.window()["x"].tolist() == [1, 0.5, 1.5]
    assert history.window().steps_of("logged/step").tolist() == [2]
    assert history.window("report")["epoch/x"].tolist() == [1]
    assert history.window("report")["epoch/late"].tolist() == [3]


def test_manual_accumulation_gives_the_mean(tmp_path):
    class Manual(Scale):
        automatic_optimization = False

        def training_step(self, x, index):
            if index % 2:
                self.optimizers().step()
            return super().training_step(x)

    history, _ = fit(Manual(Job(tmp_path, 1, batches=(1.0, 3.0, 2.0, 2.0))))
    assert history.window()["loss"].tolist() == [5, 4]


@pytest.mark.parametrize("step", [3, 4])
def test_resume_beside_a_checkpoint_of_the_same_step(step, tmp_path):
    def run(job, **options):
        steering = ss.Snapshot(tmp_path / "s", ss.At(step)), ss.Resume(tmp_path / "s")
        others = [ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)]
        return fit(Scale(job), *steering, others=others, enable_checkpointing=True, **options)

    with pytest.raises(FloatingPointError):
        run(Job(tmp_path, fail_at=6))
    history, tracker = run(Job(tmp_path), ckpt_path=tmp_path / f"step={step}.ckpt")
    expected = [*map(Job(tmp_path).loss_of, range(step + 1, 7))]
    assert (history.window()["loss"].tolist(), tracker.epoch) == (pytest.approx(expected), 2)


def test_patience_travels_in_lightnings_checkpoints_and_testing_winds_nothing_back(tmp_path):
    def run(epochs, **options):
        stop = ss.StopWhen(ss.Stalled("eval/loss", 3, mode="max"))
        saving = {"others": [ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)]}
        module = Scale(Job(tmp_path, epochs, validation=(1.0,)))
        return fit(module, stop, enable_checkpointing=True, **saving, **options)[1]

    run(3)
    tracker = run(9, ckpt_path=tmp_path / "step=9.ckpt")
    assert (tracker.step, tracker.stop_requested) == (12, True)
    tracker.native.validate(dataloaders=loader([1.0]), ckpt_path=tmp_path / "step=3.ckpt")
    assert tracker.step == 12


def test_a_decay_outlasts_the_modules_scheduler(tmp_path):
    class Scheduled(Scale):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1)]

    job = Job(tmp_path)
    history, _ = fit(Scheduled(job), ss.Decay("lr", 0.25, ss.At(2)))
    expected = [job.loss_of(step, 2, 0.25) for step in range(1, 7)]
    assert history.window()["loss"].tolist() == pytest.approx(expected)


def test_spawning_is_refused_with_a_way_out():
    with pytest.raises(TypeError, match="strategy='ddp'"):
        pickle.dumps(TrackerCallback(ss.Tracker()))


def test_max_steps_cuts_an_epoch_short(tmp_path):
    _, tracker = fit(Scale(Job(tmp_path)), max_steps=4)
    assert (tracker.step, tracker.epoch, tracker.total_steps) == (4, 1, 4)


def test_lightnings_sigterm_saves_a_snapshot_to_resume_from(tmp_path):
    def run():
        preempt = ss.when(ss.At(4))(lambda tracker: os.kill(os.getpid(), signal.SIGTERM))
        steering = ss.Snapshot(tmp_path / "s", ss.AtEnd()), ss.Resume(tmp_path / "s")
        return fit(Scale(Job(tmp_path)), preempt, *steering)[0].window()

    with pytest.raises(SystemExit):
        run()
    assert run()["loss"].tolist() == pytest.approx([*map(Job(tmp_path).loss_of, (5, 6))])


def test_the_demo_and_the_manual(tmp_path):
    check_demo("lightning", tmp_path)
    check_page("docs/lightning.md", tmp_path)


def test_the_public_signatures_stand():
    check_api("stepsignal.adapters.lightning")


def test_an_unused_callback_can_be_copied(tmp_path):
    original, job = TrackerCallback(ss.Tracker()), Job(tmp_path)
    callback = copy.deepcopy(original)
    trainer_for(job, callback).fit(Scale(job), loader(job.batches))
    assert (callback.tracker.step, original.tracker.step) == (6, 0)


def test_a_private_name_that_has_moved_is_refused_before_training(tmp_path):
    job = Job(tmp_path)
    trainer = trainer_for(job, TrackerCallback(ss.Tracker()))
    del trainer.fit_loop.epoch_loop._batches_that_stepped
    with pytest.raises(RuntimeError, match=r"_batches_that_stepped, which lightning 2\."):
        trainer.fit(Scale(job), loader(job.batches))
    assert job.steps_begun == 0


class Noisy(Scale):
    signal_in = None

    def training_step(self, x):
        if (self.signal_in, self.global_step) == ("step", 3):
            os.kill(os.getpid(), signal.SIGTERM)
        return super().training_step(x) * torch.rand(())

    def validation_step(self, x):
        if (self.signal_in, self.global_step) == ("validation", 4):
            os.kill(os.getpid(), signal.SIGTERM)
        return super().validation_step(x)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


@pytest.mark.parametrize("where", ["step", "validation", "a crash"])
def test_a_resume_has_the_same_noise_validations_and_plateau(where, tmp_path):
    def run(folder, where=None):
        torch.manual_seed(0)
        fail_at = 14 if where == "a crash" else None
        module = Noisy(Job(folder, 4, batches=(1.0,) * 6, validation=(1.0, 2.0), fail_at=fail_at))
        module.signal_in = where
        steering = [ss.Snapshot(folder / "s", (1, "epoch") | ss.AtEnd()), ss.Resume(folder / "s")]
        fit(module, ss.JsonLines(folder / "run"), *steering, val_check_interval=2)
        return [timeless(ss.read_run(folder / "run", one)) for one in ("train", "eval", "report")]

    with pytest.raises((SystemExit, FloatingPointError)):
        run(tmp_path / "cut", where)
    assert run(tmp_path / "cut") == run(tmp_path / "whole")


def test_a_crash_in_the_validation_at_max_steps_is_followed_by_it(tmp_path):
    class Failing(Scale):
        def validation_step(self, x):
            assert self.global_step != 6
            return super().validation_step(x)

    def run(kind):
        steering = ss.Snapshot(tmp_path / "s", ss.Every(2)), ss.Resume(tmp_path / "s")
        return fit(kind(Job(tmp_path, 9, validation=(1.0,))), *steering, max_steps=6)[0]

    with pytest.raises(AssertionError):
        run(Failing)
    assert run(Scale).window("report").steps.tolist() == [6]


@pytest.mark.parametrize("order", [1, -1])
def test_averaged_weights_are_the_best_and_are_resumed(order, tmp_path):
    def train(name, epochs):
        job, folder, history = (
            Job(tmp_path, epochs, validation=(1.0,)),
            tmp_path / name,
            ss.History(),
        )
        saving = [
            ss.Snapshot(folder / "best", ss.Improved("eval/loss")),
            ss.Resume(folder / "last"),
        ]
        tracker = ss.Tracker([history, *saving, ss.Snapshot(folder / "last", ss.AtEnd())])
        trainer = trainer_for(job, *[TrackerCallback(tracker), WeightAveraging()][::order])
        trainer.fit(Scale(job), loader(job.batches), loader(job.validation))
        return history.window()["loss"].tolist(), history.window("report")["eval/loss"].tolist()

    losses, scores = train("whole", 3)
    train("cut", 1)
    assert train("cut", 3) == (losses[3:], scores[1:])
    best = torch.load(tmp_path / "cut" / "best" / "model.pt")["model"]["weight"]
    assert best.square().item() == scores[-1]


def test_a_plateau_scheduler_resumes_from_an_epochs_end(tmp_path):
    class Plateau(Scale):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "val_loss"}]

    def losses():
        saving = ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", (3, "epoch"))
        return fit(Plateau(Job(tmp_path, 5, validation=(1.0,))), *saving)[0].window()["loss"]

    assert losses()[9:].tolist() == losses().tolist()


@pytest.mark.parametrize("step", [2, 6])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}, {"generator": 3}],
    ids=str,
)
def test_a_shuffled_order_is_resumed_whatever_the_restart_is_seeded_with(options, step, tmp_path):
    def losses(seed):
        torch.manual_seed(seed)
        job, history, path = Job(tmp_path, 3, lr=0.0), ss.History(), tmp_path / "s"
        tracker = ss.Tracker([history, ss.Resume(path), ss.Snapshot(path, ss.At(step))])
        own = {"generator": torch.Generator().manual_seed(seed)} if "generator" in options else {}
        data = torch.utils.data.DataLoader(
            torch.arange(1.0, 5.0), shuffle=True, **{**options, **own}
        )
        trainer_for(job, TrackerCallback(tracker)).fit(Shuffled(job), data)
        return history.window()["loss"].tolist()

    class Shuffled(Scale):
        validation_step = None

        def training_step(self, x):
            return super().training_step(x) * torch.rand(())

    assert losses(0)[step:] == losses(1)
