"""How long a JAX loop loses to a snapshot of 400 MB, on whichever device JAX has.

Each case is also timed until the next step, which donates the state, is done. On the CPU, Orbax's
own save copies nothing, and that step pays for new memory instead.
"""

import tempfile
from functools import partial
from time import perf_counter

import jax
import numpy as np
import orbax.checkpoint as ocp

import stepsignal as ss
from harness import measure, print_ratio, spread
from stepsignal.adapters.jax import JaxControls
from stepsignal.layers.saves import Saves

LAYERS, WIDTH = 33, 1000
device = jax.devices()[0]
update = jax.jit(partial(jax.tree.map, lambda array: array * 0.999), donate_argnums=0)
weights = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32)
state = {
    name: [jax.numpy.asarray(weights) + layer for layer in range(LAYERS)]
    for name in ("params", "mu", "nu")
}
ready = [np.ones_like(weights) for _ in jax.tree.leaves(state)] if device.platform == "cpu" else []


def with_next_step(save):
    """Return the seconds of the call, and those until the next step is done."""
    start = perf_counter()
    save()
    returned = perf_counter()
    state.update(jax.block_until_ready(update(state)))
    return returned - start, perf_counter() - start


def bare_copy():
    if device.platform == "cpu":
        for target, array in zip(ready, jax.tree.leaves(state)):
            np.copyto(target, array)
    else:  # JAX's pool of pinned memory is the only ready buffer that a device can fill
        pinned = jax.sharding.SingleDeviceSharding(device, memory_kind="pinned_host")
        jax.block_until_ready(jax.device_put(state, pinned))


def orbax():
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        return with_next_step(partial(checkpointer.save, f"{folder}/model", state))


def snapshot(background):
    """Time the second save of a run, which finds the buffers ready."""
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [ss.Snapshot(f"{folder}/{{step}}", ss.Every(1), background=background)]
        with ss.Tracker(callbacks, controls=JaxControls(state)) as tracker:
            if background is None:
                tracker.record()
                Saves.of(tracker).settle(tracker)
            return with_next_step(tracker.record)


def noted(name, case):
    call, total = case()
    calls[name].append(call)
    return total


cases = {
    "a plain step": partial(with_next_step, lambda: None),
    "a bare copy": partial(with_next_step, bare_copy),
    "a snapshot": partial(snapshot, None),
    "background=False": partial(snapshot, False),
    "Orbax's asynchronous save": orbax,
}
calls = {name: [] for name in cases}
totals = measure({name: partial(noted, name, case) for name, case in cases.items()}, repeats=5)
print(f"On {device.device_kind}, the seconds of the call, and those until the next step is done:")
for name in cases:
    calls[name].pop(0)  # the first round warms up
    print(f"  {name:<28} {spread(calls[name], 3)}; {spread(totals[name], 3)}")
for name, most in (("a bare copy", 2), ("background=False", 0.1)):
    print_ratio(f"JAX: the loop's wait / {name}", calls["a snapshot"], calls[name], at_most=most)
peer = totals["Orbax's asynchronous save"]
print_ratio("JAX: with the next step / Orbax's own", totals["a snapshot"], peer, at_most=1)
