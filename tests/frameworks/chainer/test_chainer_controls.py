import json
from dataclasses import replace

import chainer
import numpy as np
import pytest
from chainer.training import extensions

import stepsignal as ss
from chainer_model import run, trainer_for
from stepsignal.testing import Job


def test_a_shift_that_would_undo_a_decay_is_refused(tmp_path):
    trainer = trainer_for(Job(tmp_path))
    trainer.extend(extensions.ExponentialShift("lr", 0.5))
    with pytest.raises(ValueError, match="ExponentialShift would overwrite 'lr'"):
        run(trainer, ss.Decay("lr", 0.5, ss.At(100)))


def test_a_shuffled_run_resumes_exactly_and_its_weights_open_alone(tmp_path):
    def losses(folder, fail_at=None):
        np.random.seed(0)
        job = Job(folder, epochs=4, fail_at=fail_at)
        trainer = trainer_for(job)
        data = np.array(job.batches, np.float32)
        trainer.updater._iterators["main"] = chainer.iterators.SerialIterator(data, 1)
        trainer.extend(extensions.LogReport())
        path = folder / "s"
        run(trainer, ss.JsonLines(folder / "run"), ss.Snapshot(path, ss.Every(4)), ss.Resume(path))
        return ss.read_run(folder / "run")["loss"].tolist()

    with pytest.raises(FloatingPointError):
        losses(tmp_path / "cut", fail_at=11)
    assert losses(tmp_path / "cut") == losses(tmp_path / "whole")
    model = trainer_for(Job(tmp_path)).updater.get_optimizer("main").target
    chainer.serializers.load_npz(str(tmp_path / "cut/s/model.npz"), model, "updater/model:main/")
    assert model.weight.item() == pytest.approx(Job(tmp_path).weight_after(12))


@pytest.mark.parametrize("has_trainers_file", [True, False], ids=["new", "of an earlier release"])
def test_controls_that_know_only_the_model_resume_the_trainer_too(has_trainers_file, tmp_path):
    def attempt(job):
        trainer = trainer_for(job)
        model = trainer.updater.get_optimizer("main").target
        controls = ss.Controls(
            save=lambda path: chainer.serializers.save_npz(path, model),
            load=lambda path: chainer.serializers.load_npz(path, model),
        )
        path = tmp_path / "s"
        return run(trainer, ss.Snapshot(path, ss.At(4)), ss.Resume(path), controls=controls)

    job = Job(tmp_path, epochs=3, validation=(1.0,))
    with pytest.raises(FloatingPointError):
        attempt(replace(job, fail_at=6))
    if not has_trainers_file:
        (tmp_path / "s" / "model.trainer.npz").unlink()
        manifest = json.loads((tmp_path / "s" / "snapshot.json").read_text())
        del manifest["files"]["model.trainer.npz"]
        (tmp_path / "s" / "snapshot.json").write_text(json.dumps(manifest))
    history = attempt(job)
    assert history.window()["loss"].tolist() == pytest.approx([*map(job.loss_of, range(5, 10))])
    assert history.window("report").steps.tolist() == [6, 9]
