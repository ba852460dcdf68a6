"""An evaluation is reported once all extensions have run, and no snapshot before that loses it."""

import math
import shutil

import chainer
import numpy as np
import pytest
from chainer.training import extensions

import stepsignal as ss
from chainer_model import RELEASED, released_recipe, run, trainer_for
from stepsignal.adapters.chainer import TrackerExtension
from stepsignal.testing import Job


def swapping(folder, **options):
    return Job(folder, validation=(1.0,), recipe="swapped weights", **options)


def saved_weight(folder):
    return np.load(folder / "model.npz")["updater/model:main/weight"].item()


def test_a_snapshot_that_release_0_2_took_before_the_later_extensions_resumes_exactly(tmp_path):
    shutil.copytree(RELEASED, tmp_path / "cut" / "s")
    assert np.load(RELEASED / "model.npz")["stepsignal/mid_iteration"]
    whole = released_recipe(tmp_path / "whole")
    assert (len(whole), released_recipe(tmp_path / "cut")) == (9, whole[6:])


@pytest.mark.parametrize("adapter_first", [False, True])
def test_a_rollback_to_a_best_snapshot_trains_on_from_the_trained_weights(adapter_first, tmp_path):
    job, best = swapping(tmp_path, adapter_first=adapter_first), tmp_path / "best"
    trainer = trainer_for(job, stop=(5, "iteration"))
    weight = trainer.updater.get_optimizer("main").target.weight
    ruin = ss.when(ss.At(4))(lambda _: weight.array.fill(math.nan))
    actions = ss.Snapshot(best, ss.Improved("eval/loss")), ss.Rollback(best, ss.Spike())
    run(trainer, ruin, *actions, flush_every=1)
    assert weight.item() == pytest.approx(job.weight_after(3))
    assert saved_weight(best) == pytest.approx((job.weight_after(3) + 1) / 2)


def test_chainers_own_snapshot_keeps_the_evaluation_and_the_end_of_its_epoch(tmp_path):
    def train(folder, epochs, load=None):
        trainer, history, ended = trainer_for(swapping(folder, epochs=epochs)), ss.History(), []
        trainer.extend(extensions.snapshot())
        note = ss.when((1, "epoch"))(lambda tracker: ended.append(tracker.step))
        best = ss.Snapshot(folder / "best", ss.Improved("eval/loss", mode="max"))
        callbacks = history, ss.JsonLines(folder / "run"), note, best
        trainer.extend(TrackerExtension(ss.Tracker(callbacks)))
        if load is not None:
            chainer.serializers.load_npz(str(load), trainer)
        trainer.run()
        reports, batches = (ss.read_run(folder / "run", phase) for phase in ("report", "eval"))
        return ended, [*reports["eval/loss"]], [*batches["loss"]], saved_weight(folder / "best")

    whole = train(tmp_path / "whole", 2)
    assert whole[3] == pytest.approx((Job(None).weight_after(3) + 1) / 2)
    assert train(tmp_path / "moved", 2, tmp_path / "whole" / "snapshot_iter_3") == whole
    assert train(tmp_path / "whole", 2, tmp_path / "whole" / "snapshot_iter_3") == whole


def test_an_iteration_that_fails_before_the_swap_back_is_reported_and_not_saved(tmp_path):
    trainer, history = trainer_for(swapping(tmp_path, adapter_first=True)), ss.History()
    trainer.extend(lambda _: 1 / 0, "fails", (1, "epoch"), priority=-100)
    with pytest.raises(ZeroDivisionError):
        run(trainer, history, ss.Snapshot(tmp_path / "best", ss.Improved("eval/loss")))
    assert history.window("report").steps.tolist() == [3]
    assert not (tmp_path / "best").exists()
