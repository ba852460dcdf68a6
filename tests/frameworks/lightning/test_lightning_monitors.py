"""Monitors and rollbacks, beside Lightning's own features."""

import math

import pytest
import torch

import stepsignal as ss
from lightning_model import Scale, Swap, TwoOptimizers, loader, pl, trainer_for
from stepsignal.adapters.lightning import TrackerCallback
from stepsignal.testing import Job

WeightAveraging = vars(pl.callbacks).get("WeightAveraging")
needs_averaging = pytest.mark.skipif(WeightAveraging is None, reason="it came with Lightning 2.6")


def fit(module, *callbacks, others=(), order=1, overlap=False, **options):
    history, job = ss.History(), module.job
    tracker = ss.Tracker([history, *callbacks], overlap=overlap)
    trainer = trainer_for(job, *[TrackerCallback(tracker), *others][::order], **options)
    trainer.fit(module, loader(job.batches), loader(job.validation))
    return history, tracker


def recovery(folder, every=(1, "epoch")):
    path, every = folder / "s" / "{step}", every if isinstance(every, tuple) else (every,)
    snapshot = ss.Snapshot(path, ss.Every(*every, at_start=True))
    return snapshot, ss.Rollback(path, ss.Spike()), ss.StopOnNonFinite()


class Poisoned(Scale):
    """Its loss is multiplied by ``factor`` in the batch with the number ``at``."""

    def __init__(self, job, at, factor=math.nan):
        super().__init__(job)
        self.at, self.factor = at, factor

    def training_step(self, x, index):
        is_poisoned = self.current_epoch * len(self.job.batches) + index + 1 == self.at
        return super().training_step(x) * (self.factor if is_poisoned else 1)


@pytest.mark.parametrize("scaled", [False, True])
def test_the_rate_and_the_clipped_norm_under_a_schedule_and_accumulation(scaled, tmp_path):
    class Scheduled(Scale):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    second = math.inf if scaled else 0.0
    job = Job(tmp_path, 1, batches=(0.5, 1.0, second, 0.0, 3.0, 3.0), lr=0.1)
    scaler = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4.0))
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 2, "plugins": [scaler] * scaled}
    rows = fit(Scheduled(job), ss.OptimizerSettings(), ss.GradientNorms(), **options)[0].window()
    assert rows["lr"].tolist() == pytest.approx([0.1, 0.05, 0.025])
    assert rows["grad/norm"].tolist() == pytest.approx([1.25, 2] if scaled else [1.25, 0, 2])
    assert "step" not in vars(scaler.scaler)


def test_two_optimizers_have_names_and_their_steps_have_norms(tmp_path):
    job, names = Job(tmp_path), ("optimizer_0.lr", "optimizer_1.lr")
    monitors = ss.OptimizerSettings(*names), ss.GradientNorms(every=4)
    rows = fit(TwoOptimizers(job), *monitors, ss.Decay(names[1], 0.5, ss.At(8)))[0].window()
    assert rows[names[0]].tolist() == [job.lr] * 6
    assert rows[names[1]].tolist() == [job.lr] * 4 + [job.lr / 2] * 2
    assert rows.steps_of("grad/norm").tolist() == [4, 8, 12]
    each = 2 * job.weight_after(1) * job.batch_of(2) ** 2
    assert rows["grad/norm"][0] == pytest.approx(math.hypot(each, each))


def test_a_rate_that_the_module_logs_too_is_an_error(tmp_path):
    class Logging(Scale):
        def training_step(self, x):
            self.log("lr", 0.5)
            return super().training_step(x)

    with pytest.raises(ValueError, match="OptimizerSettings gives 'lr', which is already"):
        fit(Logging(Job(tmp_path)), ss.OptimizerSettings())


def test_averages_repeat_no_logged_name_and_a_silent_test_does_not_steer(tmp_path):
    class Logging(Scale):
        def training_step(self, x):
            loss = super().training_step(x)
            self.log("loss", loss, on_epoch=True)
            return loss

        def test_step(self, x):
            return x.sum()

    module = Logging(Job(tmp_path, validation=(1.0,)))
    history, tracker = fit(module, ss.Averages())
    tracker.native.test(module, loader([7.0]), verbose=False)
    reports = history.window("report")
    assert (
        reports.steps_of("epoch/loss").tolist() == reports.steps_of("eval/loss").tolist() == [3, 6]
    )
    assert reports["test/loss"].tolist() == [7]


def test_a_test_after_a_finished_run_starts_again_is_no_validation(tmp_path):
    class Named(Scale):
        def validation_step(self, x):
            self.log("test_error", x.sum())

        test_step = validation_step

    for _ in range(2):
        module = Named(Job(tmp_path, validation=(1.0,)))
        _, tracker = fit(module, ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", ss.AtEnd()))
    tracker.native.test(module, loader([7.0]), verbose=False)
    assert (tracker.latest["eval/test_error"], tracker.latest["test/error"]) == (1, 7)


def test_speed_leaves_out_validations_and_checkpoints_and_has_the_wait_for_data(tmp_path):
    now = [0.0]

    def spend(seconds, result=None):
        now[0] += seconds
        return result

    class Slow(Scale):
        def training_step(self, x):
            return spend(3, super().training_step(x))

        def validation_step(self, x):
            return spend(100, super().validation_step(x))

        def on_save_checkpoint(self, checkpoint):
            spend(100)

    job, history = Job(tmp_path, batches=(1.0,) * 6, validation=(1.0,)), ss.History()
    tracker = ss.Tracker([history, ss.Throughput(clock=lambda: now[0])])
    saving = [pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=n) for n in (None, 3)]
    options = {"enable_checkpointing": True, "val_check_interval": 2}
    data = torch.utils.data.DataLoader(job.batches, collate_fn=lambda x: spend(1, torch.tensor(x)))
    trainer = trainer_for(job, TrackerCallback(tracker), *saving, **options)
    trainer.fit(Slow(job), data, loader(job.validation))
    for name in ("speed/steps_per_second", "speed/data_wait"):
        assert history.window()[name][1:].tolist() == pytest.approx([0.25] * 7, rel=0.01)


@pytest.mark.parametrize(("factor", "overlap"), [(math.nan, False), (30.0, True)])
def test_a_spike_is_undone_before_lightning_scores_or_saves_it(factor, overlap, tmp_path):
    job = Job(tmp_path, 2, batches=(1.0,) * 80, validation=(1.0,), lr=0.001, momentum=0.5)
    others = [pl.callbacks.EarlyStopping("val_loss")]
    others.append(pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=77))
    options = {"accumulate_grad_batches": 2, "enable_checkpointing": True, "overlap": overlap}
    history, tracker = fit(
        Poisoned(job, 151, factor), *recovery(tmp_path), others=others, **options
    )
    losses, reports = history.window()["loss"], history.window("report")
    assert (reports.steps_of("rollback/to_step").tolist(), tracker.stop_reason) == ([77], None)
    assert losses[77:].tolist() == losses[40:43].tolist()
    saved = torch.load(tmp_path / "step=77.ckpt", weights_only=False)["state_dict"]["weight"]
    assert saved.square().item() == losses[40]
    assert reports["eval/loss"][1] == losses[43]


class LateSwap(Swap):
    """Has no average yet when a snapshot is taken at the start."""

    def setup(self, *details, **named):
        self.average = None

    def on_train_start(self, trainer, module):
        self.average = module.weight.detach().clone()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("at", [2, 5])
@pytest.mark.parametrize("kind", [LateSwap, pytest.param(WeightAveraging, marks=needs_averaging)])
def test_an_average_goes_back_with_the_weights(kind, at, order, tmp_path):
    def run(module, *callbacks):
        history, _ = fit(module, *callbacks, others=[kind()], order=order, num_sanity_val_steps=0)
        return history.window()["loss"].tolist(), history.window("report")["eval/loss"].tolist()

    losses, scores = run(Poisoned(Job(tmp_path, 3, validation=(1.0,)), at), *recovery(tmp_path))
    clean = run(Scale(Job(tmp_path, 2, validation=(1.0,))))
    assert (losses[6:], scores[2]) == (clean[0][3:], clean[1][1])


@pytest.mark.parametrize("order", [1, -1])
def test_a_rollback_that_an_action_hurries_outlasts_the_swap_back(order, tmp_path):
    class Look(ss.Action):
        trigger = ss.Spike("eval/loss")

        def act(self, tracker, controls):
            pass

    class BadScore(Scale):
        def validation_step(self, x):
            self.log("val_loss", math.nan if self.current_epoch == 1 else 1.0)

    job, path = Job(tmp_path, 3, validation=(1.0,)), tmp_path / "{step}"
    steering = ss.Snapshot(path, ss.At(3)), ss.Rollback(path, Look.trigger), Look()
    history, _ = fit(BadScore(job), *steering, others=[Swap()], order=order)
    assert history.window()["loss"][6:].tolist() == pytest.approx([*map(job.loss_of, (4, 5, 6))])


@pytest.mark.parametrize(("every", "averaged"), [((1, "epoch"), (3, 6)), (100, (0, 0))])
def test_a_stochastic_average_forgets_the_spike(every, averaged, tmp_path):
    job, swa = Job(tmp_path, 4), pl.callbacks.StochasticWeightAveraging(Job.lr, 2)
    module = Poisoned(job, 8)
    fit(module, *recovery(tmp_path, every), others=[swa])
    assert module.weight.item() == pytest.approx(sum(map(job.weight_after, averaged)) / 2)


def test_at_the_end_a_stochastic_average_is_saved_and_training_goes_on_beside_it(tmp_path):
    def run(epochs):
        module, others = (
            Scale(Job(tmp_path, epochs)),
            [pl.callbacks.StochasticWeightAveraging(Job.lr, 1)],
        )
        saving = ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", ss.AtEnd())
        return fit(module, *saving, others=others, order=-1)[0].window()["loss"], module.weight

    weight = run(2)[1]
    assert torch.load(tmp_path / "s" / "model.pt")["model"]["weight"] == weight
    assert run(3)[0][0] == pytest.approx(Job(tmp_path).loss_of(7))


def test_pending_gradients_and_a_later_parameter_group_are_rolled_back(tmp_path):
    class Manual(Poisoned):
        automatic_optimization = False

        def training_step(self, x, index):
            if self.global_step == 1:
                self.late = torch.nn.Parameter(torch.ones(()))
                self.trainer.optimizers[0].add_param_group({"params": [self.late]})
            loss = super().training_step(x, index)
            self.optimizers().step()  # with the last batch's gradient
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            return loss

    module = Manual(Job(tmp_path, momentum=0.5), 3)
    module.register_parameter("late", torch.nn.Parameter(torch.ones(())))
    losses = fit(module, *recovery(tmp_path))[0].window()["loss"].tolist()
    assert losses[3:5] == losses[:2]


def test_a_rollback_after_a_resume_and_an_evaluation_at_the_start(tmp_path):
    def evaluate(tracker):
        with tracker.run("eval"):
            tracker.record(loss=tracker.native.lightning_module.weight.square())

    def run(epochs):
        first = ss.when(ss.Every(100, at_start=True))(evaluate)
        steering = *recovery(tmp_path), ss.Resume(tmp_path / "s" / "{step}"), first, ss.Averages()
        return fit(Poisoned(Job(tmp_path, epochs), 5), *steering)[0]

    assert run(1).window("report").steps_of("eval/loss").tolist() == [0]
    history = run(3)
    assert "eval/loss" not in history.window("report")
    expected = [*map(Job(tmp_path).loss_of, (4, 5, 6))]
    assert history.window()["loss"][3:].tolist() == pytest.approx(expected)
