"""jax.distributed on loopback. As a script: sharded arrays are saved in several ways."""

import json
import os
import sys
import threading
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import stepsignal as ss
from stepsignal.adapters.jax import DistributedGroup, JaxControls
from stepsignal.storage.snapshots.worker import Job
from stores import Calls, join_toy_store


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


double = jax.jit(lambda weights: weights * 2, donate_argnums=0)


def spread(values, *axes):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["data"])
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
    array = np.array(values, "f4")
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def train(path, trigger, total, values=(0, 1, 2, 3), kind=JaxControls, after_step=None):
    """Double the weights at each step. Return the step at which this training began."""
    state = {"params": spread(values, "data"), "everywhere": spread([1] * 4)}
    state.update(key=jax.random.key(0), lr=1.0)
    callbacks = [ss.Resume(path), ss.Snapshot(path, trigger)]
    options = {"controls": kind(state), "group": DistributedGroup()}
    with ss.Tracker(callbacks, total_steps=total, **options) as tracker:
        first = tracker.step
        for _ in tracker.steps():
            state.update({name: double(state[name]) for name in ("params", "everywhere")})
            tracker.record(loss=state["params"].sum())
            if after_step is not None:
                after_step(tracker)
    own = np.array(values).reshape(2, 2)[jax.process_index()]
    assert tracker.latest["loss"] == sum(values) * 2**total
    assert state["params"].addressable_data(0).tolist() == (own * 2**total).tolist()
    assert state["everywhere"].addressable_data(0).tolist() == [2**total] * 4
    return first


def on_rank_1(target, replacement):
    return mock.patch(target, replacement) if jax.process_index() == 1 else nullcontext()


def save_at_the_end():
    assert [train("last", ss.AtEnd(), total) for total in (2, 5)] == [0, 2]


def train_on_while_rank_1_is_held_back():
    def after_step(tracker):
        assert not os.path.exists("held")
        if tracker.step == 5:
            release.set()

    release, run = threading.Event(), Job.run
    with on_rank_1(f"{Job.__module__}.Job.run", lambda job: (release.wait(60), run(job))):
        train("held", ss.At(2), 5, after_step=after_step)
    assert train("held", ss.At(2), 5) == 2
    manifest = json.loads(Path("held/snapshot.json").read_text())
    of_rank_1 = {name: 1 for name in manifest["files"] if "ocdbt.process_1" in name}
    assert of_rank_1
    assert manifest["writers"] == of_rank_1


def save_shards_of_an_odd_length_that_exceed_a_chunk():
    values = np.arange(60, dtype="f4").reshape(10, 6)
    state = {"params": spread(values, "data")}
    with mock.patch("stepsignal.adapters.jax.writer._CHUNK_BYTES", 48):
        JaxControls(state).save_part(os.path.abspath("model"))
    state = {"params": spread(0 * values)}
    JaxControls(state).load(os.path.abspath("model"))
    assert state["params"].addressable_data(0).tolist() == values.tolist()


def have_no_room_on_rank_1():
    with on_rank_1("stepsignal.actions.capture.available_bytes", lambda: 0):
        assert [train("tight", ss.At(2), 3) for _ in range(2)] == [0, 2]


def overflow_on_rank_1():
    state = {"params": spread([0] * 4, "data")}
    options = {"controls": JaxControls(state), "group": DistributedGroup()}
    with ss.Tracker([ss.Snapshot("broken", ss.At(1))], **options) as tracker:
        for _ in tracker.steps(range(2)):
            state["params"] = spread([0, 0, 0, np.inf], "data")
            tracker.record()
    assert not os.path.exists("broken")


class OwnPart(JaxControls):
    """Its parts are written from the loop, since it has its own `save_part`."""

    def save_part(self, path):
        super().save_part(path)


def save_through_a_subclass():
    assert [train("own", ss.At(2), 3, kind=OwnPart) for _ in range(2)] == [0, 2]


def save_at_a_url():
    url = join_toy_store()
    for kind, trigger in ((JaxControls, ss.At(2)), (JaxControls, ss.AtEnd()), (OwnPart, ss.At(2))):
        path = f"{url}/{kind.__name__}-{type(trigger).__name__}"
        assert [train(path, trigger, total, kind=kind) for total in (2, 3)] == [0, 2]


def download_only_the_shards_that_are_needed():
    """The arrays are large and random, since Orbax keeps small chunks inside its index."""
    values = np.random.default_rng(0).random((64, 64), "f4")
    path, calls, rank = f"{join_toy_store()}/large", Calls(), jax.process_index()

    def run(callback, array, *axes):
        state = {"params": spread(array, *axes), "everywhere": spread(-array)}
        with ss.Tracker([callback], controls=JaxControls(state), group=DistributedGroup()) as run:
            run.record()
        for name, sign in (("params", 1), ("everywhere", -1)):
            (shard,) = state[name].addressable_shards
            assert shard.data.tolist() == (sign * values[shard.index]).tolist()

    def writers_of(verb):
        urls = "".join(calls.urls(verb))
        return [n for n in (0, 1) if f"ocdbt.process_{n}/split/" in urls]

    run(ss.Snapshot(path, ss.At(1)), values, "data")
    assert writers_of("write") == [rank]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the callbacks have changed")
        run(ss.Resume(path), 0 * values, "data")
        assert writers_of("download") == [rank]
        run(ss.Resume(path), 0 * values, None, "data")
        assert writers_of("download") == [0, 1]


def fail_to_write_on_rank_1():
    full = mock.Mock(side_effect=OSError("the disk is full"))
    failing = partial(pytest.raises, (OSError, RuntimeError), match="disk is full|failed to write")
    with on_rank_1("stepsignal.adapters.jax.writer.write_part", full):
        for trigger, kind in (
            (ss.At(1), JaxControls),
            (ss.AtEnd(), JaxControls),
            (ss.At(1), OwnPart),
        ):
            with failing():
                train("full", trigger, 3, kind=kind)
        with on_rank_1("stepsignal.actions.capture.available_bytes", lambda: 0), failing():
            train("full", ss.At(1), 3)
    assert not os.path.exists("full")


if __name__ == "__main__":
    start()
    save_at_the_end()
    train_on_while_rank_1_is_held_back()
    save_shards_of_an_odd_length_that_exceed_a_chunk()
    have_no_room_on_rank_1()
    overflow_on_rank_1()
    save_through_a_subclass()
    save_at_a_url()
    download_only_the_shards_that_are_needed()
    fail_to_write_on_rank_1()
