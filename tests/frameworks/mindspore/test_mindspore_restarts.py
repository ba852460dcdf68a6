"""What the data and a ``Model``'s other callbacks see after a restart."""

import functools
import math
import os
import shutil
import signal
import time
import warnings
from contextlib import nullcontext

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import stepsignal as ss
from ms_model import ScalesOnTheCpu, dataset, fit, model_for, model_with_own_cell
from released import SAMPLES
from stepsignal.adapters.mindspore import MindSporeControls, TrackerCallback
from stepsignal.testing import Job
from stepsignal.testing.contract_base import rows_in
from stepsignal.testing.stopping_contract import ending_by_sigterm


class Witness(ms.train.Callback):
    """Notes each epoch's end as a callback that saves checkpoints reads it, and the other hooks."""

    def __init__(self):
        self.ends, self.hooks = [], []

    def __exit__(self, kind, error, traceback):
        self.hooks.append(f"exit {kind}")

    def on_train_epoch_begin(self, run_context):
        self.hooks.append("epoch")

    def on_eval_begin(self, run_context):
        self.hooks.append("validation")

    def on_train_epoch_end(self, run_context):
        self.ends.append(self.position(run_context))

    def on_train_end(self, run_context):
        self.last = self.position(run_context)

    @staticmethod
    def position(run_context):
        params = run_context.original_args()
        outputs = params.net_outputs
        parts = outputs if isinstance(outputs, tuple) else [outputs]
        values = [(part.dtype, part.asnumpy().tolist()) for part in parts]
        return params.cur_epoch_num, params.cur_step_num, values


class ValidatesItself(Witness):
    """Scores an average of the weights at each epoch's end, and then saves a file for the epoch."""

    def __init__(self, model, folder, signal_in=None):
        super().__init__()
        self.model, self.folder, self.signal_in = model, folder, signal_in

    def on_train_epoch_end(self, run_context):
        super().on_train_epoch_end(run_context)
        epoch, weight = run_context.original_args().cur_epoch_num, self.model.predict_network.weight
        trained = weight.item()
        ops.assign(weight, (weight + 1) / 2)
        if epoch == self.signal_in:
            os.kill(os.getpid(), signal.SIGTERM)
        self.model.eval(dataset([1.0]))
        ops.assign(weight, ms.Tensor([trained]))
        (self.folder / f"epoch-{epoch}").write_text(f"{self.ends[-1]} {trained}")


def at_step(step):
    def send(tracker):
        if step:
            os.kill(os.getpid(), signal.SIGTERM)

    return ss.when(ss.At(step or 99))(send)


@pytest.mark.parametrize(
    ("step", "epoch", "first"), [(2, None, False), (3, None, True), (6, None, False), (0, 2, True)]
)
def test_a_recipe_that_validates_in_its_own_callback_restarts(step, epoch, first, tmp_path):
    def start(name, step=0, epoch=None):
        folder, model = tmp_path / name, model_for(Job(tmp_path, momentum=0.25))
        usual = ss.defaults(folder, best="eval/loss")
        callback = TrackerCallback(ss.Tracker([*usual, at_step(step)]))
        model.eval = functools.partial(model.eval, callbacks=[callback])
        own = ValidatesItself(model, folder, epoch)
        with ending_by_sigterm() if step or epoch else nullcontext():
            model.train(3, dataset([1, 0.5, 1.5]), [callback, own] if first else [own, callback])
        files = {path.name: path.read_text() for path in folder.glob("epoch-*")}
        best = ms.load_checkpoint(str(folder / "best/model.ckpt")) if files else {}
        return own.ends, (files, rows_in(folder / "run.jsonl"), best and best["weight"].item())

    ends, whole = start("whole")
    before, _ = start("cut", step, epoch)
    after, cut = start("cut")
    assert (before + after, cut) == (ends, whole)
    assert start("cut") == ([], whole)
    scores = ss.read_run(tmp_path / "cut/run.jsonl", "report")
    assert (scores.steps.tolist(), scores.epochs.tolist()) == ([3, 6, 9], [0, 1, 2])
    assert scores["eval/loss"].min() == pytest.approx(whole[2] ** 2)


def test_the_outputs_of_an_epochs_last_batch_come_back_whole(tmp_path):
    def scaling(network, optimizer):
        return ScalesOnTheCpu(network, optimizer, nn.FixedLossScaleUpdateCell(4.0))

    def start():
        path, witness = tmp_path / "s", Witness()
        callback = TrackerCallback(ss.Tracker([ss.Resume(path), ss.Snapshot(path, ss.At(2))]))
        model_with_own_cell(Job(tmp_path), scaling).train(2, dataset([1, 2]), [witness, callback])
        return witness.ends

    whole = start()
    assert len(whole[0][2]) == 3
    assert start() == whole


def resumable(folder, trigger):
    path = folder / "s"
    callbacks = [ss.JsonLines(folder / "run.jsonl"), ss.Resume(path), ss.Snapshot(path, trigger)]
    return TrackerCallback(ss.Tracker(callbacks))


def test_release_0_2s_snapshot_of_an_epochs_last_batch_gives_the_callbacks_its_loss(tmp_path):
    """Release 0.2 wrote the sample with this job and callback, and ``fail_at=4``."""
    shutil.copytree(SAMPLES / "0.2" / "mindspore-last-batch", tmp_path / "cut")
    whole, cut, job = Witness(), Witness(), Job(tmp_path, validation=(1.0,))
    fit(job, resumable(tmp_path / "whole", ss.At(3)), whole)
    fit(Job(tmp_path, validation=(1.0,), fail_at=4), resumable(tmp_path / "cut", ss.At(3)), cut)
    assert cut.ends == whole.ends
    assert rows_in(tmp_path / "cut/run.jsonl") == rows_in(tmp_path / "whole/run.jsonl")


@pytest.mark.parametrize(("mode", "best_epoch"), [("max", 1), ("min", 3)])
def test_a_resume_from_a_best_snapshot_does_not_end_its_epoch_again(mode, best_epoch, tmp_path):
    def start():
        job, witness = Job(tmp_path, 3, validation=(1.0,)), Witness()
        callback = resumable(tmp_path, ss.Improved("eval/loss", mode=mode))
        fit(job, callback, witness)
        return witness.ends, rows_in(tmp_path / "run.jsonl"), callback.tracker.epoch

    ends, rows, epoch = start()
    assert start() == (ends[best_epoch:], rows, epoch)


@pytest.mark.parametrize("stop_at", [99, 5], ids=["at its last epoch", "stopped in an epoch"])
@pytest.mark.parametrize("first", [False, True])
def test_a_finished_run_shows_the_callbacks_only_its_end(stop_at, first, tmp_path):
    def start():
        witness, usual = Witness(), ss.defaults(tmp_path / "run")
        saver = ms.train.ModelCheckpoint("n", str(tmp_path), ms.train.CheckpointConfig(4))
        callback = TrackerCallback(ss.Tracker([*usual, ss.StopWhen(ss.At(stop_at))]))
        fit(Job(tmp_path, validation=(1.0,), adapter_first=first), callback, witness, saver)
        return witness, {path.name: path.read_bytes() for path in tmp_path.glob("*.ckpt")}

    (whole, files), (again, files_again) = start(), start()
    assert (again.ends, again.hooks, again.last) == ([], ["exit None"], whole.last)
    assert (len(files), files_again) == (2, files)


def test_a_snapshot_waits_for_a_checkpoint_that_is_saved_in_the_background(tmp_path, monkeypatch):
    save = ms.train.serialization._exec_save

    def save_slowly(path, *arguments):
        if path.endswith("own.ckpt"):
            time.sleep(0.3)
        save(path, *arguments)

    class Saves(ms.train.Callback):
        def on_train_step_end(self, run_context):
            network = run_context.original_args().train_network
            ms.save_checkpoint(network, str(tmp_path / "own.ckpt"), async_save=True)

    monkeypatch.setattr(ms.train.serialization, "_exec_save", save_slowly)
    model_for(Job(tmp_path)).train(1, dataset([1]), [resumable(tmp_path, ss.AtEnd()), Saves()])
    assert (tmp_path / "own.ckpt").exists()


@pytest.fixture
def seed():
    before = ms.dataset.config.get_seed()
    yield ms.dataset.config.set_seed
    ms.dataset.config.set_seed(before)


class Batches(ms.train.Callback):
    def __init__(self):
        self.seen = []

    def on_train_step_begin(self, run_context):
        self.seen.append(int(run_context.original_args().train_dataset_element[0].item()))


def numbers(kind="plain", size=4):
    x = np.arange(size, dtype=np.float32)[:, None]
    data = ms.dataset.NumpySlicesDataset((x, x), ["x", "y"], shuffle=kind == "sampler")
    return data.shuffle(3) if kind == "buffer" else data


@pytest.mark.parametrize("kind", ["sampler", "buffer"])
@pytest.mark.parametrize("trigger", [ss.At(6), ss.At(8), ss.At(epoch=2)], ids=repr)
def test_a_seeded_shuffle_goes_on_in_its_order(kind, trigger, seed, tmp_path):
    def start():
        seed(3)
        batches = Batches()
        model_for(Job(tmp_path)).train(4, numbers(kind), [resumable(tmp_path, trigger), batches])
        return batches.seen

    whole = start()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*shuffled")
        resumed = start()
    assert len({tuple(whole[n : n + 4]) for n in (0, 4, 8, 12)}) > 2
    assert len(resumed) in (8, 10)
    assert resumed == whole[-len(resumed) :]


def test_a_shuffle_without_a_seed_is_warned_of(seed, tmp_path):
    def start():
        model_for(Job(tmp_path)).train(2, numbers("buffer"), [resumable(tmp_path, ss.At(1))])

    seed(5489)  # as if none had been set
    start()
    with pytest.warns(UserWarning, match="shuffled MindSpore dataset is not restored.*set_seed"):
        start()


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("step", [3, 4, 9], ids=["after a sink", "inside one", "in a later pass"])
def test_a_data_sink_goes_on_at_its_batch(step, is_built, sinking, tmp_path):
    def start():
        data, batches, witness = numbers(size=5), Batches(), Witness()
        if is_built:
            data._dataset_helper = sinking(data, True, 3, 3)  # as Model.build leaves it, on Ascend
        callbacks = [resumable(tmp_path, ss.At(step)), batches, witness]
        model_for(Job(tmp_path, lr=0.01)).train(4, data, callbacks, True, sink_size=3)
        assert data.get_init_step() == 0
        return batches.seen, witness.ends, rows_in(tmp_path / "run.jsonl")

    (batches, ends, rows), sinks_saved = start(), math.ceil(step / 3)
    assert batches == [n % 5 for n in range(12)]
    assert start() == (batches[3 * sinks_saved :], ends[sinks_saved:], rows)


def test_a_data_sink_starts_a_cut_epoch_again_and_a_finished_run_not_at_all(sinking, tmp_path):
    def start():
        batches, callback = Batches(), resumable(tmp_path, ss.At(6) | ss.AtEnd())
        model_for(Job(tmp_path)).train(2, numbers(), [callback, batches], True)
        return batches.seen

    # Release 0.2 saved inside a sink. This loop leaves a snapshot at such a place.
    model = model_for(Job(tmp_path))
    controls = MindSporeControls(network=model.train_network)
    with ss.Tracker([ss.Snapshot(tmp_path / "s", ss.At(6))], controls=controls) as tracker:
        for _ in tracker.epochs(2):
            for _ in tracker.steps([0] * 4):
                tracker.record(loss=1.0)
    with pytest.warns(UserWarning, match="this epoch starts again"):
        assert start() == [0, 1, 2, 3]
    assert start() == []


def test_the_datas_debug_mode_goes_on_at_its_batch(seed, tmp_path, request):
    def start():
        batches = Batches()
        model_for(Job(tmp_path)).train(2, numbers(), [resumable(tmp_path, ss.At(6)), batches])
        return batches.seen

    request.addfinalizer(lambda: ms.dataset.config.set_debug_mode(False))
    ms.dataset.config.set_debug_mode(True)
    assert (start(), start()) == ([0, 1, 2, 3] * 2, [2, 3])
