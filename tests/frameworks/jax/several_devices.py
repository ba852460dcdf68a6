"""Run by test_jax_arrays.py, since the number of devices is for a whole process."""

import contextlib
import os

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import stepsignal as ss
from stepsignal.adapters.jax import JaxControls

devices = jax.devices()
first, second = Mesh(devices[:2], "x"), Mesh(devices[2:], "x")
has_set_mesh = hasattr(jax, "set_mesh")

for scope in (contextlib.nullcontext, *[lambda: jax.set_mesh(first)] * has_set_mesh):
    state, history = {"lr": jax.device_put(1.0, devices[3])}, ss.History()
    callbacks = [history, ss.OptimizerSettings("lr"), ss.Decay("lr", 0.5, ss.Every(1))]
    with scope(), ss.Tracker(callbacks, controls=JaxControls(state), overlap=True) as tracker:
        for step in range(3):  # the first shows what JAX refuses
            near, far = (jax.device_put(step + n, devices[n]) for n in (0, 3))
            split = jax.device_put(np.arange(2) + step, NamedSharding(second, PartitionSpec("x")))
            tracker.record(near=near, far=far, both=[near, far], split=split)
            for array in (near, far, split):
                array.delete()
    assert {name: history.window()[name].tolist() for name in history.window().names} == {
        "near": [0, 1, 2],
        "far": [3, 4, 5],
        "both": [[0, 3], [1, 4], [2, 5]],
        "split": [[0, 1], [1, 2], [2, 3]],
        "lr": [1, 0.5, 0.25],
    }
    assert state["lr"].devices() == {devices[3]}

# Arrays that are split, replicated or made by pmap are saved, and loaded onto another layout.
grid, whole = Mesh(np.reshape(devices, (2, 2)), ("x", "y")), np.arange(32.0).reshape(4, 8)
specs = [PartitionSpec(*axes) for axes in (("x", "y"), (None, "y"), ())]
arrays = [jax.device_put(whole, NamedSharding(grid, spec)) for spec in specs]
state = {"params": [*arrays, jax.pmap(lambda row: row)(whole)]}
with jax.set_mesh(grid) if has_set_mesh else contextlib.nullcontext():
    write = JaxControls(state).stage()
write(os.path.abspath("model"))
sharding = NamedSharding(second, PartitionSpec("x"))
state = {"params": [jax.device_put(0 * whole, sharding)] * 4}
controls = JaxControls(state)
controls.load(os.path.abspath("model"))
assert [(one.sharding, one.tolist()) for one in state["params"]] == [(sharding, whole.tolist())] * 4
state["params"] = jax.device_put(np.array([np.nan, np.inf]), sharding)
assert np.isnan(controls.find_non_finite()["['params']"])

if has_set_mesh:
    ref, history = jax.new_ref(jax.device_put(1.5, devices[2])), ss.History()
    with jax.set_mesh(jax.make_mesh((2,), ("x",))), ss.Tracker([history]) as tracker:
        tracker.record(ref=ref)
        ones = jax.device_put(np.ones(2), PartitionSpec("x"))
        parts = jax.numpy.dot(ones, ones, out_sharding=PartitionSpec(unreduced={"x"}))
        for row in ({"x": parts}, {"x": parts, "y": parts}):
            with pytest.raises(TypeError, match="'x'.*unreduced.*reshard"):
                tracker.record(row)
        tracker.record(ref=jax.reshard(parts, PartitionSpec()))
    assert history.window()["ref"].tolist() == [1.5, 2]
