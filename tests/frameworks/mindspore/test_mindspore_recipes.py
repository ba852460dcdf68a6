"""Networks that accumulate, and MindSpore's own callbacks beside ours."""

import copy
from dataclasses import replace
from functools import partial

import mindspore as ms
import pytest
from mindspore import boost, nn, ops

import stepsignal as ss
from ms_model import Accumulating, Scale, dataset, fit, model_for, model_with_own_cell
from stepsignal.adapters.mindspore import MindSporeControls, TrackerCallback
from stepsignal.testing import Job


def tracked(*callbacks, **options):
    history = ss.History()
    return TrackerCallback(ss.Tracker([history, *callbacks], **options)), history


def resuming(folder, trigger):
    path = folder / "s"
    return tracked(ss.JsonLines(folder / "run"), ss.Resume(path), ss.Snapshot(path, trigger))[0]


def losses_of(job, steps):
    return pytest.approx([job.loss_of(step) for step in steps], rel=1e-4)


@pytest.mark.parametrize("mode", ["graph"], indirect=True)
def test_the_boost_levels_accumulation_is_counted(tmp_path, mode, monkeypatch):
    job, (callback, history) = Job(tmp_path), tracked()
    settings = {
        "boost": {"mode": "manual", "grad_accumulation": True},
        "grad_accumulation": {"grad_accumulation_step": 2},
    }
    monkeypatch.setattr(boost.AutoBoost, "_instance", None)  # the process's first settings stay
    boost.AutoBoost("O1", settings)
    model = model_with_own_cell(job, partial(boost.BoostTrainOneStepCell, sens=1.0))
    model.train(2, dataset(job.micro_batches), [callback])
    assert history.window()["loss"].tolist() == losses_of(job, range(1, 7))
    assert callback.tracker.total_steps == 6


@pytest.mark.parametrize("places", [(0,), (1,), (2, 2)], ids=str)
def test_a_micro_batch_that_overflows_is_in_no_step(places, tmp_path):
    class Skips(Accumulating):
        def construct(self, x, y):
            overflow = ops.logical_not(ops.isfinite(x).all())
            loss = self.network(x, y) if overflow else super().construct(x, y)
            return loss, overflow, ms.Tensor(1.0)

    job, (callback, history) = Job(tmp_path), tracked()
    batches = list(job.micro_batches)
    for place in places:
        batches.insert(place, float("inf"))
    model_with_own_cell(job, Skips).train(1, dataset(batches), [callback])
    assert history.window()["loss"].tolist() == losses_of(job, (1, 2, 3))


def test_patience_is_resumed_inside_the_trackers_block_with_ones_own_controls(tmp_path):
    def train(epochs):
        model, path = model_for(Job(tmp_path)), tmp_path / "s"
        controls = MindSporeControls(network=model.train_network)
        callback, _ = tracked(ss.Resume(path), ss.Snapshot(path, ss.AtEnd()), controls=controls)
        with callback.tracker:
            model.fit(epochs, dataset([1]), dataset([1]), callbacks=[callback, *patient()])
        return callback.tracker.step

    assert (train(2), train(9)) == (2, 4)


def test_a_snapshot_waits_for_gradients_that_cross_an_epoch(tmp_path):
    def train(folder, epochs):
        job, callback = Job(folder, momentum=0.5), resuming(folder, ss.Every(3, "epoch"))
        model_with_own_cell(job, Accumulating).train(epochs, dataset(job.batches), [callback])
        return ss.read_run(folder / "run")["loss"].tolist()

    whole = train(tmp_path, 4)
    assert (len(whole), ss.load_snapshot(tmp_path / "s", ss.Controls(load_weights=id)).step) == (
        6,
        5,
    )
    assert train(tmp_path, 4) == whole


def test_mindspores_callbacks_count_on_after_a_resume(tmp_path, capsys):
    def train(folder, fail_at=None):
        config = ms.train.CheckpointConfig(4, keep_checkpoint_max=9)
        others = ms.train.ModelCheckpoint("n", str(folder), config), ms.train.LossMonitor(4)
        job = Job(folder, epochs=4, validation=(1.0,), fail_at=fail_at)
        fit(job, resuming(folder, ss.At(5)), *others, valid_frequency=2)
        files = sorted(path.stem.split("-")[1] for path in folder.glob("*.ckpt"))
        return files, ss.read_run(folder / "run", "report").steps.tolist(), capsys.readouterr().out

    whole = train(tmp_path / "whole")
    assert whole[:2] == (["2_1", "3_2", "4_3"], [6, 12])
    with pytest.raises(FloatingPointError):
        train(tmp_path / "cut", fail_at=6)
    assert train(tmp_path / "cut") == whole


class HalvesAtEachEpoch(ms.train.Callback):
    def on_train_epoch_begin(self, run_context):
        rate = run_context.original_args().optimizer.learning_rate
        ops.assign(rate, rate / 2)


def patient():
    options = {"monitor": "loss", "mode": "max"}  # the loss falls, so the first stays the best
    plateau = ms.train.ReduceLROnPlateau(factor=0.5, patience=2, **options)
    return plateau, ms.train.EarlyStopping(patience=3, **options)


@pytest.mark.parametrize("others", [patient, lambda: [HalvesAtEachEpoch()]], ids=["plateau", "own"])
@pytest.mark.parametrize("trigger", [ss.At(7), ss.Every(2, "epoch")], ids=["mid-epoch", "epoch"])
def test_schedulers_of_epochs_go_on_after_a_resume(others, trigger, tmp_path):
    def train(folder, fail_at=None):
        job = Job(folder, epochs=5, validation=(1.0,), fail_at=fail_at)
        fit(job, resuming(folder, copy.deepcopy(trigger)), *others())
        return ss.read_run(folder / "run")["loss"].tolist()

    with pytest.raises(FloatingPointError):
        train(tmp_path / "cut", fail_at=8)
    whole = train(tmp_path / "whole")
    assert train(tmp_path / "cut", fail_at=10) == whole
    assert len(whole) == (12 if others is patient else 15)


def test_a_decay_beside_a_scheduler_is_refused_under_ones_own_controls_too(tmp_path):
    job, scheduler = Job(tmp_path), ms.train.LearningRateScheduler(lambda lr, step: 0.1)
    model = model_for(job)
    controls = MindSporeControls(network=model.train_network)
    callback, history = tracked(ss.Decay("lr", 0.5, ss.At(2)), controls=controls)
    with pytest.raises(ValueError, match="LearningRateScheduler would overwrite 'lr'"):
        model.train(1, dataset(job.batches), [scheduler, callback])
    assert len(history.window()) == 0
    controls.scale("lr", 0.5)  # outside that training nothing is in the way


@pytest.mark.parametrize("adapter_first", [False, True])
def test_swapped_weights_are_restored_and_the_trained_ones_resumed(adapter_first, tmp_path):
    job = Job(tmp_path, 3, validation=(1.0,), recipe="swapped weights", adapter_first=adapter_first)

    def train(job):
        path, score = tmp_path / "s", {"name": "eval/loss", "mode": "max"}
        best, worse = ss.Improved(**score), ss.Stalled(**score)
        actions = ss.Snapshot(path, best), ss.RestoreWeights(path, worse), ss.Resume(path)
        callback, history = tracked(*actions)
        fit(job, callback)
        return history.window()["loss"].tolist()

    assert train(job)[6] == pytest.approx(((job.weight_after(3) + 1) / 2) ** 2)
    assert train(replace(job, epochs=2)) == losses_of(job, (4, 5, 6))


def test_three_optimizers_with_the_same_names_stay_apart(tmp_path):
    def cells(rates):
        found = nn.CellList(auto_prefix=False)
        for rate in rates:
            found.append(nn.SGD(Scale(1.0).trainable_params(), rate))
        return MindSporeControls(all=found)

    with ss.Tracker([ss.Snapshot(tmp_path / "s", ss.AtEnd())], controls=cells([1.0, 2.0, 3.0])):
        pass
    controls = cells([0.5] * 3)
    ss.load_snapshot(tmp_path / "s", controls, weights_only=False)
    assert controls.learning_rates() == [1, 2, 3]
