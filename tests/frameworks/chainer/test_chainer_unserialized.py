"""The state of parts that have no ``serialize`` survives a restart, and their settings do not."""

import functools
import math
import random
from collections import defaultdict, deque, namedtuple
from types import SimpleNamespace

import chainer
import numpy as np
import pytest
from chainer import links, training
from chainer.training import extensions, triggers

import stepsignal as ss
from chainer_model import Updater, iterator, run, run_with_restarts, trainer_for
from helpers import timeless
from stepsignal.testing import Job

SCORE = "validation/main/loss"


def saving(folder):
    path = folder / "s"
    return ss.JsonLines(folder / "run"), ss.Resume(path), ss.Snapshot(path, ss.AtEnd())


def outcome(make_trainer, folder, restarts):
    def start(stopper):
        np.random.seed(0)
        trainer = make_trainer(folder)
        run(trainer, *saving(folder), stopper)
        weights = [
            one.array.tolist() for one in trainer.updater.get_optimizer("main").target.params()
        ]
        return weights, [timeless(ss.read_run(folder / "run", one)) for one in ("train", "report")]

    return run_with_restarts(start, restarts)


def check_restarts(make_trainer, folder, restarts=(2, 3, 7)):
    """Compare with an uninterrupted run, and return that run's training rows."""
    whole = outcome(make_trainer, folder / "whole", [])
    assert outcome(make_trainer, folder / "cut", list(restarts)) == whole
    return whole[1][0]


def plain_trainer(folder, **options):
    return trainer_for(Job(folder, epochs=3, validation=(1.0,)), **options)


# Each kind of place and of value. A function is given the loss, and returns what it has kept.

Pair = namedtuple("Pair", "low high")


class Meter:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0


class Keeper:
    def __init__(self):
        self.best, self.recent, self.counts = None, deque(maxlen=2), defaultdict(int)
        self.pair, self.seen, self.due = Pair(9, 0), set(), {2: 1, 5: 10, 8: 100}
        self.meter, self.summary, self.parts = Meter(), None, {"sum": chainer.Summary()}
        self.mean, self.random = np.zeros(2, "f"), random.Random(0)
        self.alias = self.history = []

    def __call__(self, loss):
        self.best = loss if self.best is None else max(self.best, loss)
        self.history.append(loss)
        self.recent.append(float(loss))
        self.counts[len(self.history) % 2] += 1
        self.pair = Pair(self.pair.high, float(loss))
        self.seen.add((len(self.seen), "seen"))
        self.due.pop(len(self.history), None)
        self.meter.total += float(loss)
        self.summary = self.summary or chainer.DictSummary()
        self.summary.add({"loss": loss})
        self.parts["sum"].add(loss)
        self.mean += loss
        self.variable = getattr(self, "variable", 0) + chainer.Variable(np.array(loss))
        assert (type(self.best), self.mean.dtype) == (np.float32, np.float32)
        means = self.summary.compute_mean()["loss"], self.parts["sum"].compute_mean()
        sums = map(sum, (self.alias, self.recent, self.pair, self.due, self.mean, means))
        numbers = self.best, self.counts[1], len(self.seen), self.meter.total, self.variable.item()
        return sum([*sums, *numbers, self.random.random()])


def closure():
    count, kept = 0, SimpleNamespace(losses=[])

    def keep(loss, totals={"loss": 0}):  # noqa: B006
        nonlocal count
        count += 1
        kept.losses.append(float(loss))
        totals["loss"] += float(loss)
        return count + sum(kept.losses) + totals["loss"]

    return keep


def with_arguments():
    return functools.partial(lambda losses, loss: losses.append(loss) or sum(losses), [])


@pytest.mark.parametrize("role", ["extension", "trigger", "stop trigger"])
@pytest.mark.parametrize("make", [Keeper, closure, with_arguments, lambda: Keeper().__call__])
def test_what_a_part_has_kept_is_resumed(make, role, tmp_path, caplog):
    def make_trainer(folder):
        keep, last = make(), [0.0]

        def part(trainer):
            loss = trainer.observation.get("main/loss")
            if loss is not None:
                last[0] = float(keep(np.float32(getattr(loss, "array", loss))))
            return trainer.updater.iteration == 9

        trainer = plain_trainer(folder, stop=part if role == "stop trigger" else None)
        if role == "extension":
            trainer.extend(part)
        elif role == "trigger":
            trainer.extend(lambda _: None, "idle", part)
        trainer.extend(lambda _: chainer.report({"kept": last[0]}), "show", priority=0)
        return trainer

    assert len({row["kept"] for row in check_restarts(make_trainer, tmp_path)}) == 9
    assert "not restored" not in caplog.text


class NoBetter:
    """Fires after an epoch whose score is not the highest so far. It has its own interval."""

    def __init__(self):
        self.interval, self.best = training.util.get_trigger((1, "epoch")), None
        self.summary = chainer.DictSummary()

    def __call__(self, trainer):
        self.summary.add({key: one for key, one in trainer.observation.items() if key == SCORE})
        if not self.interval(trainer):
            return False
        score, self.summary = float(self.summary.compute_mean()[SCORE]), chainer.DictSummary()
        self.best = max(score, self.best or score)
        return score < self.best


class ClearsOnce(Updater):
    """Only its first update clears the gradients before it begins, as a new model needs."""

    is_first = True

    def update_core(self):
        optimizer = self.get_optimizer("main")
        if self.is_first:
            self.is_first = False
            optimizer.target.cleargrads()
        optimizer.target(self.next_batch()).backward()
        optimizer.update()
        optimizer.target.cleargrads()


def test_a_speech_recipe_decays_at_the_same_epochs(tmp_path):
    def make_trainer(folder):
        trainer = plain_trainer(folder, kind=ClearsOnce)
        optimizer = trainer.updater.get_optimizer("main")
        trainer.extend(lambda _: setattr(optimizer, "lr", optimizer.lr / 2), "decay", NoBetter())
        trainer.extend(extensions.observe_lr(), trigger=(1, "iteration"))
        return trainer

    rates = [row["lr"] * 16 for row in check_restarts(make_trainer, tmp_path)]
    assert rates == [1] * 6 + [0.5] * 3


def test_a_trigger_that_is_added_for_the_second_start_waits_for_its_interval(tmp_path):
    run(plain_trainer(tmp_path, stop=(4, "iteration")), *saving(tmp_path))
    trainer, fired = plain_trainer(tmp_path), []
    trainer.extend(lambda t: fired.append(t.updater.iteration), "note", NoBetter())
    run(trainer, *saving(tmp_path))
    assert fired == [9]


def test_a_frozen_weight_and_a_copy_of_the_model_are_resumed(tmp_path):
    def make_trainer(folder):
        trainer = trainer_for(Job(folder, epochs=3))
        model = trainer.updater.get_optimizer("main").target
        average = model.copy("copy")

        def update_average(trainer):
            average.weight.array += (model.weight.array - average.weight.array) / 2

        trainer.extend(update_average, priority=400)
        trainer.extend(extensions.Evaluator(iterator([1], repeat=False), average))
        trainer.extend(lambda _: model.disable_update(), "freeze", (5, "iteration"))
        return trainer

    check_restarts(make_trainer, tmp_path)


@pytest.mark.parametrize(
    ("patience", "most", "ends"),
    [((1, 1), (9, 9), [6]), ((1, 3), (9, 9), [6, 12]), ((9, 9), (1, 2), [3, 6])],
    ids=["it stays stopped", "more patience", "more epochs"],
)
def test_an_early_stop_lasts_until_the_script_changes_it(patience, most, ends, tmp_path):
    steps = []
    for count, epochs in zip(patience, most):
        limit = (epochs, "epoch")
        stop = triggers.EarlyStoppingTrigger((1, "epoch"), SCORE, count, "max", max_trigger=limit)
        steps += (
            run(plain_trainer(tmp_path, stop=stop), *saving(tmp_path)).window().steps[-1:].tolist()
        )
    assert steps == ends


def test_a_branch_from_an_early_stop_trains(tmp_path):
    def train(folder, parent=None):
        stop = triggers.EarlyStoppingTrigger((1, "epoch"), SCORE, 1, "max")
        actions = ss.Resume(folder, start_from=parent), ss.Snapshot(folder, ss.AtEnd())
        return run(plain_trainer(tmp_path, stop=stop), *actions).window().steps.tolist()

    assert train(tmp_path / "parent")[-1] == 6
    assert train(tmp_path / "branch", tmp_path / "parent")[0] == 7


def test_an_object_that_cannot_be_saved_is_made_again_with_a_warning(tmp_path, caplog):
    class Writes(training.Extension):
        def __init__(self):
            self.is_open, self.calls = False, 0

        def __call__(self, trainer):
            if not self.is_open:
                self.is_open, self.lines = True, iter(str, None)
            self.calls += 1 + len(next(self.lines))
            chainer.report({"calls": self.calls})

    def make_trainer(folder):
        trainer = plain_trainer(folder)
        trainer.extend(Writes())
        return trainer

    check_restarts(make_trainer, tmp_path, [4])
    assert "extensions/Writes/lines was made in training, and is not restored" in caplog.text


@pytest.mark.parametrize("has_own_controls", [False, True])
def test_a_trainer_that_cannot_be_serialized_is_refused(has_own_controls, tmp_path):
    trainer, extension = plain_trainer(tmp_path), training.make_extension()(lambda _: None)
    extension.serialize = lambda serializer: serializer("table", {1: 2})
    trainer.extend(extension)
    controls = ss.Controls(save=print, load=print) if has_own_controls else None
    with pytest.raises(ValueError, match="Snapshot.* cannot be serialized.*table"):
        run(trainer, *saving(tmp_path), controls=controls)
    assert (trainer.updater.iteration, [*tmp_path.iterdir()]) == (0, [])


# Recurrent links, under truncated backpropagation through time


class Stream(chainer.dataset.Iterator):
    """Shuffles in a generator, and serializes nothing."""

    def __init__(self, data):
        self.dataset, self.epoch, self.drawn, self.items = data, 0, 0, self.generate()

    def generate(self):
        while True:
            yield from np.random.permutation(self.dataset)

    @property
    def epoch_detail(self):
        return self.drawn / len(self.dataset)

    def __next__(self):
        self.drawn += 1
        self.epoch = self.drawn // len(self.dataset)
        return [next(self.items)]


class Unrolls(training.StandardUpdater):
    def update_core(self):
        model, data = self.get_optimizer("main").target, self.get_iterator("main")
        losses = [model(np.float32([data.next()]), np.int32([1])) for _ in range(2)]
        self.get_optimizer("main").update(lambda: sum(losses))
        losses[-1].unchain_backward()


def recurrent_trainer(folder, kind=links.LSTM, data=None):
    model = links.Classifier(chainer.Sequential(kind(1, 2), chainer.functions.dropout))
    updater = Unrolls(data or Stream(np.arange(6.0)), chainer.optimizers.SGD(0.5).setup(model))
    return training.Trainer(updater, (3, "epoch"), str(folder))


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "StatefulPeepholeLSTM", "StatefulZoneoutLSTM"])
def test_a_recurrent_state_and_a_generator_of_batches_are_resumed(kind, tmp_path, caplog):
    make_trainer = functools.partial(recurrent_trainer, kind=getattr(links, kind))
    assert len(check_restarts(make_trainer, tmp_path, [1, 3, 4, 5])) == 9
    assert "not restored" not in caplog.text


def test_a_rollback_takes_a_spike_out_of_the_recurrent_state(tmp_path):
    data, path = iterator([1, 1, 1, math.nan, *[1] * 4]), tmp_path / "{step}"
    trainer = recurrent_trainer(tmp_path, data=data)
    actions = ss.Snapshot(path, ss.Every(1)), ss.Rollback(path, ss.Spike()), ss.StopWhen(ss.At(4))
    losses = run(trainer, *actions, flush_every=1).window()["loss"]
    assert np.isfinite(losses).tolist() == [True, False, True, True]
