import os

import jax
import jax.numpy as jnp
import pytest
from orbax.checkpoint import StandardCheckpointer

from page_recipes import ScoredRun, run_recipe
from stepsignal.adapters.jax import JaxControls


def new_state():
    return {"params": {"weight": jnp.ones(2)}, "lr": 0.1}


def predict(params):
    return params["weight"] * jnp.array([1.0, 2.0])


@pytest.mark.parametrize("is_new", [False, True], ids=["trained model", "new model"])
def test_the_recipe_exports_the_best_model(is_new, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = new_state()

    def step():
        params = state["params"]
        loss, gradients = jax.value_and_grad(lambda params: predict(params).sum())(params)
        state["params"] = {"weight": params["weight"] - state["lr"] * gradients["weight"]}
        return loss

    run = ScoredRun(lambda: predict(state["params"]))
    run.train(JaxControls(state), step)

    run_recipe(
        "mindspore-chainer-jax",
        "JAX",
        os=os,
        JaxControls=JaxControls,
        folder=run.folder,
        state=new_state() if is_new else state,
    )
    run.check_is_best(predict(StandardCheckpointer().restore(tmp_path / "exported")))
