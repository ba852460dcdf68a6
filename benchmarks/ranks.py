"""Rank 0's merge for 1,000 simulated ranks; and, under torchrun, what a group adds to a step."""

import os
import pickle
from functools import partial
from time import perf_counter, sleep

import numpy as np

import stepsignal as ss
from harness import measure, print_ratio, print_times
from stepsignal.groups.averaging import Message, merge_messages
from stepsignal.groups.blocks import pack
from stepsignal.rows.rules import Rules

NAMES = [f"value{index}" for index in range(10)]


def merging():
    numbers, steps, rules = np.random.rand(1000, len(NAMES), 100), np.arange(100), Rules(None)
    blocks = [pack({("train", n): (steps, row) for n, row in zip(NAMES, own)}) for own in numbers]
    sent = [pickle.dumps(Message(("flush", 100), {}, None, 0.0, "", "{}", own)) for own in blocks]
    messages = list(map(pickle.loads, sent))
    times = measure(
        {
            "merge": lambda: merge_messages(rules, messages),
            "NumPy's mean": lambda: numbers.mean(axis=0),
            "decoding": lambda: list(map(pickle.loads, sent)),
        }
    )
    print({name: f"{np.median(own) * 1000:.1f} ms" for name, own in times.items()})
    print(f"a message has {len(sent[0])} bytes")
    print_ratio("merge / NumPy's mean", times["merge"], times["NumPy's mean"], at_most=10)


def stepping():
    from torch import distributed

    from stepsignal.adapters.torch import DistributedGroup

    def seconds(group):
        with ss.Tracker([ss.History()], group=group()) as tracker:
            distributed.barrier()
            start = perf_counter()
            for step in range(300):
                sleep(0.005)
                tracker.record(dict.fromkeys(NAMES, step + 0.5))
            return perf_counter() - start

    distributed.init_process_group("gloo")
    times = measure(
        {"a group": partial(seconds, DistributedGroup), "none": partial(seconds, ss.Group)}, 9
    )
    if distributed.get_rank() == 0:
        print_times(times, 300)
        print_ratio("with a group / without", *times.values(), at_most=1.03)
    distributed.destroy_process_group()


stepping() if "WORLD_SIZE" in os.environ else merging()
