"""Starts a scheduler and two workers: cluster.py SCRIPT ARGUMENTS.

As msrun does, it looks once a second, and ends all when one has failed. It saves the minutes
for which msrun then waits on the scheduler.
"""

import os
import subprocess
import sys
import time

from group_contract import SECONDS, free_port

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
        codes = [worker.poll() for worker in processes[1:]]
finally:
    for process in processes:
        process.kill()
if None in codes and not any(codes):
    time.sleep(20)  # past the test's own limit, so that a hang never passes for a failure
sys.exit(any(codes))
