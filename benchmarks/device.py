"""What logging adds to an asynchronous training loop: device.py jax|jax-short|cuda."""

import sys
import tempfile
import time
from functools import partial

import stepsignal as ss
from harness import measure, print_ratio, print_times, spread

STEPS = 200


def on_jax(rows, target):
    import jax

    inputs = jax.random.normal(jax.random.key(0), (rows, 384))
    state = [jax.numpy.eye(384)]

    @partial(jax.jit, donate_argnums=0)
    def update(weights, inputs):
        loss, gradient = jax.value_and_grad(lambda w: (jax.nn.tanh(inputs @ w) ** 2).mean())(
            weights
        )
        return weights - 0.01 * gradient, loss

    def step():
        time.sleep(0.002)  # the input
        state[0], loss = update(state[0], inputs)
        return loss

    return step, lambda: state[0].block_until_ready(), target


def on_cuda():
    import torch

    if not torch.cuda.is_available():
        print("The CUDA benchmark is not run: there is no GPU.")
        sys.exit()
    layers = [part for _ in range(4) for part in (torch.nn.Linear(1024, 1024), torch.nn.ReLU())]
    model, inputs = torch.nn.Sequential(*layers).cuda(), torch.randn(2048, 1024, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, torch.cuda.synchronize, 1.02


# With 2 ms of input wait, the first is bound by its computing and the second by the host.
SETUPS = {
    "jax": partial(on_jax, 512, 1.03),
    "jax-short": partial(on_jax, 128, 1.05),
    "cuda": on_cuda,
}
step, wait, target = SETUPS[sys.argv[1]]()


def loop(keep=lambda loss: None):
    start = time.perf_counter()
    for _ in range(STEPS):
        keep(step())
    wait()
    return time.perf_counter() - start


def tracked(overlap):
    with tempfile.TemporaryDirectory() as folder:
        tracker = ss.Tracker([ss.JsonLines(f"{folder}/run")], overlap=overlap)
        with tracker:
            seconds = loop(lambda loss: tracker.record(loss=loss))
            start = time.perf_counter()
            tracker.flush()
            return seconds + time.perf_counter() - start


times = measure(
    {
        "overlap": partial(tracked, True),
        "no logging": loop,
        "no overlap": partial(tracked, False),
        "float(loss)": partial(loop, float),
    },
    repeats=21,
)
print_times(times, STEPS)
print_ratio("overlap / no logging", times["overlap"], times["no logging"], at_most=target)
for name in ("no overlap", "float(loss)"):
    ratios = [own / bare for own, bare in zip(times[name], times["no logging"])]
    print(f"{name} / no logging: {spread(ratios, 3)}")
