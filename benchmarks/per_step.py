"""One table of what a step of CPU tensors costs, with no model, in stepsignal and its peers."""

import tempfile
from functools import partial
from time import perf_counter

import torch

from harness import measure, print_ratio, spread
from peers import PEERS, by_hand, json_lines

SHAPES = [(1, 1), (10, 1), (100, 1), (1, 10), (10, 10), (100, 10)]  # values, callbacks


def seconds_a_step(function, steps, callbacks):
    with tempfile.TemporaryDirectory() as folder:
        start = perf_counter()
        own = function(steps, callbacks, folder)
        return (own or perf_counter() - start) / len(steps)


def measure_shape(values, callbacks):
    names, cases = ["loss", *(f"value{index}" for index in range(1, values))], {}
    steps = [dict(zip(names, row)) for row in torch.rand(50_000 // values, values)]
    for _, _, function, budget in PEERS:
        count = max(budget // (values * callbacks), 200 if budget > 10_000 else 5)
        cases[function.__name__] = partial(seconds_a_step, function, steps[:count], callbacks)
    return measure(cases, repeats=21 if callbacks == 1 else 5)


torch.set_num_threads(1)
columns = [measure_shape(*shape) for shape in SHAPES]
print("| µs a step | keeps |", " | ".join(f"{v} x {c}" for v, c in SHAPES), "|")
print("|---" * (len(SHAPES) + 2) + "|")
for name, keeps, function, _ in PEERS:
    times = ([one * 1e6 for one in column[function.__name__]] for column in columns)
    cells = (spread(micros, digits=int(min(micros) < 20)) for micros in times)
    print(f"| {name} | {keeps} |", " | ".join(cells), "|")
for (values, _), times in zip(SHAPES[:3], columns):
    label = f"{values} in a mapping: JsonLines / by hand"
    print_ratio(label, times["json_lines"], times["by_hand"], at_most=0.6)
renamed = [{"accuracy": value} for value in torch.rand(50_000)]  # a lone loss has a shortcut
times = measure({one: partial(seconds_a_step, one, renamed, 1) for one in (json_lines, by_hand)})
print_ratio("1 that is not the loss", times[json_lines], times[by_hand], at_most=0.6)
print_ratio("1: Ignite / History", columns[0]["ignite"], columns[0]["history"], at_least=6)
for values, times, target in ((10, columns[1], 0.6), (100, columns[2], 1.1)):
    print_ratio(f"{values}: History / Ignite", times["history"], times["ignite"], at_most=target)
