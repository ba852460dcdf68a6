"""What the monitors add to a run file, and gradient norms beside clip_grad_norm_."""

import tempfile
from functools import partial
from time import perf_counter

import torch

import stepsignal as ss
from harness import measure, print_ratio, print_times, record_each
from stepsignal.adapters.torch import TorchControls


def monitors():
    spike = ss.when(ss.Spike())(lambda tracker: None)
    return [ss.Throughput("tokens"), ss.MovingMean("loss", 100), ss.Total("tokens"), spike]


def seconds_to_record(steps, more):
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [ss.JsonLines(f"{folder}/run.jsonl"), *more()]
        with ss.Tracker(callbacks) as tracker:
            start = perf_counter()
            record_each(tracker, steps)
            return perf_counter() - start


names = ["loss", *(f"value{index}" for index in range(1, 9))]
steps = [dict(zip(names, row), tokens=torch.tensor(512)) for row in 3 + torch.randn(10_000, 9) / 10]
cases = {"with monitors": monitors, "the file alone": list}
times = measure({name: partial(seconds_to_record, steps, more) for name, more in cases.items()}, 21)
print_times(times, len(steps))
print_ratio("four monitors / ten values into a file", *times.values(), at_most=1.25)


class Idle(torch.optim.Optimizer):
    def step(self):
        pass


def seconds_to_step(model, callbacks, before_update=lambda: None):
    optimizer = Idle(model.parameters(), {"lr": 0.1})
    controls = TorchControls(model=model, optimizer=optimizer)
    with ss.Tracker([ss.History(), *callbacks], controls=controls) as tracker:
        start = perf_counter()
        for _ in tracker.steps(range(100)):
            before_update()
            optimizer.step()
            tracker.record()
        return perf_counter() - start


for layers, width in ((10, 32), (100, 128)):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    model(torch.randn(4, width)).sum().backward()
    clip = lambda model=model: torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)  # noqa: E731
    times = measure(
        {
            "neither": partial(seconds_to_step, model, []),
            "clip": partial(seconds_to_step, model, [], clip),
            "all": partial(seconds_to_step, model, [ss.GradientNorms()]),
            "per layer": partial(seconds_to_step, model, [ss.GradientNorms(per_layer=True)]),
        }
    )
    added = {name: [a - b for a, b in zip(own, times["neither"])] for name, own in times.items()}
    for name in ("all", "per layer"):
        label = f"{layers} layers: GradientNorms, {name} / clip_grad_norm_"
        print_ratio(label, added[name], added["clip"], at_most=1.1)
