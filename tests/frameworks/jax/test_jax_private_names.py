"""What happens when a release of JAX renames one of the private names that are used."""

from importlib import import_module

import jax.numpy as jnp
import pytest

import stepsignal as ss
from helpers import ROOT, recorded
from renaming import gone, listing_patches, private_names_in, renamed, renamed_in
from stepsignal.arrays import holders

#: The way to the client of JAX's coordination service, and that client's methods.
OF_THE_GROUP = ["_src", "distributed", "global_state", "client"]
OF_THE_CLIENT = ["key_value_set_bytes", "blocking_key_value_get_bytes", "key_value_delete"]
OF_HOLDING_WITHOUT_A_WAIT = ["aval"]
#: These only look like private names. They are files of Orbax's format.
FILES = {"_CHECKPOINT_METADATA"}


class Client:
    """It stands for the client, which exists only in a job of several processes."""

    key_value_set_bytes = blocking_key_value_get_bytes = key_value_delete = None


def train(adapter):
    state, history = {"params": jnp.ones(()), "lr": 0.5}, ss.History()
    callbacks = [history, ss.Decay("lr", 0.5, ss.At(1))]
    with ss.Tracker(callbacks, controls=adapter.JaxControls(state)) as tracker:
        for _ in range(3):
            state["params"] *= state["lr"]
            tracker.record(loss=state["params"])
    return history.window()["loss"].tolist()


def test_the_tables_have_every_private_name():
    assert private_names_in("jax", "../arrays/jax.py") - FILES <= {*OF_THE_GROUP, *OF_THE_CLIENT}


def test_the_manual_lists_what_a_group_needs():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    assert all(name in page for name in (".".join(OF_THE_GROUP), *OF_THE_CLIENT, "aval"))


@pytest.mark.parametrize("name", OF_THE_GROUP + OF_THE_CLIENT)
def test_only_a_group_needs_the_coordination_service(name, monkeypatch):
    with renamed(name):
        adapter = import_module("stepsignal.adapters.jax")
        assert train(adapter) == [0.5, 0.125, 0.03125]
        monkeypatch.setattr("jax._src.distributed.global_state.client", Client())
        with pytest.raises(RuntimeError, match=f"relies on .*{gone(name)}"):
            adapter.internals.coordinator()


@pytest.mark.parametrize("name", OF_HOLDING_WITHOUT_A_WAIT)
def test_arrays_are_read_at_once_with_one_warning(name):
    def forget_holders():
        for known in (holders.HOLDERS, holders.BATCH_HOLDERS):
            known.pop(type(rows[0]["x"]), None)

    rows = [{"x": jnp.float32(step), "pair": jnp.full(2, step)} for step in range(3)]
    forget_holders()
    try:
        with renamed_in("stepsignal.arrays.jax", name), pytest.warns(match="wait") as caught:
            window = recorded(*rows)
    finally:
        forget_holders()
    assert [gone(name) in str(one.message) for one in caught] == [True]
    assert (window["x"].tolist(), window["pair"][2].tolist()) == ([0, 1, 2], [2, 2])


def test_nothing_is_patched():
    with listing_patches() as patches:
        train(import_module("stepsignal.adapters.jax"))
    assert not patches
