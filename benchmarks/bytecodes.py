"""Count the Python bytecodes that the library runs for one step.

Unlike a time, the count hardly depends on the machine, so it shows a change of a percent or two.
It does depend on the version of Python. To compare two commits, run this on both.
"""

import sys
import tempfile

import stepsignal as ss

STEPS = 5000


class EveryStep(ss.Callback):
    def on_step_end(self, tracker):
        pass


def record(tracker):
    for _ in range(STEPS):
        tracker.record(loss=0.5)


def steps(tracker):
    for _ in tracker.steps(range(STEPS)):
        tracker.record(loss=0.5)


def add(tracker):
    for _ in range(STEPS):
        tracker.add(tokens=8)
        tracker.record(loss=0.5)


def safe_point(tracker):
    for _ in range(STEPS):
        tracker.record(loss=0.5)
        tracker.safe_point()


def trackers(folder):
    """The clock closes no window here, since tracing slows the steps down."""
    yield "History", ss.Tracker([ss.History()], flush_every=100)
    saving = [ss.Snapshot(folder, ss.Every(10**6)), ss.StopWhen(ss.Above("loss", 1))]
    controls = ss.Controls(save=print)
    yield "actions", ss.Tracker([ss.History(), *saving], flush_every=100, controls=controls)
    yield "on_step_end", ss.Tracker([ss.History(), EveryStep()], flush_every=100)
    yield "flush_every=1", ss.Tracker([ss.History()], flush_every=1)


def count(loop, tracker):
    total = 0

    def trace(frame, event, argument):
        nonlocal total
        frame.f_trace_opcodes = frame.f_code.co_filename != __file__
        total += event == "opcode"
        return trace

    with tracker:
        loop(tracker)  # the first steps do work that is done only once
        sys.settrace(trace)
        loop(tracker)
        sys.settrace(None)
    return total / STEPS


def main():
    for loop in (record, steps, add, safe_point):
        with tempfile.TemporaryDirectory() as folder:
            counts = [f"{name} {count(loop, tracker):.1f}" for name, tracker in trackers(folder)]
        print(f"{loop.__name__:<12}", ", ".join(counts))


if __name__ == "__main__":
    main()
