"""Interleaved repeats, so that a busy moment on the machine hits every case alike."""

import gc
import statistics
from time import perf_counter


def measure(cases, repeats=15):
    """Time each case in turn, again and again. A case may return its own time instead."""
    times = {name: [] for name in cases}
    for repeat in range(repeats + 1):
        for name in list(cases)[:: 1 if repeat % 2 else -1]:
            gc.collect()
            start = perf_counter()
            own = cases[name]()
            elapsed = perf_counter() - start
            if repeat:  # the first round warms up
                times[name].append(own if isinstance(own, float) else elapsed)
    return times


def record_each(tracker, steps):
    """A lone loss goes by its keyword, as users give it."""
    if len(steps[0]) == 1:
        for values in steps:
            tracker.record(loss=values["loss"])
    else:
        for values in steps:
            tracker.record(values)


def spread(values, digits=2):
    low, median, high = statistics.quantiles(values, n=4)
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def print_times(times, steps):
    for name, seconds in times.items():
        print(f"  {name:<48} {spread([one / steps * 1e6 for one in seconds])} µs a step")


def print_ratio(label, above, below, *, at_most=None, at_least=None):
    """Print the median and quartiles of the ratios within each round, beside the target."""
    ratios = [a / b for a, b in zip(above, below)]
    median = statistics.median(ratios)
    met = median <= at_most if at_least is None else median >= at_least
    target = f"at most {at_most}" if at_least is None else f"at least {at_least}"
    print(f"{label}: {spread(ratios, 3)}; target {target}: {'met' if met else 'MISSED'}")
