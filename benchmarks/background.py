"""What a snapshot of 400 MB costs a PyTorch loop: background.py cpu|cuda.

It measures the loop's wait beside its peers, and how much a write slows the steps that run
meanwhile. On the CPU, those steps sleep where they would wait for a device.
"""

import shutil
import sys
import tempfile
import threading
import time
import warnings
from contextlib import ExitStack
from itertools import count

import torch
from torch.distributed import checkpoint

from harness import measure, print_ratio, spread
from saving_run import Run, synchronize, timed
from stepsignal.adapters.torch import TorchControls

DEVICE = sys.argv[1]
if not getattr(torch, DEVICE).is_available():
    print(f"The benchmark is not run: there is no {DEVICE} device.")
    sys.exit()
warnings.filterwarnings("ignore", "torch.distributed is")  # it says that there is one process

layers = (torch.nn.Linear(1000, 1000) for _ in range(33))
model = torch.nn.Sequential(*layers).to(DEVICE)
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(1000, device=DEVICE)).sum().backward()
optimizer.step()
moments = [one for state in optimizer.state.values() for one in state.values() if one.ndim]
tensors = [*model.state_dict().values(), *moments]
ready = [torch.zeros(one.shape, pin_memory=DEVICE == "cuda") for one in tensors]


def bare_copy():
    for target, source in zip(ready, tensors):
        target.copy_(source, non_blocking=True)


def blocking_part_of_async_save(folder):
    start = time.perf_counter()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    future = checkpoint.async_save(state, checkpoint_id=folder, no_dist=True)
    seconds = time.perf_counter() - start
    future.result()
    shutil.rmtree(folder)
    return seconds


def compare_waits(run, in_loop, folder):
    print(f"  the first save, which allocates the buffers: {run.wait_of_one_save() * 1e3:.0f} ms")
    cases = {
        "a snapshot": run.wait_of_one_save,
        "a bare copy": lambda: timed(bare_copy),
        "async_save": lambda: blocking_part_of_async_save(f"{folder}/peer"),
        "background=False": in_loop.wait_of_one_save,
    }
    times = measure(cases, 9)
    for name, seconds in times.items():
        print(f"  {name:<20} {spread([one * 1e3 for one in seconds], 1)} ms")
    own = times["a snapshot"]
    print_ratio("the loop's wait / a bare copy", own, times["a bare copy"], at_most=2)
    print_ratio("the loop's wait / that of async_save", own, times["async_save"], at_most=0.5)


def compare_steps(run, label, step):
    """Time the steps during a write, and then as many without one."""

    def seconds_of(steps):
        start = time.perf_counter()
        number = sum(1 for _ in steps if run.step(step()) is None)
        synchronize()
        return (time.perf_counter() - start) / number, number

    def until_whole():
        for number in count():
            if number and not any(
                one.name == "stepsignal-snapshot" for one in threading.enumerate()
            ):
                return
            yield

    during, without = [], []
    seconds_of(range(10))
    for _ in range(9):
        run.begin_save()
        seconds, number = seconds_of(until_whole())
        during.append(seconds)
        without.append(seconds_of(range(number))[0])
    print(f"  {label}: {spread([one * 1e3 for one in without])} ms a step")
    print_ratio("steps during a write / steps without one", during, without, at_most=1.1)


def torch_step(width, rows, waits):
    layers = [part for _ in range(4) for part in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    small, inputs = torch.nn.Sequential(*layers).to(DEVICE), torch.randn(rows, width, device=DEVICE)
    updates = torch.optim.SGD(small.parameters(), 0.01)

    def step():
        updates.zero_grad()
        loss = small(inputs).square().mean()
        loss.backward()
        updates.step()
        time.sleep(waits)
        return loss.detach()

    return step


with tempfile.TemporaryDirectory() as folder, ExitStack() as runs:
    controls = TorchControls(model=model, optimizer=optimizer)
    run, in_loop = Run(f"{folder}/default", controls), Run(f"{folder}/loop", controls, False)
    for each in (run, in_loop):
        runs.enter_context(each.tracker)
        each.step()
    print(f"  {sum(one.nbytes for one in tensors) / 1e6:.0f} MB in {len(tensors)} tensors")
    compare_waits(run, in_loop, folder)
    if DEVICE == "cpu":
        compare_steps(run, "a tiny model, and a wait of 10 ms", torch_step(16, 4, 0.01))
    else:
        compare_steps(run, "the device sets the pace", torch_step(4096, 2048, 0))
        compare_steps(run, "the host sets the pace, which has no target", torch_step(64, 8, 0))
