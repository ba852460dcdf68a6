"""The host's time for 1, 10 and 100 JAX scalars a step, from `record` to a `History`."""

from functools import partial

import jax

import stepsignal as ss
from harness import measure, print_ratio, print_times

STEPS = 1000


def record(values):
    with ss.Tracker([ss.History()]) as tracker:
        for _ in range(STEPS):
            tracker.record(values)


rows = {n: {f"value{i}": jax.numpy.float32(i) for i in range(n)} for n in (1, 10, 100)}
times = measure({n: partial(record, values) for n, values in rows.items()})
print_times(times, STEPS)
for count, target in ((10, 2), (100, 6)):
    print_ratio(f"{count} JAX scalars / one", times[count], times[1], at_most=target)
