"""Monitors and rollbacks, against closed forms and runs that never saw the bad batch."""

import math
from dataclasses import replace

import mindspore as ms
import pytest
from mindspore import nn, ops
from mindspore.experimental import optim

import stepsignal as ss
from ms_model import Accumulating, Scale, dataset, fit, model_for, model_with_own_cell
from stepsignal.adapters.mindspore import MindSporeControls, TrackerCallback
from stepsignal.testing import Job


def tracked(*callbacks, **options):
    history = ss.History()
    return TrackerCallback(ss.Tracker([history, *callbacks], **options)), history


def recovery(folder, every=1):
    path = folder / "{step}"
    return ss.Snapshot(path, ss.Every(every, at_start=True)), ss.Rollback(path, ss.Spike())


def train(kind, rate, batches, *callbacks):
    network, (callback, history) = Scale(1.0), tracked(*callbacks, flush_every=1)
    model = ms.Model(network, nn.MSELoss(), kind(network.trainable_params(), rate))
    model.train(1, dataset(batches), [callback])
    return network.weight.item(), history.window()


def test_adam_goes_on_as_without_the_bad_batch(tmp_path):
    found = train(nn.Adam, 0.1, [1, math.nan, 0.5, 1.5], *recovery(tmp_path))[0]
    assert found == train(nn.Adam, 0.1, [1, 0.5, 1.5])[0]


@pytest.mark.usefixtures("mode")
def test_a_schedule_goes_on_and_each_step_has_its_own_rate(tmp_path):
    rates, monitor = [0.25, 0.2, 0.125, 0.0625], ss.OptimizerSettings()
    weight, rows = train(nn.SGD, rates, [1, math.nan, 1, 1], monitor, *recovery(tmp_path))
    assert rows["lr"].tolist() == pytest.approx(rates)
    assert weight == 0.5 * 0.75 * 0.875


@pytest.mark.parametrize("adapter_first", [False, True])
def test_a_step_has_its_own_rate_beside_a_scheduler(adapter_first, tmp_path):
    job = Job(tmp_path, recipe="own schedule", adapter_first=adapter_first)
    callback, history = tracked(ss.OptimizerSettings())
    fit(job, callback)
    assert history.window()["lr"].tolist() == [job.lr_after(done) for done in range(6)]


def test_an_accumulated_step_has_the_rate_of_its_update(tmp_path):
    class Halves(ms.train.Callback):
        def on_train_step_begin(self, run_context):
            rate = run_context.original_args().train_network.optimizer.learning_rate
            ops.assign(rate, rate / 2)

    job, (callback, history) = Job(tmp_path), tracked(ss.OptimizerSettings())
    model_with_own_cell(job, Accumulating).train(1, dataset([1] * 4), [callback, Halves()])
    assert history.window()["lr"].tolist() == [job.lr / 4, job.lr / 16]


def test_an_optimizer_is_chosen_by_name(tmp_path):
    job = Job(tmp_path, epochs=1, recipe="two optimizers")
    monitor = ss.OptimizerSettings("first.lr", "second.lr")
    callback, history = tracked(monitor, ss.Decay("second.lr", 0.5, ss.At(2)))
    fit(job, callback)
    assert history.window()["first.lr"].tolist() == [job.lr] * 3
    assert history.window()["second.lr"].tolist() == [job.lr, job.lr, job.lr / 2]


@pytest.mark.parametrize(
    ("recipe", "overlap"), [("accumulation", False), ("swapped weights", True)]
)
def test_a_late_spike_is_undone_across_a_resume(recipe, overlap, tmp_path):
    batches = (1, 1, 1, 1, math.nan, 1, 1)
    job = Job(tmp_path, 1, batches=batches, lr=0.002, validation=(1.0,), recipe=recipe)

    def start(job):
        callbacks = ss.JsonLines(tmp_path / "run"), ss.Resume(tmp_path / "{step}")
        model = fit(job, tracked(*callbacks, *recovery(tmp_path, 3), overlap=overlap)[0])
        return model.train_network.trainable_params()[0].item()

    with pytest.raises(FloatingPointError):
        start(replace(job, fail_at=4))
    weight, reports = start(job), ss.read_run(tmp_path / "run", "report")
    (step,) = reports.steps_of("rollback/to_step")
    assert reports["rollback/to_step"].tolist() == [3]
    assert weight == pytest.approx(0.996 ** (10 - step), rel=1e-4)


def test_a_loop_of_ones_own_keeps_its_scheduler_and_gets_its_loss_scale_back(tmp_path):
    network, scaler = Scale(1.0), ms.amp.DynamicLossScaler(8, 2, 100)
    optimizer = optim.SGD(network.trainable_params(), 0.5)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    controls = MindSporeControls(net=network, critic=optimizer, lr=scheduler, scaler=scaler)
    history, monitor = ss.History(), ss.OptimizerSettings("critic.lr")
    callbacks = [history, monitor, *recovery(tmp_path)]
    with ss.Tracker(callbacks, controls=controls, flush_every=1) as tracker:
        for loss in tracker.steps([1, 1, math.nan, 1, 1]):
            if math.isnan(loss):
                scaler.adjust(ms.Tensor(False))
                ms.ops.assign(network.weight, network.weight * loss)
            tracker.record(loss=loss)
            scheduler.step()
    assert history.window()["critic.lr"].tolist() == [0.5, 0.5, 0.25, 0.25, 0.125]
    assert float(scaler.scale_value) == 8


def test_speed_leaves_out_mindspores_checkpoints(tmp_path):
    now = [0]

    class Slow(ms.train.ModelCheckpoint):
        def on_train_step_end(self, run_context):
            now.append(now[-1] + 900)

    job = Job(tmp_path, validation=(1.0,))
    job.before_step = lambda: now.append(now[-1] + 50)
    callback, history = tracked(ss.Throughput(clock=lambda: now[-1]), flush_every=2)
    fit(job, callback, Slow(directory=str(tmp_path)))
    speeds = history.window()["speed/steps_per_second"][1:]  # the clock starts with the first step
    assert speeds.tolist() == pytest.approx([0.02] * 3)


def test_an_evaluation_at_the_start_is_a_validation_and_training_goes_on(tmp_path):
    job, model = Job(tmp_path), model_for(Job(tmp_path))
    evaluate = ss.when(ss.Every(3, at_start=True))(lambda _: model.eval(dataset([1]), [callback]))
    callback, history = tracked(evaluate, ss.Averages(), ss.Snapshot(tmp_path / "{step}", ss.At(2)))
    model.train(2, dataset(job.batches), [callback])
    assert history.window("report").steps_of("eval/loss").tolist() == [0, 3, 6]
    assert callback.tracker.latest["eval/loss"] == pytest.approx(job.weight_after(6) ** 2)
    assert (tmp_path / "2").exists()


def test_a_test_set_after_a_fit_does_not_become_the_best(tmp_path):
    best, seen = ss.Improved("eval/loss"), []
    callback, history = tracked(ss.when(best)(lambda t: seen.append(t.step)), ss.Averages())
    model = fit(Job(tmp_path, validation=(1.0,)), callback)
    validated = callback.tracker.latest["eval/loss"]
    model.eval(dataset([0.5]), [TrackerCallback(callback.tracker)])
    assert (seen, callback.tracker.latest["eval/loss"]) == ([3, 6], validated)
    assert history.window("report")["test/loss"].tolist() == pytest.approx([validated / 4])


@pytest.mark.filterwarnings("ignore:Improved watches")
def test_evaluations_between_trainings_are_validations(tmp_path):
    seen, model = [], model_for(Job(tmp_path))
    callback, _ = tracked(ss.when(ss.Improved("eval/loss"))(lambda t: seen.append(t.step)))
    for _ in range(2):
        model.train(1, dataset([1]), [callback])
        model.eval(dataset([1]), [callback])
    assert seen == [1, 2]
