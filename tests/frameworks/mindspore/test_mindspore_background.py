"""Snapshots that are written from a copy, judged by MindSpore's own writer and loader."""

import math
import threading
import time
import tracemalloc

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from mindspore.common.initializer import initializer

import stepsignal as ss
from ms_model import Scale, dataset, fit, model_for
from stepsignal.adapters.mindspore import MindSporeControls, TrackerCallback, checkpoint, controls
from stepsignal.staging.buffers import HostBuffers
from stepsignal.testing import Job

KINDS = "float16", "float32", "float64", "bfloat16", "int8", "uint8", "int32", "int64", "bool_"


def of_every_kind():
    """Return a network, and its tensors by name. The sizes need numbers of several bytes."""
    network, values = nn.Cell(), np.arange(130 * 70, dtype="f").reshape(130, 70) % 100
    for kind in KINDS:
        tensor = ms.Tensor(values).to(getattr(ms, kind))
        setattr(network, f"of_{kind}", ms.Parameter(tensor, f"of_{kind}"))
    network.scalar = ms.Parameter(ms.Tensor(0.5), "scalar")
    network.lazy = ms.Parameter(initializer("normal", (2, 3)), "größe" * 30)
    buffers = {"turned": ms.Tensor(values).transpose(1, 0), "row": ms.Tensor(values)[3]}
    for name, tensor in buffers.items():
        network.register_buffer(name, tensor)
    return network, {**{one.name: one for one in network.get_parameters()}, **buffers}


@pytest.mark.parametrize("case", ["plain", "sliced", "unknown to NumPy"])
def test_the_file_has_the_bytes_that_mindspore_writes(case, tmp_path, monkeypatch):
    network, tensors = of_every_kind()
    if case == "sliced":
        monkeypatch.setattr(checkpoint, "_MAX_CONTENT_BYTES", 1024)
        monkeypatch.setattr(ms.train.serialization, "SLICE_SIZE", 1)
    elif case == "unknown to NumPy":
        tensors["of_bfloat16"].asnumpy = None  # calling it raises a TypeError
    own = MindSporeControls(network=network)
    own.stage()(str(tmp_path / "copied"))
    own.save(str(tmp_path / "saved"))
    listed = [{"name": name, "data": one} for name, one in tensors.items()]
    ms.save_checkpoint(listed, str(tmp_path / "theirs"))
    assert len({file.read_bytes() for file in tmp_path.glob("*.ckpt")}) == 1
    assert ms.load_checkpoint(str(tmp_path / "copied.ckpt")).keys() == tensors.keys()


class Draws(ms.train.Callback):
    def on_train_step_begin(self, run_context):
        ms.manual_seed(run_context.original_args().cur_step_num)


def test_a_held_back_snapshot_has_its_step_and_resumes_exactly(mode, tmp_path, monkeypatch):
    def train(folder, **options):
        ms.manual_seed(0)
        history, path = ss.History(), tmp_path / folder
        saving = [ss.Resume(path), ss.Snapshot(path, ss.At(2), **options)]
        tracker = ss.Tracker([history, *saving, ss.when(ss.At(5))(lambda _: has_trained_on.set())])
        fit(Job(tmp_path, epochs=2, momentum=0.5), TrackerCallback(tracker), Draws())
        return history.window()["loss"].tolist()

    def write_late(*arguments):
        assert has_trained_on.wait(60)
        checkpoint.write_checkpoint(*arguments)

    has_trained_on = threading.Event()
    whole = train("at once", background=False)
    has_trained_on.clear()
    monkeypatch.setattr(controls, "write_checkpoint", write_late)
    assert train("late") == whole
    for name in ("model.ckpt", "random.json", "model.ckpt.loop.json"):
        assert (tmp_path / "late" / name).read_bytes() == (tmp_path / "at once" / name).read_bytes()
    assert train("late") == whole[2:]


def test_the_copy_goes_into_the_same_buffers_and_nothing_else_is_allocated(tmp_path):
    def allocate(*arguments):
        blocks.append(take(*arguments))
        return blocks[-1]

    own, buffers, blocks = MindSporeControls(network=nn.Dense(1000, 1000)), HostBuffers(), []
    take, buffers.take = buffers.take, allocate
    own.copy_state(buffers)
    tracemalloc.start()
    try:
        own.copy_state(buffers).write(str(tmp_path / "copied"))
        own.save(str(tmp_path / "saved"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.shares_memory(blocks[0][0], blocks[1][0])
    assert peak < 1_000_000 < (tmp_path / "copied.ckpt").stat().st_size


@pytest.mark.parametrize("kind", [ms.float16, ms.float32, ms.bfloat16], ids=str)
def test_the_copy_is_checked_as_the_network_was(kind):
    def parameter(name, value, **options):
        return ms.Parameter(ms.Tensor([1.0, value]).to(kind), name, **options)

    broken = {"low": -math.inf, "high": math.inf, "nan": math.nan}
    weights = [parameter(name, value) for name, value in {**broken, "fine": -2.0}.items()]
    own = MindSporeControls(model=[*weights, parameter("mask", math.inf, requires_grad=False)])
    staged = own.copy_state(HostBuffers())
    assert str(own.find_non_finite()) == str(broken)
    for weight in weights:
        weight.asnumpy()[...] = 0
    assert str(staged.find_non_finite()) == str(broken)


def test_a_snapshot_with_nan_is_refused_and_the_one_before_stays(tmp_path, caplog):
    tracker = ss.Tracker([ss.Snapshot(tmp_path / "s", ss.At([1, 2]))])
    model_for(Job(tmp_path)).train(1, dataset([1, math.nan, 1]), [TrackerCallback(tracker)])
    assert "weight holds nan" in caplog.text
    saved = ms.load_checkpoint(str(tmp_path / "s" / "model.ckpt"))
    assert saved["weight"].item() == pytest.approx(Job(tmp_path).weight_after(1))


def test_only_the_worker_waits_for_a_checkpoint_with_async_save(tmp_path, monkeypatch):
    save, has_trained_on, was_written = ms.train.serialization._exec_save, threading.Event(), []

    def save_late(*arguments):
        was_written.append(has_trained_on.wait(60))
        time.sleep(0.2)  # so that a snapshot which does not wait is whole first
        save(*arguments)

    class Saves(ms.train.Callback):
        def on_train_begin(self, run_context):
            ms.save_checkpoint(Scale(1.0), str(tmp_path / "own.ckpt"), async_save=True)

    class Looks(ss.Callback):
        def on_snapshot(self, tracker, path):
            was_written.append((tmp_path / "own.ckpt").exists())

    monkeypatch.setattr(ms.train.serialization, "_exec_save", save_late)
    release = ss.when(ss.At(3))(lambda _: has_trained_on.set())
    tracker = ss.Tracker([ss.Snapshot(tmp_path / "s", ss.At(1)), release, Looks()])
    model_for(Job(tmp_path)).train(1, dataset([1] * 3), [TrackerCallback(tracker), Saves()])
    assert was_written == [True, True]
