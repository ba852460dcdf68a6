"""Snapshots that are written in the background, from a copy, while the loop donates its arrays."""

import gc
import math
import threading
import weakref
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import stepsignal as ss
from helpers import settle
from stepsignal.adapters.jax import JaxControls, leaves, writer
from stepsignal.staging.buffers import HostBuffers

DEVICE = jax.devices()[0]
HAS_PINNED_MEMORY = "pinned_host" in [memory.kind for memory in DEVICE.addressable_memories()]


@partial(jax.jit, donate_argnums=(0, 1))
def update(params, key):
    key, used = jax.random.split(key)
    return jax.tree.map(
        lambda one: one + jax.random.normal(used, one.shape, one.dtype), params
    ), key


def new_state(seed=0):
    params = {"w": jnp.full((64, 32), float(seed)), "half": jnp.zeros(3, jnp.bfloat16)}
    on_host = {"seen": np.zeros(2), "count": 0, "rng": np.random.RandomState(seed)}
    return {"params": params, "key": jax.random.key(seed), **on_host}


def step(state):
    old = state["params"]["w"]
    state["params"], state["key"] = update(state["params"], state["key"])
    assert old.is_deleted()  # a view of it that was still alive would prevent its donation
    state["seen"] += state["rng"].rand()
    state["count"] += 1


def values_of(state):
    arrays = [*jax.tree.leaves(state["params"]), jax.random.key_data(state["key"]), state["seen"]]
    return [one.tolist() for one in arrays], state["count"], state["rng"].get_state()[2]


def values_after(steps):
    state = new_state()
    for _ in range(steps):
        step(state)
    return values_of(state)


def loaded(path):
    state = new_state(1)
    ss.load_snapshot(path, JaxControls(state), weights_only=False)
    return values_of(state)


@pytest.fixture(params=["buffers", "pinned"])
def memory(request, monkeypatch):
    """Where the copy goes. Any device can use the buffers, and a recent CPU has pinned memory."""
    is_pinned = request.param == "pinned"
    if is_pinned and not HAS_PINNED_MEMORY:
        pytest.skip("the device has no pinned memory")
    if not is_pinned or DEVICE.platform == "cpu":
        monkeypatch.setattr(leaves, "_is_accelerator", lambda device: is_pinned)
    return request.param


def test_a_snapshot_has_its_own_step_although_training_continues(memory, release, tmp_path):
    state, path = new_state(), tmp_path / "s"
    with ss.Tracker([ss.Snapshot(path, ss.At(2))], controls=JaxControls(state)) as tracker:
        for _ in tracker.steps(range(5)):
            step(state)
            tracker.record()
            assert not path.exists()
            if tracker.step == 5:
                release.set()
    assert loaded(path) == values_after(2)


def test_a_resume_from_a_background_snapshot_equals_an_uninterrupted_run(tmp_path):
    for seed, taken in ((0, 5), (1, 2)):
        state, path = new_state(seed), tmp_path / "s"
        callbacks = [ss.Resume(path), ss.Snapshot(path, ss.At(3))]
        with ss.Tracker(callbacks, controls=JaxControls(state), total_steps=5) as tracker:
            for _ in tracker.steps():
                step(state)
                tracker.record()
                taken -= 1
        assert (taken, values_of(state)) == (0, values_after(5))


def test_each_save_reuses_the_buffers_unless_it_is_pinned(memory, monkeypatch, tmp_path):
    def noting_take(buffers, arrays):
        copies.append(take(buffers, arrays))  # they stay alive, so no address is used by chance
        return copies[-1]

    copies, take, state = [], HostBuffers.take_like, new_state()
    monkeypatch.setattr(HostBuffers, "take_like", noting_take)
    snapshot = ss.Snapshot(tmp_path / "{step}", ss.Every(1))
    with ss.Tracker([snapshot], controls=JaxControls(state)) as tracker:
        for _ in range(2):
            step(state)
            tracker.record()
            settle(tracker)
    assert [np.shares_memory(*pair) for pair in zip(*copies)] == [True] * len(copies[0])
    assert len(copies[0]) == {"buffers": 5, "pinned": 2}[memory]
    assert [loaded(tmp_path / name) for name in "12"] == [values_after(1), values_after(2)]


def test_a_copy_is_freed_once_it_is_written_and_needs_no_garbage_collection(monkeypatch, tmp_path):
    def noting_write(tree, path):
        shards.extend(weakref.ref(leaf.shards[0]) for leaf in jax.tree.leaves(tree))
        return write_part(tree, path)

    shards, write_part = [], writer.write_part
    monkeypatch.setattr(writer, "write_part", noting_write)
    snapshot = ss.Snapshot(tmp_path / "s", ss.At(1))
    with ss.Tracker([snapshot], controls=JaxControls(new_state())) as tracker:
        gc.disable()
        try:
            tracker.record()
            settle(tracker)
            assert [shard() for shard in shards] == [None] * 5
        finally:
            gc.enable()


def test_a_state_that_does_not_fit_twice_is_written_from_the_loop(memory, monkeypatch, tmp_path):
    def noting_write(*arguments):
        threads.append(threading.current_thread())
        return write_part(*arguments)

    threads, write_part, state = [], writer.write_part, new_state()
    monkeypatch.setattr(writer, "write_part", noting_write)
    monkeypatch.setattr("stepsignal.actions.capture.available_bytes", lambda: 64 * 32 * 4)
    with ss.Tracker([ss.Snapshot(tmp_path / "s", ss.At(1))], controls=JaxControls(state)) as run:
        for _ in run.steps(range(2)):
            step(state)
            run.record()
    assert (threads, loaded(tmp_path / "s")) == ([threading.current_thread()], values_after(1))


@pytest.mark.skipif(not HAS_PINNED_MEMORY, reason="the device has no pinned memory")
def test_the_buffers_take_the_copy_if_the_pinned_memory_is_full(monkeypatch, tmp_path):
    def full(*arguments):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    state = new_state()
    controls = JaxControls(state)
    with monkeypatch.context() as patch:
        patch.setattr(leaves, "_is_accelerator", lambda device: True)
        patch.setattr(jax, "device_put", full)
        write = controls.stage()
    step(state)
    write(str(tmp_path / "model"))
    controls.load(str(tmp_path / "model"))
    assert values_of(state) == values_after(0)


def test_the_copy_is_checked_as_the_state_is(memory):
    state = {**new_state(), "mask": jnp.full(2, -jnp.inf), "best": 1.0}
    controls = JaxControls(state)
    state.update(best=math.inf, seen=np.array([-math.inf, math.inf]))
    state["params"]["half"] = jnp.array([0, math.inf, math.nan], jnp.bfloat16)
    own, staged = controls.find_non_finite(), controls.copy_state(HostBuffers())
    state["seen"][:] = 0
    expected = repr({"['params']['half']": math.nan, "['seen']": math.inf})
    assert [repr(own), repr(staged.find_non_finite())] == [expected] * 2


def test_a_copy_with_nan_is_not_saved(caplog, tmp_path):
    state = {"params": jnp.ones(2)}
    snapshot = ss.Snapshot(tmp_path / "{step}", ss.Every(1))
    with ss.Tracker([snapshot], controls=JaxControls(state)) as tracker:
        for value in tracker.steps([1.0, math.nan, 3.0]):
            state["params"] = jnp.full(2, value)
            tracker.record()
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == ["1", "3"]
    (warning,) = [one.getMessage() for one in caplog.records if one.levelname == "WARNING"]
    assert "['params'] holds nan" in warning


def test_orbax_reads_what_stage_writes_in_many_chunks_and_batches(caplog, monkeypatch, tmp_path):
    monkeypatch.setattr(writer, "_CHUNK_BYTES", 200)
    monkeypatch.setattr(writer, "_SMALLEST_BATCH_BYTES", 256)
    expected = {"odd": np.arange(120.0, dtype="f4").reshape(5, 24), "zeros": np.zeros(64, "i4")}
    expected.update(one=np.float32(3), flags=np.array([True, False]))
    state = jax.tree.map(jnp.array, expected)
    target = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
    write = JaxControls(state).stage()
    jax.tree.map(lambda array: array.delete(), state)
    write(str(tmp_path / "model"))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.metadata(tmp_path / "model")
        assert not [one for one in caplog.records if one.levelname == "WARNING"]
        np.testing.assert_equal(checkpointer.restore(tmp_path / "model"), expected)
        placed = checkpointer.restore(tmp_path / "model", target)
    assert placed["odd"].devices() == {DEVICE}
    np.testing.assert_equal(jax.device_get(placed), expected)
    with pytest.raises(ValueError, match="already exists"):
        write(str(tmp_path / "model"))


def test_what_a_subclass_adds_to_its_part_is_saved(tmp_path):
    class Noting(JaxControls):
        def save_part(self, path):
            super().save_part(path)
            Path(path).with_name("note").touch()

    with ss.Tracker([ss.Snapshot(tmp_path / "s", ss.At(1))], controls=Noting(new_state())) as run:
        run.record()
        settle(run)
    assert (tmp_path / "s/note").exists()
