"""Monitors and rollbacks, against closed forms and runs that never saw the bad batch."""

import math
from dataclasses import replace

import chainer
import numpy as np
import pytest
from chainer import functions, links, optimizers, training
from chainer.training import extensions

import stepsignal as ss
from chainer_model import Scale, iterator, run, trainer_for
from stepsignal.testing import Job


def recovery(folder, every=1):
    path = folder / "{step}"
    return ss.Snapshot(path, ss.Every(every, at_start=True)), ss.Rollback(path, ss.Spike())


def trainer_of(model, optimizer, batches, folder, size=1, dtype="f"):
    data = chainer.iterators.SerialIterator(np.array(batches, dtype), size, shuffle=False)
    updater = training.StandardUpdater(data, optimizer.setup(model))
    return training.Trainer(updater, (1, "epoch"), str(folder))


class Average(training.Extension):
    def __init__(self, model):
        self.weight, self.mean = model.weight, model.weight.array.copy()

    def __call__(self, trainer):
        self.mean += (self.weight.array - self.mean) / 2

    def serialize(self, serializer):
        serializer("mean", self.mean)


@pytest.mark.parametrize("has_own_controls", [False, True])
@pytest.mark.parametrize("place", [0, 2], ids=["no state yet", "later"])
def test_adam_and_an_average_go_on_as_without_the_bad_batch(place, has_own_controls, tmp_path):
    def train(batches, *callbacks):
        model, log = Scale(Job(tmp_path)), extensions.LogReport(trigger=(1, "iteration"))
        trainer, average = (
            trainer_of(model, optimizers.Adam(0.1), batches, tmp_path),
            Average(model),
        )
        trainer.extend(average)
        trainer.extend(log)
        controls = ss.Controls(
            save=lambda path: chainer.serializers.save_npz(path, model),
            load=lambda path: chainer.serializers.load_npz(path, model),
        )
        run(trainer, *callbacks, flush_every=1, controls=controls if has_own_controls else None)
        assert len(log.log) == trainer.updater.get_optimizer("main").t == len(batches)
        return model.weight.item(), average.mean.item()

    clean = [1.0, 0.5, 1.5, 0.75]
    assert train([*clean[:place], math.nan, *clean[place:]], *recovery(tmp_path)) == train(clean)


def test_a_master_copy_does_not_bring_the_spike_back(tmp_path):
    def train(batches, *callbacks):
        model, optimizer = Scale(Job(tmp_path)), optimizers.SGD(0.25)
        model.weight.array = model.weight.array.astype("e")
        optimizer.use_fp32_update()
        run(trainer_of(model, optimizer, batches, tmp_path, dtype="e"), *callbacks, flush_every=1)
        return model.weight.item()

    assert train([1, math.nan, 1], *recovery(tmp_path)) == 0.25


class Normalized(chainer.Chain):
    """It learns its shapes from the first batch."""

    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.linear, self.norm = links.Linear(None, 2), links.BatchNormalization(axis=0)

    def forward(self, x):
        loss = functions.mean((self.norm(self.linear(x[:, None])) - 1) ** 2)
        chainer.report({"loss": loss}, self)
        return loss


def test_layers_that_had_no_shape_at_the_start_begin_anew(tmp_path):
    model = Normalized()
    trainer = trainer_of(model, optimizers.Adam(), [1, 2, math.nan, 1, 2, 3, 1, 3], tmp_path, 2)
    losses = run(trainer, *recovery(tmp_path, 100), flush_every=1).window()["loss"]
    assert np.isfinite(losses).tolist() == [True, False, True, True]
    assert np.isfinite(model.norm.avg_mean).all()
    trainer = trainer_of(Normalized(), optimizers.Adam(), [1, 2], tmp_path, 2)
    assert len(run(trainer, ss.Resume(tmp_path / "{step}"), *recovery(tmp_path, 100)).window()) == 1


def test_swapped_statistics_are_in_the_best_snapshot(tmp_path):
    model, kept = Normalized(), []
    trainer = trainer_of(model, optimizers.Adam(), [1, 2, 2, 3], tmp_path, 2)

    def swap(trainer):
        kept.append(model.norm.avg_mean)
        model.norm.avg_mean = kept[0] if len(kept) > 1 else np.full(2, 7, "f")

    trainer.extend(swap, "in", (1, "epoch"), 400)
    trainer.extend(extensions.Evaluator(iterator([1], repeat=False), model))
    trainer.extend(swap, "out", (1, "epoch"), 200)
    run(trainer, ss.Snapshot(tmp_path / "best", ss.Improved("eval/loss")))
    assert np.load(tmp_path / "best/model.npz")["updater/model:main/norm/avg_mean"].tolist() == [
        7,
        7,
    ]
    assert 7 not in model.norm.avg_mean


@pytest.mark.parametrize("bad", [30.0, math.nan])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("recipe", [None, "accumulation", "swapped weights"])
def test_a_late_spike_is_undone_across_a_resume(recipe, overlap, bad, tmp_path):
    batches = (*[1.0] * 44, bad, *[1.0] * 15)
    job = Job(tmp_path, 1, batches=batches, lr=0.002, validation=(1.0,), recipe=recipe)

    def train(job):
        path, trainer = tmp_path / "{step}", trainer_for(job)
        callbacks = ss.JsonLines(tmp_path / "run"), ss.Resume(path), *recovery(tmp_path, 10)
        run(trainer, *callbacks, overlap=overlap)
        return trainer.updater.get_optimizer("main").target.weight.item()

    with pytest.raises(FloatingPointError):
        train(replace(job, fail_at=43))
    weight, reports = train(job), ss.read_run(tmp_path / "run", "report")
    (step,) = reports.steps_of("rollback/to_step")
    assert reports["rollback/to_step"].tolist() == [40]
    assert weight == pytest.approx(0.996 ** (100 - step), rel=1e-4)


def test_a_schedule_goes_on_and_each_step_has_its_own_rate(tmp_path):
    job = Job(tmp_path, batches=(1.0, 0.5, 1.5, math.nan), recipe="own schedule")
    rows = run(trainer_for(job), ss.OptimizerSettings(), *recovery(tmp_path, 3), flush_every=1)
    assert rows.window()["lr"].tolist() == [job.lr_after(done) for done in range(8)]


def test_an_optimizer_is_chosen_by_name(tmp_path):
    job = Job(tmp_path, epochs=1, recipe="two optimizers")
    trainer = trainer_for(job)
    first = trainer.updater.get_optimizer("first")
    trainer.extend(extensions.ExponentialShift("lr", 0.25, optimizer=first))
    monitors = ss.OptimizerSettings("first.lr", "second.lr"), ss.GradientNorms(per_layer=True)
    rows = run(trainer, *monitors, ss.Decay("second.lr", 0.5, ss.At(2))).window()
    assert (rows["first.lr"] / job.lr).tolist() == [1, 1 / 4, 1 / 16]
    assert (rows["second.lr"] / job.lr).tolist() == [1, 1, 1 / 2]
    assert (rows["grad/first.weight"][0], rows["grad/norm"][0]) == pytest.approx((2, 8**0.5))


@pytest.mark.filterwarnings("ignore:Non finite number")
def test_norms_are_unscaled_and_a_skipped_update_has_none(tmp_path):
    job = Job(tmp_path, epochs=1, batches=(1.0, 1.0, math.inf, 1.0), recipe="skipped update")
    rows = run(trainer_for(job), ss.GradientNorms()).window()
    assert rows.steps_of("grad/norm").tolist() == [1, 2, 4]
    assert rows["grad/norm"].tolist() == pytest.approx([2 * 0.875**n for n in range(3)])


def test_norms_come_after_clipping_and_add_up_over_layers(tmp_path):
    model, optimizer = Normalized(), optimizers.SGD()
    trainer = trainer_of(model, optimizer, [1, 2], tmp_path, 2)
    optimizer.add_hook(chainer.optimizer_hooks.GradientClipping(0.5))
    (row,) = run(trainer, ss.GradientNorms(per_layer=True)).window().rows()
    expected = np.linalg.norm([model.norm.gamma.grad, model.norm.beta.grad])
    assert (row["grad/norm"], row["grad/norm_"]) == pytest.approx((0.5, expected))
    assert "grad/linear" in row


def test_averages_repeat_no_evaluators_report(tmp_path):
    trainer = trainer_for(Job(tmp_path, validation=(1.0, 2.0)))
    model = trainer.updater.get_optimizer("main").target
    trainer.extend(extensions.Evaluator(iterator([3.0], repeat=False), model), name="test")
    first = ss.when(ss.Every(99, at_start=True))(lambda _: trainer.get_extension("validation")())
    reports = run(trainer, ss.Averages("loss", "test/loss"), first).window("report")
    assert reports.steps_of("eval/loss").tolist() == [0, 3, 6]
    assert reports.steps_of("eval/test/loss").tolist() == [3, 6]


@pytest.mark.parametrize("priority", [200, -200])
def test_speed_leaves_out_evaluators_and_chainers_snapshots(priority, tmp_path):
    trainer, now = trainer_for(Job(tmp_path)), [0]
    model = trainer.updater.get_optimizer("main").target

    def takes(seconds):
        return lambda *_: now.append(now[-1] + seconds)

    trainer.updater.job.before_step = takes(0.5)
    evaluator = extensions.Evaluator(iterator([1], repeat=False), model, eval_hook=takes(9))
    trainer.extend(evaluator, trigger=(2, "iteration"))
    saves = extensions.snapshot(target=model, writer=takes(7))
    trainer.extend(saves, trigger=(1, "iteration"), priority=priority)
    rows = run(trainer, ss.Throughput(clock=lambda: now[-1])).window()
    assert rows["speed/steps_per_second"].tolist() == pytest.approx([2] * 4, rel=0.02)
