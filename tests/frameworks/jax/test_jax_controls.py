from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stepsignal as ss
from public_api import check_api
from released import ReleasedControlsSample
from stepsignal.adapters.jax import JaxControls
from stepsignal.testing import ControlsContract


class Injected(NamedTuple):
    """Shaped like the state of `optax.inject_hyperparams`."""

    hyperparams: dict
    inner: dict


@jax.jit
def update(params, optimizer, x):
    loss, gradient = jax.value_and_grad(lambda own: (own["w"] * x) ** 2)(params)
    velocity = optimizer.hyperparams["momentum"] * optimizer.inner["params"] + gradient["w"]
    params = {"w": params["w"] - optimizer.hyperparams["learning_rate"] * velocity}
    return params, optimizer._replace(inner={"params": velocity}), loss


class TestJaxControls(ControlsContract, ReleasedControlsSample):
    sample = "jax-controls"

    def make(self, job):
        settings = {"learning_rate": job.lr, "momentum": job.momentum}
        state = {"params": {"w": jnp.float32(job.weight)}, "key": jax.random.key(0)}
        state["opt_state"] = Injected(settings, {"params": jnp.zeros(())})
        state["rng"] = np.random.RandomState(0)

        def step(x):
            state["params"], state["opt_state"], loss = update(
                state["params"], state["opt_state"], x
            )
            return loss

        return JaxControls(state), step, state["rng"].rand


def test_each_leaf_comes_back_as_its_own_kind(tmp_path):
    def state_of(n):
        plain = {"count": n, "flag": n > 1, "lr": n / 10, "host": np.full(2, n), "none": None}
        return {**plain, "key": jax.random.key(n), "params": [jnp.full(2, n, jnp.bfloat16)]}

    with ss.Tracker([ss.Snapshot(tmp_path / "s", ss.AtEnd())], controls=JaxControls(state_of(3))):
        pass
    state = state_of(1)
    ss.load_snapshot(tmp_path / "s", JaxControls(state))
    assert (state["params"][0].tolist(), state["count"]) == ([3, 3], 1)
    ss.load_snapshot(tmp_path / "s", JaxControls(state), weights_only=False)
    assert repr(state) == repr(state_of(3))


def test_a_leaf_that_has_changed_its_kind_comes_back_as_it_was_saved(tmp_path):
    saved = {"params": jnp.full(2, 1.001), "sum": 1.5, "mean": jnp.full(2, 0.1), "n": 2**40}
    with ss.Tracker([ss.Snapshot(tmp_path / "s", ss.AtEnd())], controls=JaxControls(saved)):
        pass
    state = {"params": jnp.ones(2, jnp.bfloat16), "sum": 0, "mean": 0, "n": jnp.array(0)}
    ss.load_snapshot(tmp_path / "s", JaxControls(state), weights_only=False)
    assert jax.tree.map(lambda one: (type(one), np.asarray(one).tolist()), state) == jax.tree.map(
        lambda one: (type(one), np.asarray(one).tolist()), saved
    )


def test_bad_state_is_refused_early(tmp_path):
    with pytest.raises(TypeError, match=r"state\['a'\]\['name'\] cannot be saved"):
        JaxControls({"a": {"name": "text"}})
    with pytest.raises(ValueError, match="none of .*weights="):
        ss.load_snapshot(tmp_path, JaxControls({"theta": jnp.ones(1)}))


def test_the_public_signatures_stand():
    check_api("stepsignal.adapters.jax")


class Adam(NamedTuple):
    count: jax.Array
    mu: dict


class Schedule(NamedTuple):
    count: jax.Array


def test_a_rollback_takes_back_adams_count_but_not_the_schedules_or_the_key(tmp_path):
    def state_at(step):
        count, moments = jnp.int32(step), {"w": jnp.full(2, float(step))}
        rates = {name: Injected({"learning_rate": jnp.float32(step)}, {}) for name in ("a", "b")}
        optimizer = Adam(count, moments), Schedule(count)
        return {"params": moments, "opt": optimizer, "key": jax.random.PRNGKey(step), **rates}

    JaxControls(state_at(1)).save(str(tmp_path / "model"))
    state = state_at(8)
    controls = JaxControls(state)
    controls.scale("b.lr", 0.5)
    controls.roll_back(str(tmp_path / "model"))
    assert [state["params"]["w"][0], state["opt"][0].mu["w"][0], state["opt"][0].count] == [1, 1, 1]
    assert [state["opt"][1].count, state["key"][1]] == [8, 8]
    assert [controls.get("a.lr"), controls.get("b.lr")] == [8, 4]


def test_gradient_norms_are_refused():
    tracker = ss.Tracker([ss.GradientNorms()], controls=JaxControls({"params": jnp.ones(1)}))
    with pytest.raises(ValueError, match="GradientNorms cannot work"), tracker:
        pass
