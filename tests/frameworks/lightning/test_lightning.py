import copy
import os
import pickle
import signal

import pytest
import torch

import stepsignal as ss
from helpers import check_demo, check_page, run_python, timeless
from lightning_model import Scale, Swap, TwoPasses, loader, pl, trainer_for
from public_api import check_api
from stepsignal.adapters.lightning import TrackerCallback
from stepsignal.testing import Job

ModelCheckpoint, WeightAveraging = (
    pl.callbacks.ModelCheckpoint,
    vars(pl.callbacks).get("WeightAveraging"),
)
needs_averaging = pytest.mark.skipif(WeightAveraging is None, reason="it came with Lightning 2.6")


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


@pytest.mark.parametrize("step", [1, 3, 4])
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


def test_the_checkpoint_of_a_fit_that_failed_is_not_loaded_by_the_next(tmp_path):
    tracker = ss.Tracker()
    callback, job = TrackerCallback(tracker), Job(tmp_path, 1)
    tracker.state["note"] = "saved"
    trainer_for(job, callback).fit(Scale(job), loader(job.batches))
    tracker.native.save_checkpoint(tmp_path / "own.ckpt")
    job = Job(tmp_path, 2, fail_at=2)
    trainer = trainer_for(job, callback)
    with pytest.raises(FloatingPointError):
        trainer.fit(Scale(job), loader(job.batches), ckpt_path=tmp_path / "own.ckpt")
    tracker.state["note"] = "newer"
    trainer.fit(Scale(job), loader(job.batches))
    assert tracker.state["note"] == "newer"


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


@pytest.mark.own_process
def test_the_demo_and_the_manual(tmp_path):
    check_demo("lightning", tmp_path)
    check_page("docs/pytorch.md", tmp_path, "Lightning", lightning=10)


def test_the_public_signatures_stand():
    check_api("stepsignal.adapters.lightning")


def test_an_unused_callback_can_be_copied(tmp_path):
    original, job = TrackerCallback(ss.Tracker()), Job(tmp_path)
    callback = copy.deepcopy(original)
    trainer_for(job, callback).fit(Scale(job), loader(job.batches))
    assert (callback.tracker.step, original.tracker.step) == (6, 0)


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


def test_a_plateau_by_steps_sees_the_step_of_a_sigterm_once(tmp_path):
    class BySteps(Noisy):
        def training_step(self, x):
            self.log("flat", 1.0)
            return super().training_step(x)

        def configure_optimizers(self):
            parts = super().configure_optimizers()
            own = {"scheduler": parts["lr_scheduler"], "monitor": "flat", "interval": "step"}
            return {"optimizer": parts["optimizer"], "lr_scheduler": own}

    def rates(folder, where=None):
        module = BySteps(Job(folder, 1, batches=(1.0,) * 7))
        module.signal_in = where
        fit(module, *ss.defaults(folder), ss.OptimizerSettings("lr"))
        return ss.read_run(folder / "run.jsonl")["lr"].tolist()

    with pytest.raises(SystemExit):
        rates(tmp_path / "cut", "step")
    assert rates(tmp_path / "cut") == rates(tmp_path / "whole")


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


@needs_averaging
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


def test_logged_values_combine_over_micro_batches(tmp_path):
    class Logging(Scale):
        def training_step(self, x):
            self.log_dict({"x": x.sum(), "step": x.sum()})
            return super().training_step(x)

    job = Job(tmp_path, 1, batches=(1.0, 3.0, 2.0, 6.0, 5.0), lr=0.0)
    window = fit(Logging(job), accumulate_grad_batches=2)[0].window()
    assert window["x"].tolist() == window["logged/step"].tolist() == [2, 4, 5]


def test_a_logged_value_is_that_of_a_steps_first_pass(tmp_path):
    job = Job(tmp_path, 1)
    weights = fit(TwoPasses(job))[0].window()["weight"].tolist()
    assert weights == pytest.approx([*map(job.weight_after, range(3))])


def test_each_validation_loader_is_reported(tmp_path):
    class TwoLoaders(Scale):
        def validation_step(self, x, index, dataloader_idx):
            self.log("val_x", x.sum())
            if dataloader_idx == 0:
                self.log("val_loss", 1.0, add_dataloader_idx=False)

        def on_validation_epoch_end(self):
            self.log("val_late", 7.0)

    job = Job(tmp_path, 9, validation=(1.0,))
    tracker = ss.Tracker([ss.StopWhen(ss.Stalled("eval/loss", 2))])
    trainer = trainer_for(job, TrackerCallback(tracker))
    trainer.fit(TwoLoaders(job), loader(job.batches), [loader([1.0, 3.0]), loader([5.0])])
    theirs = {f"eval/{name[4:]}": value.item() for name, value in trainer.callback_metrics.items()}
    assert {name: tracker.latest[name] for name in tracker.latest if name != "loss"} == theirs
    assert (theirs["eval/x/dataloader_idx_0"], len(theirs), tracker.epoch) == (2, 4, 3)


def test_a_test_run_is_not_the_best_score(tmp_path):
    class Tested(Scale):
        def test_step(self, x):
            self.log_dict({"val_loss": 0.0, "test_error": 0.5})

    module = Tested(Job(tmp_path, validation=(1.0,)))
    history, tracker = fit(module, ss.Snapshot(tmp_path / "best", ss.Improved("eval/loss")))
    score, saved = tracker.latest["eval/loss"], (tmp_path / "best" / "snapshot.json").read_text()
    validation = tracker.native.val_dataloaders
    tracker.native.test(module, loader([1.0]), verbose=False)
    assert (tmp_path / "best" / "snapshot.json").read_text() == saved
    assert [tracker.latest[name] for name in ("eval/loss", "test/loss")] == [score, 0]
    assert history.window("report").names == ("eval/loss", "test/loss", "test/error")
    for data, phase in ((validation, "eval"), (loader([0.5]), "test")):
        before = len(history.window(phase))
        tracker.native.validate(module, data, verbose=False)
        assert len(history.window(phase)) == before + 1
    assert (tmp_path / "best" / "snapshot.json").read_text() == saved


def test_predict_is_a_phase(tmp_path):
    class Predicting(Scale):
        def predict_step(self, x):
            tracker.add(x=x.sum())
            return 1 / x.item()

    job, history = Job(tmp_path), ss.History()
    tracker = ss.Tracker([history])
    trainer = trainer_for(job, TrackerCallback(tracker))
    assert trainer.predict(Predicting(job), loader([2.0, 4.0])) == [0.5, 0.25]
    with pytest.raises(ZeroDivisionError):
        trainer.predict(Predicting(job), loader([1.0, 0.0]))
    assert history.window("predict")["x"].tolist() == [2, 4, 1]
    assert (tracker.step, tracker.phase) == (0, None)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_later_callback_can_pickle_and_copy_the_module(checkpoints, tmp_path):
    class Copying(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            copies.extend([pickle.loads(pickle.dumps(module)), copy.deepcopy(module)])

    copies, job = [], Job(tmp_path)
    _, tracker = fit(Scale(job), others=[Copying()], enable_checkpointing=checkpoints)
    assert [one.weight.item() for one in copies] == pytest.approx(
        [*map(job.weight_after, (3, 3, 6, 6))]
    )
    owners = [*copies, *tracker.native.callbacks]
    assert tracker.epoch == 2
    assert not any("on_train_epoch_end" in vars(one) for one in owners)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("hooks", ["on_validation", "on_validation_epoch"])
def test_a_setback_restores_the_swapped_weights_that_were_best(hooks, order, tmp_path):
    job, history, best = Job(tmp_path, 3, validation=(1.0,)), ss.History(), tmp_path / "best"
    keep = ss.Snapshot(best, ss.Improved("eval/loss", mode="max"))
    restore = ss.RestoreWeights(best, ss.Stalled("eval/loss", mode="max"))
    adapter = TrackerCallback(ss.Tracker([history, keep, restore]))
    trainer = trainer_for(job, *[adapter, Swap(f"{hooks}_start", f"{hooks}_end")][::order])
    trainer.fit(Scale(job), loader(job.batches), loader(job.validation))
    average = 1 / 8 + sum(job.weight_after(step) / 2 ** (4 - step) for step in (1, 2, 3))
    assert history.window()["loss"][6] == pytest.approx(average**2)


@pytest.mark.parametrize("kind", [Swap, pytest.param(WeightAveraging, marks=needs_averaging)])
def test_sigterm_in_a_validation_never_saves_swapped_weights_as_trained(kind, tmp_path):
    class Signalled(Scale):
        def validation_step(self, x):
            if self.global_step == 6:
                os.kill(os.getpid(), signal.SIGTERM)
            return super().validation_step(x)

    def run(module):
        saving = ss.Snapshot(tmp_path / "s", (1, "epoch") | ss.AtEnd()), ss.Resume(tmp_path / "s")
        return fit(module, *saving, others=[kind()])[0].window()

    job = Job(tmp_path, 3, validation=(1.0, 2.0))
    with pytest.raises(SystemExit):
        run(Signalled(job))
    expected = [*map(job.loss_of, range(7, 10))]
    assert run(Scale(job))["loss"].tolist() == pytest.approx(expected)


def test_lightnings_best_checkpoint_and_patience_go_on_after_a_resume(tmp_path):
    def run(fail_at):
        watch = {"monitor": "val_loss", "mode": "max"}
        others = [ModelCheckpoint(tmp_path / "own", "{step}", **watch)]
        others.append(pl.callbacks.EarlyStopping(patience=3, **watch))
        saving = ss.Snapshot(tmp_path / "s", (1, "epoch")), ss.Resume(tmp_path / "s")
        module = Scale(Job(tmp_path, 9, validation=(1.0,), fail_at=fail_at))
        return fit(module, *saving, others=others, enable_checkpointing=True)[1]

    with pytest.raises(FloatingPointError):
        run(8)
    assert (run(None).step, os.listdir(tmp_path / "own")) == (12, ["step=3.ckpt"])


def test_a_callback_whose_state_could_run_code_is_named_and_left_out(tmp_path, caplog):
    class Odd(pl.Callback):
        def state_dict(self):
            return {"folder": tmp_path}

    for epochs in (1, 2):
        saving = ss.Snapshot(tmp_path / "s", ss.AtEnd()), ss.Resume(tmp_path / "s")
        history, _ = fit(Scale(Job(tmp_path, epochs)), *saving, others=[Odd()])
    assert (history.window().steps.tolist(), "Odd starts afresh" in caplog.text) == (
        [4, 5, 6],
        True,
    )


def test_stochastic_averaging_takes_a_decay_and_is_resumed(tmp_path):
    def run(name, fail_at=None):
        module, path = Scale(Job(tmp_path, 5, fail_at=fail_at)), tmp_path / name
        steering = ss.Snapshot(path, (1, "epoch")), ss.Resume(path), ss.Decay("lr", 0.5, ss.At(7))
        others = [pl.callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=2)]
        losses = fit(module, *steering, others=others)[0].window()["loss"].tolist()
        return [*losses[-6:], module.weight.item()]

    with pytest.raises(FloatingPointError):
        run("cut", 11)
    assert run("cut") == pytest.approx(run("whole"))


def test_a_stream_whose_position_may_be_lost_is_named(tmp_path, caplog):
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.ones(9))

    for epochs in (1, 2):
        assert "afresh" not in caplog.text
        job, path = Job(tmp_path, epochs), tmp_path / "s"
        adapter = TrackerCallback(ss.Tracker([ss.Resume(path), ss.Snapshot(path, ss.AtEnd())]))
        trainer = trainer_for(job, adapter, limit_train_batches=3)
        trainer.fit(Scale(job), torch.utils.data.DataLoader(Endless()))
    assert "Endless is opened afresh at epoch 1" in caplog.text


def test_one_class_serves_both_packages():
    import lightning
    import pytorch_lightning

    for package in (lightning.pytorch, pytorch_lightning):
        assert issubclass(TrackerCallback, package.Callback)


@pytest.mark.own_process
def test_either_package_is_enough_in_its_own_process(tmp_path):
    absent = "lightning" if pl.__name__ == "pytorch_lightning" else "pytorch_lightning"
    program = (
        f"import sys; sys.modules[{absent!r}] = None\n"
        "from stepsignal.adapters.lightning import TrackerCallback\n"
        f"import {pl.__name__} as pl; assert issubclass(TrackerCallback, pl.Callback)"
    )
    result = run_python(program, tmp_path)
    assert result.returncode == 0, result.stderr
