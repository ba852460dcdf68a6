"""A branch follows the script's optax schedule from the parent's step."""

import jax
import jax.numpy as jnp
import pytest

import stepsignal as ss
from stepsignal.adapters.jax import JaxControls

optax = pytest.importorskip("optax")


def halving(count):
    return 0.5**count


def train(folder, optimizer, steps, **options):
    """Every gradient is -1. Return how far each step has moved the weight."""
    weight, moves = jnp.zeros(1), []
    state = {"params": weight, "optimizer": optimizer.init(weight)}
    callbacks = ss.defaults(folder, snapshot=ss.AtEnd(), **options)
    with ss.Tracker(callbacks, controls=JaxControls(state), total_steps=steps) as tracker:
        for _ in tracker.steps():
            move, state["optimizer"] = optimizer.update(-jnp.ones(1), state["optimizer"])
            state["params"] += move
            moves.append(move.item())
            tracker.record(loss=1.0)
    return moves


@pytest.mark.parametrize("make", [optax.sgd, optax.inject_hyperparams(optax.sgd)])
@pytest.mark.parametrize(
    ("before", "after", "rates"), [(1.0, halving, [1 / 4, 1 / 8]), (halving, 2.0, [2, 2])]
)
def test_a_rate_and_a_schedule_replace_each_other(tmp_path, make, before, after, rates):
    train(tmp_path / "a", make(before, 0.5), 2)
    options = {"optimizer": make(after, 0.5), "start_from": tmp_path / "a"}
    moves = [train(tmp_path / "b", steps=steps, **options)[0] for steps in (3, 4)]
    assert moves == [rates[0] * 1.75, rates[1] * 1.875]  # the momentum is 2 - 0.5**count


def test_a_new_schedule_counts_updates_as_its_optimizer_does(tmp_path):
    train(tmp_path / "a", optax.MultiSteps(optax.adam(1.0), 2), 4)
    scheduled = optax.MultiSteps(optax.adam(halving), 2)
    moves = train(tmp_path / "b", scheduled, 6, start_from=tmp_path / "a")
    assert moves == pytest.approx([0, 1 / 4], rel=1e-4)


def test_before_load_gives_the_state_a_part_that_training_has_added(tmp_path):
    def resume(**options):
        callbacks = ss.defaults(tmp_path, snapshot=ss.AtEnd(), **options)
        return ss.Tracker(callbacks, controls=JaxControls(state))

    state = {"params": {"body": jnp.zeros(1)}}
    with resume() as tracker:
        state["params"]["head"] = jnp.ones(2)
        tracker.record(loss=1.0)
    state = {"params": {"body": jnp.zeros(1)}}
    with pytest.raises(ValueError, match="before_load=function"), resume():
        pass
    with resume(before_load=lambda found: state["params"].update(head=jnp.zeros(2))):
        assert jax.device_get(state["params"]["head"]).tolist() == [1, 1]


def test_an_optimizer_of_flax_nnx_takes_a_schedule(tmp_path):
    nnx = pytest.importorskip("flax.nnx")

    def bias_after(name, rate, steps, **options):
        model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adamw(rate, weight_decay=0), wrt=nnx.Param)
        gradients = jax.tree.map(lambda one: -jnp.ones_like(one), nnx.state(model))
        controls = JaxControls({"model": model, "optimizer": optimizer})
        callbacks = ss.defaults(tmp_path / name, snapshot=ss.AtEnd(), **options)
        with ss.Tracker(callbacks, controls=controls, total_steps=steps) as tracker:
            for _ in tracker.steps():
                optimizer.update(model, gradients)
                tracker.record(loss=1.0)
        return pytest.approx(model.bias[0].item(), rel=1e-4)

    assert bias_after("a", 1.0, 2) == 2
    assert bias_after("b", halving, 3, start_from=tmp_path / "a") == 2.25
    assert bias_after("c", 2.0, 4, start_from=tmp_path / "b") == 4.25
