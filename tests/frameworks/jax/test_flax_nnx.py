"""Modules and optimizers of Flax NNX, which the loop changes in place under its own names."""

import shutil

import jax
import jax.numpy as jnp
import pytest

import stepsignal as ss
from helpers import ROOT
from stepsignal.adapters.jax import JaxControls

# A release of Flax may fail to import on a newer JAX.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
optax = pytest.importorskip("optax")

X = jnp.arange(8.0).reshape(4, 2)
ADAM = optax.inject_hyperparams(optax.adam)


class Tied(nnx.Module):
    """It uses one layer twice, and has an array that is in no variable."""

    def __init__(self, rngs):
        self.first = self.last = nnx.Linear(2, 2, rngs=rngs)
        self.offset = jax.random.normal(rngs(), (2,))

    def __call__(self, x):
        return self.last(self.first(x)) + self.offset


def sequential(seed):
    rngs = nnx.Rngs(seed)
    inner = nnx.Sequential(nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.tanh, inner, Tied(rngs))


def linear(seed):
    return nnx.Linear(2, 1, rngs=nnx.Rngs(seed))


@nnx.jit
def update(model, optimizer):
    loss, gradients = nnx.value_and_grad(lambda model: jnp.square(model(X)).mean())(model)
    optimizer.update(model, gradients)
    return loss


def with_optimizer(model, rule=ADAM(0.125)):  # noqa: B008
    return model, nnx.Optimizer(model, rule, wrt=nnx.Param)


def train(folder, model, optimizer, steps):
    controls = JaxControls({"model": model, "optimizer": optimizer})
    callbacks = [*ss.defaults(folder, keep=1), ss.OptimizerSettings()]
    callbacks.append(ss.Decay("lr", 0.5, ss.At(1)))
    with ss.Tracker(callbacks, controls=controls, total_steps=steps) as tracker:
        for _ in tracker.steps():
            tracker.record(loss=update(model, optimizer))
    return ss.read_run(folder / "run.jsonl")


def test_a_resumed_run_has_the_losses_of_a_loop_that_halves_its_rate_by_hand(tmp_path):
    model, optimizer = with_optimizer(sequential(0))
    expected = [update(model, optimizer).item()]
    optimizer.opt_state.hyperparams["learning_rate"][...] /= 2
    expected += [update(model, optimizer).item() for _ in range(4)]

    train(tmp_path, *with_optimizer(sequential(0)), 2)
    with pytest.raises(ValueError, match="'optimizer.opt_state.lr' was"):
        train(tmp_path, *with_optimizer(sequential(0), ADAM(0.5)), 5)
    model, optimizer = with_optimizer(sequential(1))
    rows = train(tmp_path, model, optimizer, 5)
    assert (rows["loss"].tolist(), rows["lr"][-1]) == (expected, 0.0625)
    assert model.layers[-1].first is model.layers[-1].last


def test_a_rollback_takes_back_weights_and_moments_but_not_the_rate_or_the_noise(tmp_path):
    def position():
        adam, dropout = optimizer.opt_state.inner_state[0], model.layers[2].layers[1]
        trained = model.layers[0].kernel, adam.mu["layers"][0]["kernel"], adam.count
        others = optimizer.opt_state.hyperparams["learning_rate"], dropout.rngs.count
        return [[one[...].tolist() for one in part] for part in (trained, others)]

    model, optimizer = with_optimizer(sequential(0))
    controls = JaxControls({"model": model, "optimizer": optimizer})
    update(model, optimizer)
    controls.save(str(tmp_path / "model"))
    saved = position()
    update(model, optimizer)
    optimizer.opt_state.hyperparams["learning_rate"][...] /= 2
    later = position()
    controls.roll_back(str(tmp_path / "model"))
    assert position() == [saved[0], later[1]]


def test_the_rate_decays_in_a_state_that_was_split_off():
    state = {"optimizer": nnx.state(with_optimizer(linear(0))[1])}
    JaxControls(state).scale("lr", 0.5)
    assert state["optimizer"]["opt_state"]["hyperparams"]["learning_rate"][...] == 0.0625


def test_a_snapshot_of_release_0_2_resumes(tmp_path):
    """That release wrote it after two steps of `linear(0)`, with only `defaults`."""
    shutil.copytree(ROOT / "tests/samples/0.2/flax-nnx", tmp_path / "run")
    model, optimizer = with_optimizer(linear(0))
    expected = [update(model, optimizer).item() for _ in range(4)]
    model, optimizer = with_optimizer(linear(1))
    controls = JaxControls({"model": model, "optimizer": optimizer})
    with ss.Tracker(ss.defaults(tmp_path / "run"), controls=controls):
        assert [update(model, optimizer).item() for _ in range(2)] == pytest.approx(expected[2:])


def test_a_snapshot_has_its_own_step_although_the_modules_change_in_place(release, tmp_path):
    model, optimizer = with_optimizer(sequential(0))
    controls, losses = JaxControls({"model": model, "optimizer": optimizer}), []
    with ss.Tracker([ss.Snapshot(tmp_path / "s", ss.At(1))], controls=controls) as tracker:
        for _ in tracker.steps(range(4)):
            losses.append(update(model, optimizer).item())
            tracker.record()
            if tracker.step == 4:
                release.set()
    ss.load_snapshot(tmp_path / "s", controls, weights_only=False)
    assert [update(model, optimizer).item() for _ in range(3)] == losses[1:]
