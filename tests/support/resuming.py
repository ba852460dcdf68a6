"""What the controls of every built-in adapter do besides the contract."""

import errno
import json
import math
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import stepsignal as ss
from helpers import contents
from stepsignal.actions import save, saving
from stepsignal.storage.remote import scratch
from stepsignal.testing import Job
from stepsignal.testing.stopping_contract import ending_by_sigterm


def losses_with_momentum(job, steps, restores=()):
    """Return the losses of so many steps. ``restores`` pairs a step with the step it goes back to.

    Only the weight goes back, and the velocity stays.
    """
    weights, velocity, losses = [1.0], 0.0, []
    for step in range(1, steps + 1):
        weight, x = weights[dict(restores).get(step - 1, -1)], job.batch_of(step)
        losses.append((weight * x) ** 2)
        velocity = job.momentum * velocity + 2 * weight * x**2
        weights.append(weight - job.lr * velocity)
    return pytest.approx(losses, rel=1e-4)


def fill_the_disk_after(patch, module, name, call):
    """Have one call of a function, counted from 1, do its work and then find the disk full.

    Return a list that gets an item for each call.
    """
    function, calls = getattr(module, name), []

    def failing(*arguments):
        result = function(*arguments)
        calls.append(name)
        if len(calls) == call:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return result

    patch.setattr(module, name, failing)
    return calls


class Resuming:
    """Goes beside `AdapterContract`, whose ``train`` it uses."""

    #: False where the framework's own position is in examples, or unknown.
    counts_batches = True

    def cut_and_resume(self, folder, second, *callbacks):
        """Save at step 4 and fail, then go on with the job ``second``."""
        histories = ss.History(), ss.History()
        trackers = [
            ss.Tracker(
                [one, ss.Resume(folder / "s"), ss.Snapshot(folder / "s", ss.At(4)), *callbacks]
            )
            for one in histories
        ]
        with pytest.raises(FloatingPointError):
            self.train(trackers[0], Job(folder / "1", epochs=3, fail_at=6))
        self.train(trackers[1], replace(second, folder=folder / "2"))
        assert trackers[0].run_id == trackers[1].run_id
        return [history.window() for history in histories]

    def test_nan_weights_behind_a_finite_loss_are_not_saved(self, tmp_path):
        poison = ss.when(ss.At(2))(lambda tracker: tracker.controls.scale("lr", math.nan))
        snapshot = ss.Snapshot(tmp_path / "s" / "{step}", ss.At(1) | ss.AtEnd(), keep=1)
        tracker = ss.Tracker([poison, snapshot, ss.StopWhen(ss.At(3))])
        with pytest.raises(RuntimeError, match="3 is not saved, because .* holds nan"):
            self.train(tracker, Job(tmp_path))
        assert math.isfinite(tracker.latest["loss"])
        assert os.listdir(tmp_path / "s") == ["1"]

    def test_pythons_and_numpys_generators_and_the_loops_state_go_on(self, tmp_path):
        @ss.when(ss.Every(1))
        def draw(tracker):
            tracker.state["draws"] = tracker.state.get("draws", 0) + 1
            tracker.add(python=random.random(), numpy=np.random.rand(), **tracker.state)

        first, second = self.cut_and_resume(tmp_path, Job(None, epochs=3), draw)
        assert second["draws"].tolist() == [5, 6, 7, 8, 9]
        assert [second[name][0] for name in ("python", "numpy")] == [
            first[name][4] for name in ("python", "numpy")
        ]

    def start(self, folder, name, job, *more, **options):
        """Train with `defaults` in ``folder / name``, and return the losses of this start."""
        history, own_files = ss.History(), tempfile.mkdtemp(dir=folder)
        tracker = ss.Tracker([*ss.defaults(folder / name, **options), history, *more])
        self.train(tracker, replace(job, folder=Path(own_files)))
        return history.window()["loss"].tolist()

    def test_a_changed_rate_is_refused_or_taken_with_its_decay(self, tmp_path):
        job, slower = Job(None, epochs=1), Job(None, epochs=2, lr=0.015625)
        self.start(tmp_path, "run", job, ss.Decay("lr", 0.5, ss.At(3)))
        before = contents(tmp_path / "run")
        with pytest.raises(ValueError, match=r'(?s)lr. was 0.0625, and is now 0.015625.*=\["lr"\]'):
            self.start(tmp_path, "run", slower, ss.Decay("lr", 0.5, ss.At(3)))
        assert contents(tmp_path / "run") == before
        decay = ss.Decay("lr", 0.5, ss.At(3))
        losses = self.start(tmp_path, "run", slower, decay, accept_changes=["lr"])
        assert losses == pytest.approx([job.loss_of(n, 3, 0.125) for n in (4, 5, 6)], rel=1e-4)

    def test_a_branch_has_the_parents_weights_and_the_scripts_decays(self, tmp_path):
        """It begins inside an epoch, is cut off, and then resumes without its parent."""
        job, longer = Job(None, epochs=1), Job(None, epochs=2)
        self.start(tmp_path, "parent", job, ss.Decay("lr", 0.5, ss.At(2)), snapshot=ss.At(2))
        parent = tmp_path / "parent"

        def start(job):
            decay = ss.Decay("lr", 0.5, ss.At([1, 2]))
            self.start(tmp_path, "branch", job, decay, start_from=parent)

        with pytest.raises(FloatingPointError):
            start(replace(longer, fail_at=3))
        shutil.rmtree(parent)
        start(longer)
        losses = ss.read_run(tmp_path / "branch/run.jsonl")["loss"].tolist()
        assert losses == pytest.approx([job.loss_of(n, 2, 0.25) for n in (3, 4, 5, 6)], rel=1e-4)

    def test_a_run_at_a_url_outlives_its_machine(self, tmp_path, monkeypatch):
        url, machine = f"memory://{uuid.uuid4().hex}", tmp_path / "machine"
        job = Job(machine, epochs=3, validation=(1.0,), momentum=0.25)
        monkeypatch.chdir(tmp_path)

        def start(fail_at):
            # The loss falls, so with the mode "max" the score of step 3 stays the best.
            callbacks = ss.defaults(url, snapshot=ss.At(4), best="eval/loss", mode="max")
            callbacks.append(ss.RestoreWeights(f"{url}/best", ss.At(7)))
            machine.mkdir()
            try:
                self.train(ss.Tracker(callbacks), replace(job, fail_at=fail_at))
            finally:
                for folder in (machine, *Path(scratch.path_of("")).glob("*-*")):
                    shutil.rmtree(folder, ignore_errors=True)

        with pytest.raises(FloatingPointError):
            start(fail_at=6)
        start(fail_at=7)  # a start from the beginning would get that far
        losses = ss.read_run(f"{url}/run.jsonl")["loss"].tolist()
        assert losses == losses_with_momentum(job, 9, restores=[(7, 3)])
        assert not os.listdir(tmp_path), "the URL was taken for a local path"

    def test_a_write_that_has_filled_the_disk_is_repeated_exactly(self, tmp_path, monkeypatch):
        def start(**changes):
            trigger = ss.At([1, 2, 4]) | ss.AtEnd()
            return self.start(tmp_path, "run", replace(job, **changes), snapshot=trigger)

        job = Job(None, epochs=2, momentum=0.25)
        with monkeypatch.context() as patch, pytest.raises(FloatingPointError):
            in_background = fill_the_disk_after(patch, save, "sync_and_fingerprint", call=3)
            start(fail_at=6)
        with monkeypatch.context() as patch:
            in_loop = fill_the_disk_after(patch, saving, "capture", call=1)
            resumed = start()
        resumed += start(epochs=3)
        assert (len(in_background), len(in_loop), len(resumed)) == (4, 2, 5)
        losses = ss.read_run(tmp_path / "run/run.jsonl")["loss"].tolist()
        assert losses == losses_with_momentum(job, 9)

    def test_a_tracker_that_has_learned_from_one_model_refuses_another(self, tmp_path):
        tracker = ss.Tracker([ss.StopWhen(ss.Stalled("eval/loss", 9))])
        self.train(tracker, Job(tmp_path / "1", epochs=1, validation=(1.0,)))
        with pytest.raises(ValueError, match="already trained another model.*new Tracker"):
            self.train(tracker, Job(tmp_path / "2", epochs=1, validation=(1.0,), fail_at=1))

    def test_forked_loader_workers_live_until_the_run_is_saved(self, tmp_path):
        """The loop may be waiting for a batch when the signal comes."""
        if not self.has_loader_workers:
            pytest.skip("it has no loader workers")
        others, alive = set(multiprocessing.active_children()), []

        @ss.when(ss.At(6))
        def signal_all(tracker):
            time.sleep(0.5)  # one worker may have served six batches while another is starting
            workers = set(multiprocessing.active_children()) - others
            for pid in (*(worker.pid for worker in workers), os.getpid()):
                os.kill(pid, signal.SIGTERM)
            time.sleep(0.8)
            alive.extend(worker.is_alive() for worker in workers)

        job = Job(tmp_path, batches=(1.0,) * 40, workers=2)
        with ending_by_sigterm():
            self.train(ss.Tracker([signal_all, *ss.defaults(tmp_path)]), job)
        assert set(alive) == {True}

    def test_other_data_starts_the_epoch_again(self, tmp_path):
        if not self.counts_batches:
            pytest.skip("its position is not a number of batches")
        longer = Job(None, epochs=3, batches=(1.0, 0.5, 1.5, 0.25))
        with pytest.warns(UserWarning, match="had 3 batches, and now has 4.*starts again"):
            _, second = self.cut_and_resume(tmp_path, longer)
        assert second.epochs.tolist() == [1] * 4 + [2] * 4
        assert second["loss"][0] == pytest.approx(Job(None).weight_after(4) ** 2, rel=1e-4)

    def test_a_second_start_moves_the_first_ones_best_aside(self, tmp_path):
        def start(epochs):
            tracker = ss.Tracker([ss.Snapshot(tmp_path / "best", ss.Improved("eval/loss"))])
            self.train(tracker, Job(tmp_path / str(epochs), epochs, validation=(1.0,)))

        start(2)
        with pytest.warns(UserWarning, match="another run's snapshot.*best.kept-1"):
            start(1)
        manifests = (tmp_path / name / "snapshot.json" for name in ("best", "best.kept-1"))
        assert [json.loads(one.read_text())["tracker"]["step"] for one in manifests] == [3, 6]
