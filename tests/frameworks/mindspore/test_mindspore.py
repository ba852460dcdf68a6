import copy
import itertools
import re
import signal

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from mindspore.train import model as model_module

import stepsignal as ss
from helpers import ROOT, Stages, check_demo, check_page, firings, recorded, run_python
from ms_model import (
    Accumulating,
    Scale,
    ScalesOnTheCpu,
    dataset,
    fit,
    model_for,
    model_with_own_cell,
)
from public_api import check_api
from released import ReleasedSample
from resuming import Resuming
from stepsignal.adapters.mindspore import TrackerCallback
from stepsignal.arrays.mindspore import hold_on_device
from stepsignal.testing import RECIPES, AdapterContract, Job


@pytest.mark.usefixtures("mode")
class TestMindSpore(AdapterContract, ReleasedSample, Resuming):
    sample, recipes = "mindspore", RECIPES
    monitors, has_loader_workers = ("OptimizerSettings",), True
    lacks = {"endless data": "an epoch is one pass, unless the data sinks, which needs a device"}
    refuses = {"own schedule": "LearningRateScheduler would overwrite 'lr'"}

    @pytest.fixture(autouse=True)
    def compile_only_what_differs(self, mode):
        if mode == "graph":
            self.recipes = ("accumulation", "skipped update")

    def test_the_arguments_are_the_config(self, tmp_path):
        tracker = ss.Tracker()
        self.train(tracker, Job(folder=tmp_path, lr=0.1))
        assert tracker.config == {"epochs": 2, "batch_size": 1, "optimizer": "SGD", "lr": 0.1}

    def train(self, tracker, job):
        return fit(job, TrackerCallback(tracker))

    def evaluate_after(self, tracker, model, batches, phase):
        model.eval(dataset(batches), [TrackerCallback(tracker)])


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def tracked(*callbacks, values=None):
    history = ss.History()
    return TrackerCallback(ss.Tracker([history, *callbacks]), values), history


def test_train_agrees_with_the_loss_monitor_and_eval_with_its_result(job, capsys):
    natives = []
    callback, history = tracked(ss.when(ss.At(1))(lambda tracker: natives.append(tracker.native)))
    model = model_for(job)
    for _ in range(2):
        model.train(1, dataset(job.batches), [callback, ms.train.LossMonitor()])
    results = model.eval(dataset([2, 1]), [callback])
    logged = [float(text) for text in re.findall(r"loss is (\S+)", capsys.readouterr().out)]
    assert history.window()["loss"].tolist() == pytest.approx(logged)
    assert history.window().steps.tolist() == [1, 2, 3, 4, 5, 6]
    assert history.window("report").rows()[0]["eval/loss"] == results["loss"]
    assert callback.tracker.total_steps == 6
    assert isinstance(natives[0], ms.train.RunContext)


def test_initial_epoch_places_a_fresh_tracker(job):
    callback, history = tracked()
    model_for(job).train(3, dataset(job.batches), [callback], initial_epoch=2)
    assert history.window().steps.tolist() == [7, 8, 9]
    assert (callback.tracker.epoch, callback.tracker.total_steps) == (3, 9)


@pytest.mark.usefixtures("mode")
def test_loss_scaling_gives_the_unscaled_loss_and_a_skip_is_a_step(job):
    callback, history = tracked()
    # The cell that a loss-scale manager builds; on a CPU, Model refuses the manager itself.
    network = nn.WithLossCell(Scale(1.0), nn.MSELoss())
    optimizer = nn.SGD(network.trainable_params(), job.lr)
    scaling = nn.FixedLossScaleUpdateCell(1024.0)
    ms.Model(ScalesOnTheCpu(network, optimizer, scaling)).train(
        1, dataset([1e18, 1, 1]), [callback]
    )
    window = history.window()
    assert window["overflow"].tolist() == [True, False, False]
    assert window["loss"].tolist() == pytest.approx([1e36, 1, 0.875**2])
    assert window["loss_scale"].tolist() == [1024] * 3


def test_a_stop_during_validation_ends_training(job):
    class StopInEvaluation(ss.Callback):
        def on_step_end(self, tracker):
            if tracker.phase == "eval":
                tracker.request_stop("seen enough")

    callback, history = tracked(StopInEvaluation())
    model_for(job).fit(3, dataset(job.batches), dataset([1, 2]), callbacks=[callback])
    assert (callback.tracker.step, len(history.window("eval"))) == (3, 2)


def test_an_error_in_validation_closes_both_phases(job):
    class Fail(ms.train.Callback):
        def on_eval_step_end(self, run_context):
            raise FloatingPointError

    stages = Stages()
    callback, _ = tracked(stages)
    with pytest.raises(FloatingPointError):
        model_for(job).fit(1, dataset(job.batches), dataset([1]), callbacks=[callback, Fail()])
    assert stages.seen[-3:] == ["eval end 3", "train end 3", "exit"]


def test_the_cpus_silent_fallback_from_sinking_is_counted_as_it_ran(job):
    callback, history = tracked()
    model_for(job).train(2, dataset(job.batches), [callback], dataset_sink_mode=True, sink_size=2)
    assert history.window().epochs.tolist() == [0, 0, 0, 1, 1, 1]
    assert callback.tracker.total_steps == 6


@pytest.fixture
def sink_on_the_cpu(monkeypatch, mode):
    """Stand in for the device's queue alone, so that MindSpore's own sink loop runs."""
    real = model_module.context

    class Context:
        def __getattr__(self, name):
            return getattr(real, name)

        def get_context(self, key):
            return "Ascend" if key == "device_target" else real.get_context(key)

    class Queue:
        def __init__(self, data, sink_mode, size, epochs):
            self.batches, self.size = (
                itertools.cycle(list(data.create_tuple_iterator(num_epochs=1))),
                size,
            )
            self.per_call = size if mode == "graph" else 1

        def __iter__(self):
            return iter([()] * (self.size // self.per_call))

        def sink_size(self):
            return self.size

        def continue_send(self):
            pass

        stop_send = release = continue_send

    class Sunk:
        def __init__(self, network, queue):
            self.network, self.queue = network, queue

        def __getattr__(self, name):
            return getattr(self.network, name)

        def __call__(self):
            return [self.network(*next(self.queue.batches)) for _ in range(self.queue.per_call)][-1]

    def enable():
        monkeypatch.setattr(model_module, "context", Context())
        monkeypatch.setattr(model_module, "DatasetHelper", Queue)
        monkeypatch.setattr(model_module, "connect_network_with_dataset", Sunk)

    return enable


def test_under_sinking_the_step_jumps_by_what_ran(job, mode, sink_on_the_cpu):
    every, fired = firings(ss.Every(5))
    callback, history = tracked(every)
    model = model_for(job)
    sink_on_the_cpu()
    model.train(3, dataset(job.batches), [callback], dataset_sink_mode=True, sink_size=4)
    steps = [4, 8, 12] if mode == "graph" else list(range(1, 13))
    assert history.window().steps.tolist() == steps
    assert history.window()["loss"].tolist() == pytest.approx([*map(job.loss_of, steps)], rel=1e-4)
    assert fired == ([8, 12] if mode == "graph" else [5, 10])
    assert (callback.tracker.epoch, callback.tracker.total_steps) == (3, 12)


def test_under_sinking_a_row_has_its_own_steps_rate(mode, sink_on_the_cpu):
    network, (callback, history) = Scale(1.0), tracked(ss.OptimizerSettings())
    schedule = nn.ExponentialDecayLR(0.25, 0.5, 1)
    model = ms.Model(network, nn.MSELoss(), nn.SGD(network.trainable_params(), schedule))
    sink_on_the_cpu()
    model.train(2, dataset([1] * 3), [callback], dataset_sink_mode=True, sink_size=3)
    assert history.window()["lr"] == pytest.approx(0.5 ** (history.window().steps + 1))


def test_under_sinking_an_accumulation_counts_its_updates(job, mode, sink_on_the_cpu):
    (callback, history), model = tracked(), model_with_own_cell(job, Accumulating)
    sink_on_the_cpu()
    model.train(4, dataset(job.micro_batches), [callback], dataset_sink_mode=True, sink_size=3)
    steps = [1, 3, 4, 6] if mode == "graph" else [1, 2, 3, 4, 5, 6]
    assert history.window().steps.tolist() == steps
    assert (callback.tracker.epoch, callback.tracker.total_steps) == (4, 6)


def test_outputs_with_no_loss_need_a_function(job):
    def train(callback):
        data = dataset([1, 2]).batch(2)
        model_for(job, nn.MSELoss(reduction="none")).train(1, data, [callback])

    with pytest.raises(TypeError, match=r"shape \(2, 1\).*values=lambda"):
        train(tracked()[0])
    callback, history = tracked(values=lambda outputs: {"loss": outputs.mean()})
    train(callback)
    assert history.window()["loss"].tolist() == [2.5]


def test_tensors_are_values():
    window = recorded(
        {
            "scalar": ms.Tensor(1.5, ms.bfloat16),
            "array": ms.Tensor([1.5, 256], ms.bfloat16),
            "big": ms.Tensor(2**62 + 1, ms.int64),
            "text": ms.Tensor(np.array("a")),
        }
    )
    assert [window[name][0].tolist() for name in window.names] == [1.5, [1.5, 256], 2**62 + 1, "a"]
    assert window["array"].dtype == np.float32


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1.0, 2.0], ms.float32),
        ([0.5, 2.0], ms.float16),
        ([0.1, 2.0], ms.float64),
        ([1, 123456789], ms.int32),
        ([1, 2**62 + 1], ms.int64),
        ([1, 255], ms.uint8),
        ([True, False], ms.bool_),
    ],
)
def test_a_parameter_is_recorded_as_it_was(values, dtype):
    history, weight = ss.History(), ms.Parameter(ms.Tensor(values, dtype))
    with ss.Tracker([history]) as tracker:
        tracker.record(at_once=weight, as_on_a_device=hold_on_device(weight))
        ops.assign(weight, ops.zeros_like(weight))
    assert history.window()["as_on_a_device"].dtype == weight.asnumpy().dtype
    assert [history.window()[name].tolist() for name in history.window().names] == [[values]] * 2


def test_the_demo_learns(tmp_path):
    check_demo("mindspore", tmp_path)


def test_the_examples_in_the_manual_run(tmp_path):
    check_page("docs/mindspore-chainer-jax.md", tmp_path, "MindSpore", mindspore=10, patched=10)


def test_ctrl_c_loses_no_row(tmp_path):
    code = f"""
    import os, signal, sys
    sys.path.insert(0, {str(ROOT / "tests" / "support")!r})
    import stepsignal as ss
    from ms_model import dataset, model_for
    from stepsignal.adapters.mindspore import TrackerCallback
    from stepsignal.testing import Job

    @ss.when(ss.At(7))
    def press(tracker):
        os.kill(os.getpid(), signal.SIGINT)

    progress = ss.when(ss.Every(1), priority=1)(lambda tracker: print(tracker.step, flush=True))
    tracker = ss.Tracker([ss.JsonLines("run.jsonl"), press, progress], flush_every=1000)
    model_for(Job(".")).train(1, dataset([1] * 500), [TrackerCallback(tracker)])
    """
    result = run_python(code, tmp_path)
    assert result.returncode in (-signal.SIGINT, -signal.SIGTERM), result.stderr
    assert 7 <= len(ss.read_run(tmp_path / "run.jsonl")) == int(result.stdout.split()[-1]) < 500


def test_the_public_signatures_stand():
    check_api("stepsignal.adapters.mindspore")


def test_an_unused_callback_can_be_copied(tmp_path):
    original, job = TrackerCallback(ss.Tracker()), Job(tmp_path)
    callback = copy.deepcopy(original)
    model_for(job).train(2, dataset(job.batches), [callback])
    assert (callback.tracker.step, original.tracker.step) == (6, 0)


def test_a_snapshot_comes_after_later_callbacks(job):
    halving = ms.train.LearningRateScheduler(lambda lr, step: lr / 2)
    callback, _ = tracked(ss.Snapshot(job.folder / "s", ss.At(2)))
    model_for(job).train(1, dataset(job.batches), [callback, halving])
    saved = ms.load_checkpoint(str(job.folder / "s" / "model.ckpt"))
    assert float(saved["learning_rate"]) == job.lr / 4


@pytest.mark.parametrize("cut_at", [2, 6, 8, 11])
def test_a_script_of_several_trainings_resumes_in_the_right_one(cut_at, job, tmp_path):
    def start(fail_at=99):
        fail = ss.when(ss.At(fail_at))(lambda tracker: 1 / 0)
        callback, _ = tracked(*ss.defaults(tmp_path, snapshot=ss.Every(1) | ss.AtEnd()), fail)
        model = model_for(job)
        for _ in range(2):
            model.train(2, dataset(job.batches), [callback])

    with pytest.raises(ZeroDivisionError):
        start(cut_at)
    for _ in range(2):
        start()
        losses = ss.read_run(tmp_path / "run.jsonl")["loss"].tolist()
        assert losses == pytest.approx([*map(job.loss_of, range(1, 13))], rel=1e-4)
