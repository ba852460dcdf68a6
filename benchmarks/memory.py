"""Growth of peak memory from 200,000 to 2,000,000 steps into a run file."""

import os
import resource
import sys
import tempfile

import stepsignal as ss


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


with tempfile.TemporaryDirectory() as folder:
    peaks = []
    with ss.Tracker([ss.JsonLines(os.path.join(folder, "run.jsonl"))]) as tracker:
        for until in (200_000, 2_000_000):
            for step in range(tracker.step, until):
                tracker.record(loss=1 / (step + 1))
            peaks.append(peak_megabytes())

growth = peaks[1] - peaks[0]
print(f"memory growth: {growth:.2f} MB; target under 5: {'met' if growth < 5 else 'MISSED'}")
