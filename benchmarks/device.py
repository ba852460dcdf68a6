"""What logging adds to an asynchronous training loop: device.py jax|jax-short|cuda.

Another PyTorch device may stand for cuda. With cpu, it only shows that the code runs.
"""

import sys
import tempfile
import time
from collections import deque
from functools import partial
from itertools import product

import stepsignal as ss
from harness import measure, print_ratio, print_times, spread

IS_TRIAL = sys.argv[1] == "cpu"
STEPS, REPEATS = (4, 2) if IS_TRIAL else (200, 21 if sys.argv[1].startswith("jax") else 7)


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
        return {"loss": loss}

    # The next step may donate a value, so whatever keeps one must at least copy it.
    copy, copies = jax.jit(jax.numpy.copy), deque(maxlen=100)
    peers = {"a bare copy": lambda values: copies.append(copy(values["loss"]))}
    return step, lambda: state[0].block_until_ready(), target, peers


def on_torch(device, count, is_compiled):
    import torch

    width, rows = (32, 8) if IS_TRIAL else (1024, 2048)
    layers = [part for _ in range(4) for part in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    model, inputs = torch.nn.Sequential(*layers).to(device), torch.randn(rows, width, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    names = [f"unit{index}" for index in range(count - 1)]

    def forward(inputs):
        outputs = model(inputs)
        return outputs.square().mean(), outputs.detach()[0, : len(names)].clone()

    if is_compiled:
        torch.compiler.reset()
        forward = torch.compile(forward, mode="reduce-overhead", fullgraph=True)

    def step():
        """Every case computes the values, so that only logging them makes a difference."""
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss, others = forward(inputs)
        loss.backward()
        optimizer.step()
        return {"loss": loss.detach(), **dict(zip(names, others.unbind()))}

    step()
    if torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] and device == "cuda":
        sys.exit("Inductor has skipped CUDA graphs; TORCH_LOGS=cudagraphs says why.")
    return step, getattr(torch, device).synchronize, 1.02, {}


def compare(step, wait, target, peers):
    def loop(keep=lambda values: None):
        start = time.perf_counter()
        for _ in range(STEPS):
            keep(step())
        wait()
        return time.perf_counter() - start

    def tracked(**options):
        with tempfile.TemporaryDirectory() as folder:
            tracker = ss.Tracker([ss.JsonLines(f"{folder}/run")], start_step=99, **options)
            with tracker:
                # This closes the first window, for which a run of any length pays only once.
                tracker.record(**step())
                seconds = loop(lambda values: tracker.record(**values))
                start = time.perf_counter()
                tracker.flush()
                return seconds + time.perf_counter() - start

    cases = {
        "default settings": tracked,
        "no logging": loop,
        **{name: partial(loop, keep) for name, keep in peers.items()},
        "overlap": partial(tracked, overlap=True),
        "float(loss)": partial(loop, lambda values: [*map(float, values.values())]),
    }
    times = measure(cases, REPEATS)
    if IS_TRIAL:
        print("  It runs. On the CPU its times mean nothing.")
        return
    print_times(times, STEPS)
    label = "default settings / no logging"
    print_ratio(label, times["default settings"], times["no logging"], at_most=target)
    for name in (*peers, "overlap", "float(loss)"):
        ratios = [own / bare for own, bare in zip(times[name], times["no logging"])]
        print(f"{name} / no logging: {spread(ratios, 3)}")


def compare_on_torch(device):
    import torch

    if not getattr(torch, device).is_available():
        print(f"The benchmark is not run: there is no {device} device.")
        return
    for is_compiled, count in product((False, True), (1, 20)):
        print(f"{'reduce-overhead' if is_compiled else 'eager'}, {count} a step:")
        compare(*on_torch(device, count, is_compiled))


# With 2 ms of input wait, the first is bound by its computing and the second by the host.
ON_JAX = {"jax": (512, 1.04), "jax-short": (128, 1.05)}
if sys.argv[1] in ON_JAX:
    compare(*on_jax(*ON_JAX[sys.argv[1]]))
else:
    compare_on_torch(sys.argv[1])
