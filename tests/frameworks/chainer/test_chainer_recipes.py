"""Updaters, evaluators and extensions of the user's own."""

import copy
import pickle
import warnings
from dataclasses import replace

import chainer
import numpy as np
import pytest
from chainer.training import extensions, triggers

import stepsignal as ss
from chainer_model import (
    Accumulating,
    Scale,
    TwoPasses,
    Updater,
    iterator,
    needs_chainer_7,
    run,
    trainer_for,
)
from stepsignal.adapters.chainer import TrackerExtension
from stepsignal.testing import Job


def resuming(folder, trigger):
    return ss.JsonLines(folder / "run"), ss.Resume(folder / "s"), ss.Snapshot(folder / "s", trigger)


def model_of(trainer):
    return trainer.updater.get_optimizer("main").target


def losses_of(job, steps):
    return pytest.approx([job.loss_of(step) for step in steps], rel=1e-4)


class SeveralBatchesInOneCall(Accumulating):
    def update(self):
        super().update()
        super().update()


class CountsEachBatch(Accumulating):
    def update(self):
        iteration = self.iteration
        super().update()
        self.iteration = iteration + 1


@pytest.mark.parametrize("kind", [Accumulating, SeveralBatchesInOneCall])
@pytest.mark.parametrize(("rule", "combine"), [(None, np.mean), ("max", np.max)])
def test_micro_batches_make_one_row(kind, rule, combine, tmp_path):
    job, totals = Job(tmp_path, epochs=3, recipe="accumulation"), []
    note = ss.when(ss.Every(1))(lambda tracker: totals.append(tracker.total_steps))
    window = run(trainer_for(job, kind=kind), note, reduce=rule and {"x": rule}).window()
    assert window["loss"].tolist() == losses_of(job, range(1, 10))
    assert window["x"][:3] == pytest.approx(combine(np.reshape(job.micro_batches, (3, 2)), 1))
    assert totals == [None] * 3 + [9] * 6  # known once an epoch has shown its steps


def test_a_batch_that_the_updater_discards_is_in_no_step(tmp_path):
    class Skips(Updater):
        def update(self):
            optimizer = self.get_optimizer("main")
            loss = optimizer.target(self.next_batch())
            if np.isfinite(loss.array):
                optimizer.update(lambda: loss)
                self.iteration += 1
            else:
                tracker.discard()

    trainer = trainer_for(Job(tmp_path, batches=(1.0, np.inf, 1.5)), kind=Skips)
    history = ss.History()
    tracker = ss.Tracker([history])
    trainer.extend(TrackerExtension(tracker))
    trainer.run()
    without = Job(tmp_path, batches=(1.0, 1.5))
    assert history.window()["loss"].tolist() == losses_of(without, range(1, 5))


def test_a_trigger_that_would_skip_micro_batches_is_refused(tmp_path):
    trainer = trainer_for(Job(tmp_path, recipe="accumulation"))
    trainer.extend(TrackerExtension(ss.Tracker()), trigger=(1, "iteration"))
    with pytest.raises(ValueError, match="without a trigger"):
        trainer.run()


@pytest.mark.parametrize("kind", [Accumulating, CountsEachBatch])
def test_a_snapshot_waits_for_gradients_that_cross_an_epoch(kind, tmp_path):
    def train(folder, fail_at=None):
        trainer = trainer_for(Job(folder, 4, momentum=0.5, fail_at=fail_at), kind=kind)
        run(trainer, *resuming(folder, (1, "epoch")))
        return [model_of(trainer).weight.item(), *ss.read_run(folder / "run")["loss"]]

    with pytest.raises(FloatingPointError):
        train(tmp_path / "cut", fail_at=3)
    assert train(tmp_path / "cut", fail_at=5) == train(tmp_path / "whole")


def test_an_updater_that_never_calls_its_optimizer_is_saved_all_the_same(tmp_path):
    class ByHand(Updater):
        def update_core(self):
            self.get_optimizer("main").target(self.next_batch())

    trainer = trainer_for(Job(tmp_path, epochs=40), kind=ByHand)
    run(trainer, ss.Snapshot(tmp_path / "s.{step}", ss.At(110)))
    assert [path.name for path in tmp_path.glob("s.*")] == ["s.110"]


def test_a_finished_run_with_accumulation_trains_no_further(tmp_path):
    job = Job(tmp_path, recipe="accumulation")
    run(trainer_for(job), *resuming(tmp_path, ss.AtEnd()))
    assert not run(trainer_for(job), *resuming(tmp_path, ss.AtEnd())).window()


def test_a_second_pass_in_its_own_scope_is_not_the_steps_loss(tmp_path):
    class Scoped(TwoPasses):
        def second_pass(self, model, x):
            with chainer.report_scope({}):
                model(x)

    job = Job(tmp_path)
    assert run(trainer_for(job, kind=Scoped)).window()["loss"].tolist() == losses_of(
        job, range(1, 7)
    )


def test_a_decay_reaches_optimizers_that_name_their_rates_apart(tmp_path):
    trainer = trainer_for(Job(tmp_path, recipe="two optimizers"))
    first, second = trainer.updater.get_all_optimizers().values()
    adam = trainer.updater._optimizers["second"] = chainer.optimizers.Adam(1).setup(second.target)
    history = run(trainer, ss.Decay("lr", 0.5, ss.At(1)))
    assert (first.lr, adam.alpha) == (0.0625 / 2, 0.5)
    assert history.window().names == ("first/loss", "second/loss", "loss")


def test_an_updater_that_goes_back_is_refused(tmp_path):
    trainer = trainer_for(Job(tmp_path))
    trainer.extend(lambda t: setattr(t.updater, "iteration", 1), "back", (3, "iteration"))
    with pytest.raises(RuntimeError, match="went back from iteration 2 to 1"):
        run(trainer)


def test_the_model_can_be_copied_during_training_and_no_patch_stays(tmp_path):
    trainer = trainer_for(Job(tmp_path, validation=(1.0,)))
    trainer.extend(lambda t: pickle.dumps(copy.deepcopy(model_of(t))), "pickles")
    controls = ss.Controls(save=print, load=print)
    run(trainer, controls=controls)
    assert (controls.save, controls.load) == (print, print)
    assert "report" not in vars(trainer.reporter)
    assert "evaluate" not in vars(trainer.get_extension("validation"))


# Evaluators


class OwnEvaluator(extensions.Evaluator):
    def evaluate(self):
        summary, model = chainer.DictSummary(), self.get_target("main")
        for x in (1.0, 2.0):
            observation = {}
            with chainer.report_scope(observation):
                self.tracker.add(x=x)
                model(np.float32([x]))
                chainer.report({"weighted": (x, 3), "picture": np.ones((2, 2))}, model)
            summary.add(observation)
        return {**summary.compute_mean(), f"{self.name}/main/errors": 7}


def test_an_evaluator_of_ones_own_has_a_row_for_each_batch(tmp_path):
    job, history = Job(tmp_path, epochs=1, validation=(3.0,)), ss.History()
    trainer = trainer_for(job)
    own = OwnEvaluator(iterator([0], repeat=False), model_of(trainer))
    own.tracker = ss.Tracker([history])
    trainer.extend(own, "test")
    trainer.extend(TrackerExtension(own.tracker))
    trainer.run()
    unit = job.weight_after(3) ** 2
    rows = [
        {k: row[k] for k in row.keys() - {"time", "epoch", "phase"}}
        for row in history.window("eval").rows()
    ]
    assert rows == [
        pytest.approx({"step": 3, "loss": 9 * unit}),
        pytest.approx({"step": 3, "test/loss": unit, "test/weighted": 1, "x": 1}),
        pytest.approx({"step": 3, "test/loss": 4 * unit, "test/weighted": 2, "x": 2}),
    ]
    assert history.window().names == ("loss",)
    latest = own.tracker.latest
    assert (latest["eval/loss"], latest["eval/test/errors"]) == pytest.approx((9 * unit, 7))


def test_an_evaluator_that_fails_loses_no_row(tmp_path):
    trainer, history = trainer_for(Job(tmp_path)), ss.History()
    model = model_of(trainer)
    data = iterator([1, 2, 0], repeat=False)
    trainer.extend(extensions.Evaluator(data, model, eval_func=lambda x: (1 / x.item(), model(x))))
    trainer.extend(TrackerExtension(ss.Tracker([history])))
    with pytest.raises(ZeroDivisionError):
        trainer.run()
    assert (len(history.window()), len(history.window("eval"))) == (3, 2)


@needs_chainer_7
def test_an_evaluation_before_training_is_reported_once(tmp_path):
    def train(fail_at):
        trainer = trainer_for(Job(tmp_path, fail_at=fail_at))
        evaluator = extensions.Evaluator(iterator([2], repeat=False), model_of(trainer))
        trainer.extend(evaluator, call_before_training=True)
        run(trainer, *resuming(tmp_path, ss.At(4)))

    with pytest.raises(FloatingPointError):
        train(6)
    train(None)
    expected = [4 * Job(tmp_path).weight_after(step) ** 2 for step in (0, 3, 6)]
    for phase, name in (("report", "eval/loss"), ("eval", "loss")):
        window = ss.read_run(tmp_path / "run", phase)
        assert (window.steps.tolist(), window[name]) == ([0, 3, 6], pytest.approx(expected))


@pytest.mark.parametrize("adapter_first", [False, True])
def test_a_best_snapshot_of_swapped_weights_resumes_with_the_trained_ones(adapter_first, tmp_path):
    job = Job(tmp_path, validation=(1.0,), recipe="swapped weights", adapter_first=adapter_first)
    with pytest.raises(FloatingPointError):
        run(trainer_for(replace(job, fail_at=5)), *resuming(tmp_path, ss.Improved("eval/loss")))
    best = Scale(job)
    chainer.serializers.load_npz(str(tmp_path / "s/model.npz"), best, "updater/model:main/")
    assert best.weight.item() == pytest.approx((job.weight_after(3) + 1) / 2)
    history = run(trainer_for(job), *resuming(tmp_path, ss.Improved("eval/loss")))
    assert history.window()["loss"].tolist() == losses_of(job, (4, 5, 6))


# The trainer's own extensions, after a resume


@pytest.mark.parametrize("trigger", [(1, "epoch"), ss.Improved("eval/loss")], ids=str)
def test_later_extensions_fire_as_in_an_uninterrupted_run(trigger, tmp_path):
    def train(folder, fail_at=None):
        trainer = trainer_for(Job(folder, validation=(1.0,), fail_at=fail_at))
        best = triggers.MinValueTrigger("validation/main/loss")
        for name, when in (
            ("ep.{.updater.epoch}", (1, "epoch")),
            ("best.{.updater.iteration}", best),
        ):
            trainer.extend(extensions.snapshot_object(model_of(trainer), name), trigger=when)
        run(trainer, *resuming(folder, copy.deepcopy(trigger)))
        return {path.name: np.load(path)["weight"].item() for path in folder.glob("*.[0-9]")}

    with pytest.raises(FloatingPointError):
        train(tmp_path / "cut", fail_at=5)
    whole = train(tmp_path / "whole")
    assert sorted(whole) == ["best.3", "best.6", "ep.1", "ep.2"]
    assert train(tmp_path / "cut", fail_at=4) == whole


@pytest.mark.parametrize("saved_at", [6, 7])
def test_chainers_early_stopping_keeps_its_patience(saved_at, tmp_path):
    def train(fail_at):
        stop = triggers.EarlyStoppingTrigger((1, "epoch"), "validation/main/loss", 2, "max")
        trainer = trainer_for(Job(tmp_path, validation=(1.0,), fail_at=fail_at), stop=stop)
        return run(trainer, *resuming(tmp_path, ss.At(saved_at)))

    with pytest.raises(FloatingPointError):
        train(9)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "validation/main/loss is not in observation")
        assert train(None).window().steps[-1] == 9


def test_extensions_may_be_added_for_the_second_start(tmp_path):
    job = Job(tmp_path, fail_at=6)
    with pytest.raises(FloatingPointError):
        run(trainer_for(job), *resuming(tmp_path, ss.At(4)))
    trainer, log = trainer_for(Job(tmp_path, validation=(1.0,))), extensions.LogReport()
    trainer.extend(log)
    assert run(trainer, *resuming(tmp_path, ss.At(4))).window("report").steps.tolist() == [6]
    assert log.log[-1]["iteration"] == 6


def test_data_that_serializes_nothing_goes_on_all_the_same(tmp_path):
    def train(steps):
        trainer = trainer_for(Job(tmp_path), stop=(steps, "iteration"))
        trainer.updater.get_iterator("main").serialize = lambda serializer: None
        return run(trainer, *resuming(tmp_path, ss.AtEnd())).window()

    train(4)
    rows = train(7)
    assert rows["loss"].tolist() == losses_of(Job(tmp_path), (5, 6, 7))
    assert rows.epochs.tolist() == [1, 1, 2]
