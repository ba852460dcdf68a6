"""Snapshots that are written from a copy, judged by NumPy's writer and by uninterrupted runs."""

import io
import math
import os
import threading
import tracemalloc
import zipfile

import chainer
import numpy as np
import pytest

import stepsignal as ss
from chainer_model import Scale, iterator, run, trainer_for
from resuming import fill_the_disk_after
from stepsignal.actions import save
from stepsignal.adapters.chainer import controls, npz, saving
from stepsignal.staging.buffers import HostBuffers
from stepsignal.testing import Job

beside_own_controls = pytest.mark.parametrize("is_beside", [False, True], ids=["alone", "beside"])


def controls_of(trainer, is_beside):
    """Own controls have only the model, so the optimizer's state comes from the trainer's file."""
    model = trainer.updater.get_optimizer("main").target
    own = ss.Controls(
        save=lambda path: chainer.serializers.save_npz(path, model),
        load=lambda path: chainer.serializers.load_npz(path, model),
    )
    return own if is_beside else None


def before_each_write(monkeypatch, function):
    def write(file, arrays):
        function(arrays)
        npz.write_npz(file, arrays)

    for module in (controls, saving):
        monkeypatch.setattr(module, "write_npz", write)


def members_of(file):
    """Leave out what differs between two runs: the time, and the tracker's state with its id."""
    with zipfile.ZipFile(file) as archive:
        names = (name for name in archive.namelist() if "_time" not in name)
        return {name: archive.read(name) for name in names if saving.TRACKER_KEY not in name}


def test_the_file_has_the_members_that_numpy_writes():
    table = np.arange(12, dtype="f").reshape(3, 4)
    values = {"a/table": table, "again": table, "strided": table[:, ::2], "empty": table[:0]}
    values.update(flag=True, count=3, list=[1.5, 2], text="größe", blank="", half=np.float16(1))
    values.update(swapped=table.astype(">f8"), day=np.datetime64("2020-01-01"))
    files, arrays = [io.BytesIO() for _ in range(3)], npz.as_arrays({**values, "unset": None})
    np.savez(files[0], **values)
    npz.write_npz(files[1], arrays)
    npz.write_npz(files[2], *npz.copies_of(HostBuffers(), arrays))
    assert members_of(files[0]) == members_of(files[1]) == members_of(files[2])


class Sums:
    """An extension without ``serialize``, whose array changes in place."""

    def __init__(self):
        self.total = np.zeros(2)

    def __call__(self, trainer):
        self.total += np.random.random(2)
        chainer.report({"total": self.total.sum()})


@beside_own_controls
def test_a_held_back_snapshot_has_its_step_and_resumes_exactly(is_beside, tmp_path, monkeypatch):
    def train(folder, **options):
        np.random.seed(0)
        job, path = Job(tmp_path, epochs=3, momentum=0.5), tmp_path / folder
        trainer = trainer_for(job)
        shuffled = chainer.iterators.SerialIterator(np.array(job.batches, "f"), 1)
        trainer.updater._iterators["main"] = shuffled
        trainer.extend(Sums(), "sums")
        release = ss.when(ss.At(8))(lambda _: has_trained_on.set())
        callbacks = ss.Resume(path), ss.Snapshot(path, ss.At(2), **options), release
        rows = run(trainer, *callbacks, controls=controls_of(trainer, is_beside)).window()
        return [*zip(rows["loss"], rows["total"])]

    def wait(arrays):
        assert has_trained_on.wait(60)

    has_trained_on = threading.Event()
    whole = train("at once", background=False)
    has_trained_on.clear()
    before_each_write(monkeypatch, wait)
    assert train("late") == whole
    name = "model.trainer.npz" if is_beside else "model.npz"
    assert members_of(tmp_path / "late" / name) == members_of(tmp_path / "at once" / name)
    assert train("late") == whole[2:]


def test_the_trainers_file_is_written_again_after_a_full_disk(tmp_path, monkeypatch):
    trainer = trainer_for(Job(tmp_path))
    writes = fill_the_disk_after(monkeypatch, save, "sync_and_fingerprint", call=3)
    snapshot = ss.Snapshot(tmp_path / "{step}", ss.At([1, 2, 4]), keep=2)
    run(trainer, snapshot, controls=controls_of(trainer, is_beside=True))
    with np.load(tmp_path / "4/model.trainer.npz") as saved:
        assert (len(writes), saved["updater/iteration"]) == (4, 4)


@beside_own_controls
@pytest.mark.parametrize("background", [None, False])
def test_copies_reuse_their_memory_and_a_final_save_makes_none(
    background, is_beside, tmp_path, monkeypatch
):
    trainer, written = trainer_for(Job(tmp_path, epochs=1)), []
    weight = trainer.updater.get_optimizer("main").target.weight.array
    before_each_write(monkeypatch, lambda found: written.append(found["updater/model:main/weight"]))
    snapshot = ss.Snapshot(tmp_path / "s", ss.At([1, 2]) | ss.AtEnd(), background=background)
    run(trainer, snapshot, controls=controls_of(trainer, is_beside))
    assert [array is weight for array in written] == [background is False] * 2 + [True]
    assert np.shares_memory(written[0], written[1])


def test_nothing_is_allocated_beside_one_copy(tmp_path):
    optimizer = chainer.optimizers.SGD().setup(chainer.links.Linear(1000, 1000))
    updater = chainer.training.StandardUpdater(iterator([1]), optimizer)
    trainer = chainer.training.Trainer(updater, lambda _: True, str(tmp_path))
    trainer.run()
    own = controls.ChainerControls(trainer)
    tracemalloc.start()
    try:
        own.copy_state(HostBuffers(limit=lambda held: 4_100_000)).write(str(tmp_path / "copied"))
        own.save(str(tmp_path / "saved"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1_000_000 < (tmp_path / "copied").stat().st_size


@beside_own_controls
def test_only_the_worker_syncs_the_run_file(is_beside, tmp_path, monkeypatch):
    def sync(descriptor):
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            threads.append(threading.current_thread())

    trainer, path, threads = trainer_for(Job(tmp_path, epochs=1)), tmp_path / "run.jsonl", []
    watch = ss.when(ss.At(1))(lambda _: monkeypatch.setattr(os, "fsync", sync))
    callbacks = ss.JsonLines(path), ss.Snapshot(tmp_path / "s", ss.At(2)), watch
    run(trainer, *callbacks, controls=controls_of(trainer, is_beside))
    assert threads[0] is not threading.current_thread()


def test_the_copy_is_checked_as_the_trainer_was(tmp_path):
    trainer = trainer_for(Job(tmp_path, epochs=1))
    trainer.run()
    model, own = trainer.updater.get_optimizer("main").target, controls.ChainerControls(trainer)
    model.add_persistent("mask", np.array([-math.inf]))
    weight, momentum = model.weight.array, model.weight.update_rule.state["v"]
    weight[...], momentum[...] = math.inf, -math.inf
    staged, found = own.copy_state(HostBuffers()), own.find_non_finite()
    weight[...] = momentum[...] = 0
    assert found == {"model:main/weight": math.inf, "optimizer:main/weight/v": -math.inf}
    assert staged.find_non_finite() == found


def test_a_snapshot_with_nan_is_refused_and_the_one_before_stays(tmp_path, caplog):
    job = Job(tmp_path, epochs=1)
    trainer, model = trainer_for(job), Scale(job)
    trainer.updater._iterators["main"] = iterator([1, math.nan, 1])
    run(trainer, ss.Snapshot(tmp_path / "s", ss.At([1, 2])))
    assert "model:main/weight holds nan" in caplog.text
    chainer.serializers.load_npz(str(tmp_path / "s" / "model.npz"), model, "updater/model:main/")
    assert model.weight.item() == pytest.approx(job.weight_after(1))
