import copy

import chainer
import numpy as np
import pytest
from chainer.training import extensions

import stepsignal as ss
from chainer_model import iterator, needs_chainer_7, trainer_for
from helpers import Stages, check_demo, check_page
from public_api import check_api
from released import SAMPLES, ReleasedSample, run_with_defaults
from resuming import Resuming
from stepsignal.adapters.chainer import TrackerExtension
from stepsignal.testing import RECIPES, AdapterContract, Job


class TestChainer(AdapterContract, ReleasedSample, Resuming):
    sample = "chainer"
    counts_batches = False
    has_loader_workers = True
    recipes, monitors = RECIPES, ("OptimizerSettings", "GradientNorms")
    refuses = {
        "own schedule": "StepShift would overwrite 'lr'",
        "two passes": "main/loss is reported more than once",
    }

    def test_a_snapshot_of_release_0_2_from_the_middle_of_an_iteration_does_too(self, tmp_path):
        def run(*arguments, **options):
            score = ss.Improved("eval/loss", mode="max")
            return run_with_defaults(*arguments, **options, snapshot=score)

        with np.load(SAMPLES / "0.2/chainer-mid-iteration/snapshots/3/model.npz") as saved:
            assert saved["stepsignal/mid_iteration"]
        self.check_sample("0.2/chainer-mid-iteration", run, tmp_path, steps_left=9)

    def test_the_arguments_are_the_config(self, tmp_path):
        tracker = ss.Tracker()
        self.train(tracker, Job(folder=tmp_path, lr=0.1))
        assert tracker.config == {
            "main": {"optimizer": "MomentumSGD", "lr": 0.1, "momentum": 0},
            "batch_size": 1,
        }

    def train(self, tracker, job):
        trainer = trainer_for(job)
        if job.epochs_done:
            chainer.serializers.load_npz(str(job.folder / "updater.npz"), trainer.updater)
            trainer.stop_trigger = chainer.training.get_trigger((job.epochs * 3, "iteration"))
        trainer.extend(TrackerExtension(tracker))
        trainer.run()
        if not job.workers:  # their iterator cannot be saved once it has been finalized
            chainer.serializers.save_npz(str(job.folder / "updater.npz"), trainer.updater)
        return trainer

    def evaluate_after(self, tracker, trainer, batches, phase):
        model = trainer.updater.get_optimizer("main").target
        evaluator = chainer.training.extensions.Evaluator(iterator(batches, repeat=False), model)
        with tracker.run(phase):
            tracker.report({"eval/loss": evaluator()["main/loss"]})


class CountsSteps(ss.Callback):
    count = 0

    def on_step_end(self, tracker):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def tracked(trainer, *callbacks):
    history = ss.History()
    tracker = ss.Tracker([history, *callbacks], flush_every=100)
    trainer.extend(TrackerExtension(tracker))
    return tracker, history


def test_it_agrees_with_log_report_and_sits_beside_the_progress_bar(tmp_path):
    trainer = trainer_for(Job(tmp_path, validation=(2.0, 1.0)))
    log, stop_trigger = extensions.LogReport(), trainer.stop_trigger
    trainer.extend(log)
    trainer.extend(extensions.observe_lr(), trigger=(1, "iteration"))
    trainer.extend(extensions.ProgressBar(update_interval=1))
    tracker, history = tracked(trainer)
    trainer.run()
    means = history.window()["loss"].reshape(2, 3).mean(axis=1)
    assert means.tolist() == pytest.approx([entry["main/loss"] for entry in log.log])
    reported = history.window("report")["eval/loss"].tolist()
    assert reported == [entry["validation/main/loss"] for entry in log.log]
    assert history.window().names == ("loss", "lr")
    assert (tracker.native, trainer.stop_trigger) == (trainer, stop_trigger)


@pytest.mark.parametrize(
    ("stop", "total"),
    [((3, "epoch"), 8), ((8, "iteration"), 8), (lambda t: t.updater.epoch == 3, None)],
)
def test_an_epoch_ends_on_the_batch_that_crosses_it(stop, total, tmp_path):
    trainer = trainer_for(Job(tmp_path, batches=(1.0,) * 10), batch_size=4, stop=stop)
    tracker, history = tracked(trainer)
    trainer.run()
    assert history.window().epochs.tolist() == [0, 0, 0, 1, 1, 2, 2, 2]
    assert (tracker.epoch, tracker.total_steps) == (3, total)


def test_a_second_evaluator_keeps_its_name_and_odd_observations_do_no_harm(tmp_path):
    trainer = trainer_for(Job(tmp_path, epochs=1, validation=(1.0,)))
    model = trainer.updater.get_optimizer("main").target
    trainer.extend(extensions.Evaluator(iterator([2.0], repeat=False), model), name="test")
    trainer.extend(
        lambda trainer: chainer.report({"time": 1, "odd": {1}, "none": None}), name="odd"
    )
    _, history = tracked(trainer)
    with pytest.warns(UserWarning, match="'odd'.*left out") as caught:
        trainer.run()
    assert len(caught) == 1
    assert history.window().names == ("loss", "logged/time")
    assert history.window("report").names == ("eval/loss", "eval/test/loss")


@pytest.mark.parametrize("load", ["by hand", pytest.param("autoload", marks=needs_chainer_7)])
@pytest.mark.parametrize("made_with_extension", [True, False])
def test_state_travels_in_chainers_snapshots(load, made_with_extension, tmp_path):
    first = trainer_for(Job(tmp_path), stop=(4, "iteration"))
    first.extend(extensions.snapshot(), trigger=(4, "iteration"))
    if made_with_extension:
        tracked(first, CountsSteps())
    first.run()

    job, counter = Job(tmp_path), CountsSteps()
    second = trainer_for(job, stop=(6, "iteration"))
    options = {"autoload": True} if load == "autoload" else {}
    second.extend(extensions.snapshot(**options), trigger=(4, "iteration"))
    _, history = tracked(second, counter)
    if load == "by hand":
        chainer.serializers.load_npz(str(tmp_path / "snapshot_iter_4"), second)
    second.run()
    assert history.window().steps.tolist() == [5, 6]
    assert history.window()["loss"].tolist() == pytest.approx([job.loss_of(5), job.loss_of(6)])
    assert counter.count == (6 if made_with_extension else 2)


@pytest.mark.parametrize("fault", ["ctrl-c", "finalize"])
def test_other_ways_of_ending_lose_no_row(fault, tmp_path):
    class Faulty(chainer.training.Extension):
        def __call__(self, trainer):
            if fault == "ctrl-c" and trainer.updater.iteration == 6:
                raise KeyboardInterrupt

        def finalize(self):
            if fault == "finalize":
                raise OSError

    trainer, stages = trainer_for(Job(tmp_path)), Stages()
    trainer.extend(Faulty())
    _, history = tracked(trainer, stages)
    with pytest.raises((KeyboardInterrupt, OSError)):
        trainer.run()
    assert history.window().steps.tolist() == [1, 2, 3, 4, 5, 6]
    assert stages.seen[-1] == "exit"


def test_a_trigger_that_would_skip_iterations_is_refused(tmp_path):
    trainer = trainer_for(Job(tmp_path))
    trainer.extend(TrackerExtension(ss.Tracker()), trigger=(1, "epoch"))
    with pytest.raises(ValueError, match="missed iteration 1"):
        trainer.run()


def test_variables_are_values():
    history, variable = ss.History(), chainer.Variable(np.ones(2, np.float32))
    with ss.Tracker([history]) as tracker:
        tracker.record(x=variable)
        variable.array += 1
        with pytest.raises(TypeError, match="'x'.*no array"):
            tracker.record(x=chainer.Parameter())
    assert history.window()["x"].tolist() == [[1, 1]]


def test_the_demo_learns(tmp_path):
    check_demo("chainer", tmp_path)


def test_the_examples_in_the_manual_run(tmp_path):
    check_page("docs/mindspore-chainer-jax.md", tmp_path, "Chainer", chainer=10)


def test_a_curriculum_feeds_each_step_its_own_batch(tmp_path):
    batches = ss.Curriculum(range(9), lambda x, step: x == step, batch_size=2, steps=range(9))
    trainer = trainer_for(Job(tmp_path, epochs=1, lr=0.0))
    trainer.updater._iterators["main"] = chainer.iterators.SerialIterator(batches, 1, shuffle=False)
    trainer.updater.converter = lambda batch, device: np.array(batch[0], np.float32)
    _, history = tracked(trainer)
    trainer.run()
    assert history.window()["loss"].tolist() == [step**2 for step in range(9)]


def test_the_public_signatures_stand():
    check_api("stepsignal.adapters.chainer")


def test_an_unused_callback_can_be_copied(tmp_path):
    original, job = TrackerExtension(ss.Tracker()), Job(tmp_path)
    callback = copy.deepcopy(original)
    trainer = trainer_for(job)
    trainer.extend(callback)
    trainer.run()
    assert (callback.tracker.step, original.tracker.step) == (6, 0)


def test_a_snapshot_comes_after_later_extensions(tmp_path):
    trainer, job = trainer_for(Job(tmp_path)), Job(tmp_path)
    trainer.extend(extensions.ExponentialShift("lr", 0.5), priority=-200)
    tracked(trainer, ss.Snapshot(tmp_path / "s", ss.At(2)))
    trainer.run()
    assert np.load(tmp_path / "s" / "model.npz")["stepsignal/settings/main/lr"] == job.lr / 4


def test_what_the_model_adds_in_an_evaluation_joins_no_step(tmp_path):
    class Adds(chainer.LinkHook):
        def forward_preprocess(self, call):
            tracker.add(x=call.args[0].sum())

    trainer, history = trainer_for(Job(tmp_path, validation=(100.0,))), ss.History()
    tracker = ss.Tracker([history], reduce={"x": "sum"})
    trainer.extend(TrackerExtension(tracker))
    with Adds():
        trainer.run()
    assert history.window()["x"].tolist() == [1, 0.5, 1.5] * 2
    assert history.window("eval")["x"].tolist() == [100] * 2


def test_a_dynamic_loss_scale_is_resumed(tmp_path):
    def final_scale():
        trainer, path = trainer_for(Job(tmp_path)), tmp_path / "s"
        optimizer = trainer.updater.get_optimizer("main")
        optimizer.loss_scaling(interval=3)
        tracker = ss.Tracker([ss.Resume(path), ss.Snapshot(path, ss.At(4))])
        trainer.extend(TrackerExtension(tracker))
        trainer.run()
        return optimizer._loss_scale

    assert final_scale() == final_scale() == 2**6  # it doubles at each step until an overflow
