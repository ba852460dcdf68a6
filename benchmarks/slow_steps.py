"""How often the device runs dry in a loop of slow steps: slow_steps.py jax|cuda.

A step takes the device about 1.2 seconds, and its input takes the host 0.4. So the clock closes the
windows. The device has been idle during an input if it has nothing left to do when that is ready.
"""

import contextlib
import io
import sys
import tempfile
import time

import stepsignal as ss

STEPS, STEP_SECONDS, INPUT_SECONDS = 15, 1.2, 0.4


def on_jax():
    import jax

    @jax.jit
    def update(weights, rounds):
        weights = jax.lax.fori_loop(0, rounds, lambda _, w: jax.nn.tanh(w @ w), weights)
        return weights, weights.mean()

    state = [jax.numpy.ones((384, 384))]

    def step(rounds):
        state[0], loss = update(state[0], rounds)
        return loss, loss.is_ready

    return step


def on_cuda():
    import torch

    if not torch.cuda.is_available():
        print("The benchmark is not run: there is no cuda device.")
        sys.exit()
    weights = torch.ones(16384, 16384, device="cuda")  # few kernels, or their queue would fill

    def step(rounds):
        for _ in range(rounds):
            loss = (weights @ weights).mean()
        return loss, torch.cuda.current_stream().record_event().query

    return step


def rounds_in_a_step(step):
    """Return how many rounds of work take the device `STEP_SECONDS`."""
    float(step(1)[0])
    rounds = 1
    while True:
        start = time.perf_counter()
        float(step(rounds)[0])
        seconds = time.perf_counter() - start
        if seconds > STEP_SECONDS / 2:
            return round(rounds * STEP_SECONDS / seconds)
        rounds *= 2


def count_idle_inputs(step, rounds, keep):
    count = 0
    loss, is_done = step(rounds)
    for _ in range(STEPS):
        keep(loss)
        time.sleep(INPUT_SECONDS)
        count += is_done()
        loss, is_done = step(rounds)
    float(loss)
    return count


def count_with_defaults(step, rounds):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        tracker = ss.Tracker(ss.defaults(folder, snapshot=None))
        with tracker:
            return count_idle_inputs(step, rounds, lambda loss: tracker.record(loss=loss))


step = {"jax": on_jax, "cuda": on_cuda}[sys.argv[1]]()
rounds = rounds_in_a_step(step)
ours = count_with_defaults(step, rounds)
print(f"Steps of {STEPS} during whose input the device is idle:")
print(f"  default settings: {ours}; target none: {'MISSED' if ours else 'met'}")
print(f"  float(loss): {count_idle_inputs(step, rounds, float)}")
