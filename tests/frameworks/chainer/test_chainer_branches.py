"""A branch has the script's shifts, and its own patience and best scores."""

import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import Sequential, optimizers, report
from chainer.link_hooks import SpectralNormalization
from chainer.training import StandardUpdater, Trainer, extensions, triggers

import stepsignal as ss
from chainer_model import Scale, iterator, run, trainer_for
from stepsignal.adapters.chainer.weights import state_of
from stepsignal.testing import Job

EPOCH = (1, "epoch")


def rates_of(folder, epochs, *shifts, lr=0.0625, **options):
    trainer = trainer_for(Job(folder / "out", epochs, lr=lr))
    for number, (shift, trigger) in enumerate(shifts):
        trainer.extend(shift, f"shift {number}", trigger)
    history = run(trainer, *ss.defaults(folder, **options), ss.OptimizerSettings("lr"))
    return history.window()["lr"].tolist()


@pytest.mark.parametrize("step", [3, 4])
@pytest.mark.parametrize("has_shift", [False, True])
def test_the_shifts_are_where_they_would_have_been(tmp_path, has_shift, step):
    def shifts():
        return (
            (extensions.WarmupShift("lr", 0.0, 2, 0.25), (1, "iteration")),
            (extensions.ExponentialShift("lr", 0.5, 0.25), EPOCH),
            (extensions.LinearShift("momentum", (0, 0.5), (0, 9)), (1, "iteration")),
        )

    other = [(extensions.ExponentialShift("lr", 0.9), (2, "iteration"))] if has_shift else []
    rates_of(tmp_path / "a", 2, *other, snapshot=ss.At(step))
    rates = rates_of(tmp_path / "b", 3, *shifts(), start_from=tmp_path / "a")
    assert rates == ([1 / 8] * 3 + [1 / 16] * 3)[step - 3 :]
    assert rates_of(tmp_path / "b", 4, *shifts(), start_from="gone") == [1 / 32] * 3


def test_a_decay_inside_an_epoch_goes_by_the_trainers_count(tmp_path):
    rates_of(tmp_path / "a", 2, snapshot=ss.At(5))
    saving = ss.defaults(tmp_path / "b", start_from=tmp_path / "a")
    decay = ss.Decay("lr", 0.5, ss.At(epoch=[0.5, 1, 1.5, 1.9]))
    history = run(trainer_for(Job(tmp_path, 2)), *saving, decay, ss.OptimizerSettings("lr"))
    assert history.window()["lr"].tolist() == [0.0625 / 8]


def test_chainers_own_patience_and_best_score_are_new(tmp_path):
    def train(name, **options):
        stop = triggers.EarlyStoppingTrigger(EPOCH, "main/loss", 2, "max")
        trainer, bests = trainer_for(Job(tmp_path / name), stop=stop), []
        best = triggers.MaxValueTrigger("main/loss", EPOCH)
        trainer.extend(lambda trainer: bests.append(trainer.updater.epoch), "best", best)
        run(trainer, *ss.defaults(tmp_path / name, **options))
        return trainer.updater.epoch, bests

    assert train("a") == (3, [1])
    assert train("b", start_from=tmp_path / "a") == (6, [4])


def test_before_load_gives_a_weight_the_shape_that_it_has_grown_to(tmp_path):
    def train(is_grown=False, has_before_load=False):
        def grow(found=None):
            weight.array = None
            weight.array = np.ones(2, np.float32)

        trainer = trainer_for(Job(tmp_path / "out", 1))
        weight = trainer.updater.get_optimizer("main").target.weight
        if is_grown:
            grow()
        run(trainer, *ss.defaults(tmp_path, before_load=grow if has_before_load else None))
        return weight.array.tolist()

    trained = train(is_grown=True)
    with pytest.raises(ValueError, match="before_load=function"):
        train()
    assert train(has_before_load=True) == trained


def test_another_optimizer_starts_without_state(tmp_path):
    def train(name, optimizer, **options):
        updater = StandardUpdater(iterator([1.0]), optimizer.setup(Scale(Job(None))))
        trainer = Trainer(updater, (len(name), "iteration"), str(tmp_path))
        run(trainer, *ss.defaults(tmp_path / name, **options))
        return optimizer.target.weight.array.item()

    assert train("a", optimizers.Adam(0.5)) == pytest.approx(0.5)
    assert train("bb", optimizers.MomentumSGD(0.25), start_from=tmp_path / "a") == pytest.approx(
        0.25
    )


def trained_layers(folder, model, steps, **options):
    """Train a model that is a list of layers, and return all that it serializes."""

    def loss(x):
        value = F.sum((model(x) - 1) ** 2)
        report({"loss": value}, model)
        return value

    data = iterator(np.ones((1, 2), np.float32))
    updater = StandardUpdater(data, optimizers.SGD().setup(model), loss_func=loss)
    run(Trainer(updater, (steps, "iteration"), str(folder)), *ss.defaults(folder, **options))
    return {key: value.tolist() for key, value in state_of(model).items()}


@pytest.mark.parametrize("is_branch", [False, True])
def test_a_saved_layer_that_the_model_lacks_is_refused(tmp_path, is_branch):
    trained = trained_layers(tmp_path / "a", Sequential(L.Linear(2), L.Linear(2)), 1)
    folder, options = tmp_path / "ab"[is_branch], {"start_from": tmp_path / "a"}
    model = Sequential(L.Linear(2))
    with pytest.raises(ValueError, match="(?s)'1/W'.*lacks.*before_load=function"):
        trained_layers(folder, model, 1, **options)
    options["before_load"] = lambda found: model.append(L.Linear(2))
    assert trained_layers(folder, model, 1, **options) == trained


def test_the_spectral_norm_of_a_lazy_link_is_resumed(tmp_path):
    def train(name, steps):
        np.random.seed(0)
        model = Sequential(L.Linear(3).add_hook(SpectralNormalization()))
        return trained_layers(tmp_path / name, model, steps)

    train("cut", 1)
    assert train("cut", 3) == train("whole", 3)
