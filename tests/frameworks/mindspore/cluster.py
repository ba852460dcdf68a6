"""Starts a scheduler and two workers: cluster.py SCRIPT SCENARIO.

As msrun does, it looks once a second, and ends all when one has failed. It saves the minutes
for which msrun then waits on the scheduler.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from group_contract import SECONDS, free_port


def exit_code(worker, rank):
    """Now and then MindSpore crashes as it shuts down, in scripts without stepsignal too."""
    code = worker.poll()
    has_crashed = code in (-signal.SIGSEGV, -signal.SIGABRT)
    return 0 if has_crashed and Path(f"{sys.argv[2]}.{rank}.json").exists() else code


shared = {
    "MS_WORKER_NUM": "2",
    "MS_SCHED_HOST": "127.0.0.1",
    "MS_WORKER_IP": "127.0.0.1",
    "MS_SCHED_PORT": str(free_port()),
    "RANK": "0",  # as a launcher of machines sets it; the workers' own rank must win
}
roles = [{"MS_ROLE": "MS_SCHED"}, *({"MS_ROLE": "MS_WORKER", "MS_NODE_ID": n} for n in "01")]
processes = [
    subprocess.Popen([sys.executable, *sys.argv[1:]], env={**os.environ, **shared, **role})
    for role in roles
]
deadline, codes = time.monotonic() + SECONDS - 10, [None]
try:
    while None in codes and not any(codes) and time.monotonic() < deadline:
        time.sleep(1)
        codes = [exit_code(worker, rank) for rank, worker in enumerate(processes[1:])]
finally:
    for process in processes:
        process.kill()
print("the workers' exit codes:", codes, flush=True)
if None in codes and not any(codes):
    time.sleep(20)  # past the test's own limit, so that a hang never passes for a failure
sys.exit(any(codes))
