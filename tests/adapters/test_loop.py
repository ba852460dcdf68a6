"""`TrainerLoop`, the point of rest, and what a trainer adds to snapshots."""

import json
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest

import stepsignal as ss
from stepsignal.adapters import Adapter, TrainerLoop
from stepsignal.adapters.scored import ScoredWeights
from stepsignal.core.progress import Progress
from stepsignal.layers.protocols import Branches, TrainerState


class Model(ss.Controls):
    def __init__(self):
        self.weight = np.zeros(1)

    def scale(self, name, factor):
        pass

    def save(self, path):
        Path(path).write_text(json.dumps(self.weight.item()))

    def load(self, path):
        self.weight[:] = json.loads(Path(path).read_text())

    load_weights = roll_back = load


class Counter(TrainerState):
    def __init__(self):
        self.count, self.restores = 0, []

    @contextmanager
    def saving(self, path):
        yield
        Path(f"{path}.count").write_text(str(self.count))

    def restore(self, operation, path):
        self.restores.append((operation, int(Path(f"{path}.count").read_text())))

    def check_decay(self, name):
        if name == "eps":
            raise ValueError("the trainer sets eps")


@contextmanager
def training(tracker, model=None, *states):
    with Adapter(tracker) as adapter:
        adapter.begin_training(None, controls=model, trainer_states=states)
        yield adapter, TrainerLoop(adapter)


def step(loop, model, loss=1.0):
    """Add 1 to the weight, and record the step while 100 is swapped in."""
    loop.begin_batch()
    trained = model.weight + 1
    model.weight[:] = 100
    loop.end_batch({"loss": loss})
    model.weight[:] = trained


def test_micro_batches_are_averaged_into_their_step_and_make_no_safe_point():
    history, safe = ss.History(), []
    tracker = ss.Tracker([history])
    with training(tracker) as (_, loop):
        for loss, steps in [(1.0, 0), (3.0, 1), (5.0, 1), (7.0, 2)]:
            loop.begin_batch()
            tracker.at_safe_point(lambda loss=loss: safe.append((loss, tracker.step)))
            loop.end_batch({"loss": loss, "double": 2 * loss}, steps)
            loop.at_rest()
    window = history.window()
    assert window.steps.tolist() == [1, 2, 4]
    assert (window["loss"].tolist(), window["double"].tolist()) == ([2, 5, 7], [4, 10, 14])
    assert safe == [(1, 1), (3, 1), (5, 2), (7, 4)]


def test_a_value_that_cannot_be_recorded_is_left_out():
    history = ss.History()
    with training(ss.Tracker([history])) as (_, loop), pytest.warns(UserWarning, match="left out"):
        loop.end_batch({"loss": 1.0, "step": 7, "thing": object()})
    assert sorted(history.window().names) == ["logged/step", "loss"]


def test_only_whole_epochs_count_and_one_batch_may_complete_several():
    tracker = ss.Tracker()
    with training(tracker) as (_, loop):
        for ends in ([True, True], [False]):
            loop.begin_batch()
            loop.end_batch({})
            for is_whole in ends:
                loop.end_epoch(is_whole)
    assert (tracker.step, tracker.epoch) == (2, 2)


class Reloads(ss.Action):
    needs = "load_weights"

    def __init__(self, path):
        self.path, self.trigger, self.rows = path, ss.Above("loss", 1), []

    def act(self, tracker, controls):
        self.rows.append(tracker.trigger_row["step"])
        controls.load_weights(str(self.path / "model"))


@pytest.mark.parametrize("rests", [True, False], ids=["at rest", "at the end"])
@pytest.mark.parametrize("kind", ["step", "value", "own action", "rollback"])
def test_weights_are_replaced_only_once_the_trained_ones_are_back(tmp_path, kind, rests):
    path, model, seen = tmp_path / "first", Model(), []

    class Reads(ss.Action):
        trigger = ss.Above("loss", 1)

        def act(self, tracker, controls):
            seen.append(model.weight.item())

    actions = {
        "step": [ss.RestoreWeights(path, ss.At(3))],
        "value": [ss.RestoreWeights(path, ss.Above("loss", 1))],
        "own action": [Reloads(path)],
        "rollback": [ss.Rollback(path, ss.Above("loss", 1)), Reads()],
    }[kind]
    tracker = ss.Tracker([ss.Snapshot(path, ss.At(1), background=False), *actions], flush_every=1)
    with training(tracker, model) as (_, loop):
        for loss in (1.0, 1.0):
            step(loop, model, loss)
            loop.at_rest()
        step(loop, model, 2.0)
        loop.flush_and_roll_back()
        assert model.weight == 3
        if rests:
            loop.at_rest()
            assert model.weight == 1
    assert model.weight == 1
    assert seen == ([1] if kind == "rollback" else [])
    assert getattr(actions[0], "rows", [3]) == [3]


def test_a_trainers_checkpoint_keeps_a_restore_that_is_waiting(tmp_path):
    def make():
        path = tmp_path / "first"
        return ss.Tracker([ss.Snapshot(path, ss.At(1)), ss.RestoreWeights(path, ss.At(2))])

    tracker, model = make(), Model()
    with training(tracker, model) as (_, loop):
        step(loop, model)
        loop.at_rest()
        step(loop, model)
        state = json.loads(json.dumps(tracker.state_dict()))
    tracker, model.weight[:] = make(), 2
    tracker.load_state_dict(state)
    with training(tracker, model):
        assert model.weight == 1


@pytest.mark.parametrize("own", [None, "controls", "controls and block"])
def test_a_trainers_state_goes_with_whichever_controls(tmp_path, own):
    def run(steps):
        model, counter, path = Model(), Counter(), tmp_path / "last"
        callbacks = [ss.Resume(path), ss.Snapshot(path, ss.At(1) | ss.AtEnd())]
        callbacks += [ss.RestoreWeights(path, ss.At(2)), ss.Rollback(path, ss.Above("loss", 1))]
        tracker = ss.Tracker(callbacks, controls=model if own else None, flush_every=1)
        block = tracker if own == "controls and block" else nullcontext()
        with block, training(tracker, Model() if own else model, counter) as (_, loop):
            for loss in steps:
                counter.count += 1
                step(loop, model, loss)
                loop.at_rest()
        return counter.restores

    assert run([1.0, 1.0, 2.0, 1.0]) == [("load_weights", 1), ("roll_back", 1)]
    assert run([]) == [("load", 4)]


@pytest.mark.parametrize("in_block", [False, True])
def test_a_decay_that_the_trainer_would_overwrite_is_refused(in_block):
    tracker = ss.Tracker([ss.Decay("eps", 0.5, ss.At(1))], controls=Model())
    block = tracker if in_block else nullcontext()
    with pytest.raises(ValueError, match="sets eps"), block, training(tracker, Model(), Counter()):
        pytest.fail("training has begun")


def test_a_best_snapshot_has_the_scored_weights_and_resumes_from_the_trained(tmp_path):
    def make(*callbacks):
        model = Model()
        weights = ScoredWeights(lambda: {"w": model.weight}, np.asarray, np.copyto)
        return ss.Tracker(callbacks), model, weights

    best = tmp_path / "best"
    tracker, model, weights = make(ss.Snapshot(best, ss.Improved("eval/loss")))
    with training(tracker, model, weights) as (adapter, loop):
        step(loop, model)
        model.weight[:] = 7
        weights.note()
        model.weight[:] = 1
        adapter.report_evaluation({"loss": 0.5})
        weights.forget()
    assert model.weight == 1
    ss.load_snapshot(best, model)
    assert model.weight == 7
    tracker, model, weights = make(ss.Resume(best))
    with pytest.warns(UserWarning, match="have changed"), training(tracker, model, weights):
        assert model.weight == 1


def test_averages_leave_out_a_name_that_the_adapter_will_report_at_rest():
    history = ss.History()
    with ss.Tracker([history, ss.Averages("loss", "hits")]) as tracker:
        with tracker.run("eval"):
            tracker.record(loss=1.0, hits=3.0)
            Progress.of(tracker).current.promised_names.add("eval/loss")
        tracker.report({"eval/loss": 2.0})
    reports = history.window("report")
    assert (reports["eval/loss"].tolist(), reports["eval/hits"].tolist()) == ([2.0], [3.0])


def test_a_trainer_that_has_failed_keeps_no_action_waiting(tmp_path):
    model, path = Model(), tmp_path / "first"
    callbacks = [ss.Snapshot(path, ss.At(1)), ss.RestoreWeights(path, ss.Above("score", 0))]
    with ss.Tracker(callbacks, controls=model) as tracker:
        with pytest.raises(FloatingPointError), training(tracker) as (_, loop):
            step(loop, model)
            loop.at_rest()
            step(loop, model)
            raise FloatingPointError
        tracker.report(score=1.0)
        assert model.weight == 1


@pytest.mark.parametrize("is_late", [False, True])
def test_the_controls_and_the_trainers_states_are_told_of_a_branch(tmp_path, is_late):
    class Branching(Model, Branches):
        def branch(self, path):
            self.load(path)
            self.weight += 0.5

    model, counter = Model(), Counter()
    with training(ss.Tracker(ss.defaults(tmp_path / "a")), model, counter) as (_, loop):
        step(loop, model)
    model, callbacks = (
        Branching(),
        ss.defaults(tmp_path / "b", start_from=tmp_path / "a/snapshots/1"),
    )
    tracker = ss.Tracker(callbacks, controls=model if is_late else None)
    with tracker if is_late else nullcontext(), training(tracker, model, counter):
        assert (model.weight.item(), counter.restores) == (1.5, [("branch", 0)])
