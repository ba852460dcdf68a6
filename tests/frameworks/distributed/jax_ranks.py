"""jax.distributed on loopback. As a script: a sharded array is saved, and resumed."""

import os
import sys

import jax
import numpy as np

import stepsignal as ss
from stepsignal.adapters.jax import DistributedGroup, JaxControls


def start():
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.config.update("jax_enable_preemption_service", False)  # or SIGTERM is JAX's
    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(
        address,
        int(os.environ["SIZE"]),
        int(os.environ["PLACE"]),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=10 if "death" in sys.argv else 100,
        shutdown_timeout_seconds=10 if "death" in sys.argv else 100,
    )


if __name__ == "__main__":
    start()
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["data"])
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    for total in (2, 5):
        weights = jax.make_array_from_callback((4,), sharding, np.arange(4.0).__getitem__)
        state = {"params": weights, "key": jax.random.key(0), "lr": 1.0}
        callbacks = [ss.Resume("last"), ss.Snapshot("last", ss.AtEnd())]
        options = {"controls": JaxControls(state), "group": DistributedGroup()}
        with ss.Tracker(callbacks, total_steps=total, **options) as tracker:
            for _ in tracker.steps():
                state["params"] *= 2
                tracker.record(loss=state["params"].sum())
    assert tracker.latest["loss"] == 6 * 2**5
    assert state["params"].addressable_data(0)[1] == (2 * jax.process_index() + 1) * 2**5
