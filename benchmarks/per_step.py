"""What recording one CPU tensor a step costs, beside doing it by hand and beside Ignite."""

import json
import os
import tempfile
import time

import torch
from ignite.engine import Engine, Events

import stepsignal as ss
from harness import measure, print_ratio, print_times

STEPS = 50_000
LOSSES = list(torch.rand(STEPS))


def record_into(sink):
    with ss.Tracker([sink]) as tracker:
        for loss in LOSSES:
            tracker.record(loss=loss)


def json_lines():
    with tempfile.TemporaryDirectory() as folder:
        record_into(ss.JsonLines(os.path.join(folder, "run.jsonl")))


def by_hand():
    with tempfile.TemporaryDirectory() as folder, open(os.path.join(folder, "run"), "w") as file:
        for step, loss in enumerate(LOSSES, 1):
            row = {"step": step, "epoch": 0, "phase": "train", "time": time.time()}
            row["loss"] = loss.item()
            file.write(json.dumps(row) + "\n")


def ignite():
    kept = []
    engine = Engine(lambda engine, loss: loss)
    engine.add_event_handler(
        Events.ITERATION_COMPLETED, lambda engine: kept.append(engine.state.output.item())
    )
    engine.run(LOSSES)


times = measure(
    {
        "JsonLines": json_lines,
        "by hand": by_hand,
        "History": lambda: record_into(ss.History()),
        "Ignite": ignite,
    }
)
print_times(times, STEPS)
print_ratio("JsonLines / by hand", times["JsonLines"], times["by hand"], at_most=1)
print_ratio("Ignite / History", times["Ignite"], times["History"], at_least=4)
