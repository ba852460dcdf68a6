import socket
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stepsignal as ss
from helpers import check_demo, check_page, run_python
from stepsignal.testing import AdapterContract, Job


def train_step(state, x, momentum):
    loss, gradient = jax.value_and_grad(lambda weight: (weight * x) ** 2)(state[0])
    velocity = momentum * state[1] + gradient
    return jnp.stack([state[0] - state[2] * velocity, velocity, state[2]]), loss


class ArrayControls(ss.Controls):
    def __init__(self, job):
        self.state = jnp.array([job.weight, 0, job.lr])

    def scale(self, name, factor):
        if name != "lr":
            raise ValueError(f"{name!r} is not 'lr'")
        self.state = self.state.at[2].multiply(factor)

    def save(self, path):
        np.save(path, self.state)

    def load(self, path):
        self.state = jnp.asarray(np.load(path + ".npy"))

    def load_weights(self, path):
        self.state = self.state.at[0].set(np.load(path + ".npy")[0])


class TestJax(AdapterContract):
    step = staticmethod(jax.jit(train_step, donate_argnums=0))

    def train(self, tracker, job):
        model = ArrayControls(job)
        with tracker:
            tracker.begin("train", controls=model)
            for _ in tracker.epochs(job.epochs):
                for x in tracker.steps(job.batches):
                    job.before_step()
                    model.state, loss = self.step(model.state, x, job.momentum)
                    tracker.record(loss=loss)
                if job.validation:
                    losses = (model.state[0] * jnp.array(job.validation)) ** 2
                    with tracker.run("eval"):
                        for loss in tracker.steps(losses):
                            tracker.record(loss=loss)
                    tracker.report({"eval/loss": losses.mean()})


@pytest.mark.parametrize("overlap", [False, True])
def test_a_scan_with_donated_state_gives_every_step(overlap, tmp_path):
    job, history = Job(tmp_path), ss.History()
    scan = jax.jit(partial(jax.lax.scan, partial(train_step, momentum=0)), donate_argnums=0)
    state = ArrayControls(job).state
    with ss.Tracker([history], flush_every=4, overlap=overlap) as tracker:
        for _ in range(4):
            state, losses = scan(state, jnp.array(job.batches))
            tracker.record_loop(3, each={"loss": losses}, last={"state": state})
    window = history.window()
    assert window["loss"].tolist() == pytest.approx([*map(job.loss_of, range(1, 13))], rel=1e-4)
    assert window["state"][:, 0].tolist() == pytest.approx([*map(job.weight_after, (3, 6, 9, 12))])


@pytest.mark.skipif(jax.__version_info__ < (0, 5), reason="on the CPU, it waits for each step")
def test_a_window_that_the_clock_closes_does_not_wait(monkeypatch, tmp_path):
    monkeypatch.setattr("stepsignal.rows.schedule.DEFAULT_SECONDS", 0)  # each step closes one
    history, small, large = ss.History(), jnp.ones((1, 1)), jnp.ones((1024, 1024))

    @partial(jax.jit, donate_argnums=0)
    def step(count, ones):
        for _ in range(16):
            ones = ones @ ones / len(ones)
        return count + ones.min()

    with ss.Tracker([history, *ss.defaults(tmp_path, snapshot=None)]) as tracker:
        count = step(jnp.float32(0), small)
        tracker.record(loss=count, again=count)  # this compiles what holds the values
        tracker.flush()
        count = step(count, large)  # far more work than the host has until the assertions
        tracker.record(loss=count, again=count)
        tracker.record(loss=0.0)
        assert not count.is_ready()
        assert history.window()["loss"].tolist() == [1]
        step(count, small)
        jax.block_until_ready([one for one in jax.live_arrays() if not one.is_deleted()])
        tracker.record(loss=9.0)
        assert history.window()["loss"].tolist() == [1, 2, 0, 9]


@pytest.mark.own_process
def test_the_demo_and_the_manual(tmp_path):
    check_demo("jax", tmp_path)
    check_page("docs/mindspore-chainer-jax.md", tmp_path, "JAX", jax=10)


def test_sigterm_saves_and_the_preemption_handler_of_jax_still_works(tmp_path):
    code = """
    import os, signal, sys, time, jax
    from jax.experimental.multihost_utils import reached_preemption_sync_point
    import stepsignal as ss

    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(
        address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    controls = ss.Controls(save=lambda path: open(path, "w").close())
    with ss.Tracker([ss.Snapshot("{step}", ss.AtEnd())], controls=controls) as tracker:
        os.kill(os.getpid(), signal.SIGTERM)
        while not reached_preemption_sync_point(tracker.step):
            tracker.record()
            time.sleep(0.05)
        assert any(map(str.isdigit, os.listdir()))
    os.kill(os.getpid(), signal.SIGTERM)
    print("alive")
    """
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    result = run_python(code, tmp_path, port, timeout=60)
    assert result.stdout == "alive\n", result.stderr
