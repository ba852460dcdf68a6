"""Ways to keep a step's values. Each is given the steps, as dicts of CPU tensors, and a folder."""

import json
import logging
import os
import time
import warnings

os.environ["KERAS_BACKEND"] = "torch"

import keras
import lightning
import pytorch_pfn_extras as ppe
import torch
from ignite.engine import Engine, Events
from torch.utils.tensorboard import SummaryWriter

import stepsignal as ss
from harness import record_each

logging.disable(logging.WARNING)
warnings.simplefilter("ignore")


def history(steps, callbacks, folder):
    with ss.Tracker([ss.History() for _ in range(callbacks)]) as tracker:
        record_each(tracker, steps)


def json_lines(steps, callbacks, folder):
    """Even a lone value is given in a mapping here, as `by_hand` gets it."""
    with ss.Tracker([ss.JsonLines(f"{folder}/{index}") for index in range(callbacks)]) as tracker:
        for values in steps:
            tracker.record(values)


def by_hand(steps, callbacks, folder, every=1):
    for index in range(callbacks):
        with open(f"{folder}/{index}", "w") as file:
            for step, values in enumerate(steps, 1):
                if step % every == 0:
                    row = {"step": step, "epoch": 0, "phase": "train", "time": time.time()}
                    for name in values:
                        row[name] = values[name].item()
                    file.write(json.dumps(row) + "\n")


def by_hand_every_tenth(steps, callbacks, folder):
    by_hand(steps, callbacks, folder, every=10)


def ignite(steps, callbacks, folder):
    engine, kept = Engine(lambda engine, values: values), []

    def keep(engine):
        for value in engine.state.output.values():
            kept.append(value.item())

    for _ in range(callbacks):
        engine.add_event_handler(Events.ITERATION_COMPLETED, keep)
    engine.run(steps)


def pfn_extras(steps, callbacks, folder):
    manager = ppe.training.ExtensionsManager({}, {}, 1, iters_per_epoch=len(steps), out_dir=folder)
    for index in range(callbacks):
        report = ppe.training.extensions.LogReport(trigger=(100, "iteration"), filename=str(index))
        manager.extend(report)
    for values in steps:
        with manager.run_iteration():
            ppe.reporting.report(values)


class _Logs(lightning.LightningModule):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.automatic_optimization = steps, False

    def on_train_start(self):
        self.start = time.perf_counter()

    def training_step(self, index):
        self.log_dict(self.steps[index])

    def configure_optimizers(self):
        return []


def lightning_csv(steps, callbacks, folder):
    module = _Logs(steps)
    loggers = [lightning.pytorch.loggers.CSVLogger(folder, str(n)) for n in range(callbacks)]
    quiet = ("enable_progress_bar", "enable_checkpointing", "enable_model_summary")
    options = {"accelerator": "cpu", "max_epochs": 1, **dict.fromkeys(quiet, False)}
    trainer = lightning.Trainer(logger=loggers, log_every_n_steps=1, **options)
    trainer.fit(module, torch.utils.data.DataLoader(range(len(steps)), None))
    return time.perf_counter() - module.start


class _Keeps(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.kept = []

    def on_train_batch_end(self, batch, logs=None):
        self.kept.append(logs)


def keras_list(steps, callbacks, folder):
    listeners = keras.callbacks.CallbackList([_Keeps() for _ in range(callbacks)])
    listeners.on_train_begin()
    for step, values in enumerate(steps):
        listeners.on_train_batch_begin(step)
        listeners.on_train_batch_end(step, values)
    listeners.on_train_end()


def summary_writer(steps, callbacks, folder):
    for index in range(callbacks):
        with SummaryWriter(f"{folder}/{index}") as writer:
            for step, values in enumerate(steps, 1):
                for name, value in values.items():
                    writer.add_scalar(name, value, step)


#: Name, what it keeps, the function, and how many values one timed run of it gets.
PEERS = [
    ("stepsignal, `History`", "every step, in memory", history, 50_000),
    ("stepsignal, `JsonLines`", "every step, in a file", json_lines, 50_000),
    ("By hand, `item()` and `json.dumps`", "every step, in a file", by_hand, 50_000),
    ("By hand, every tenth step", "samples, in a file", by_hand_every_tenth, 50_000),
    ("Ignite, a handler with `item()`", "every step, in memory", ignite, 50_000),
    ("pytorch-pfn-extras, `LogReport`", "means of 100 steps, in a file", pfn_extras, 3000),
    ("Lightning, `log_dict` and `CSVLogger`", "every step, in a file", lightning_csv, 300),
    ("Keras, `CallbackList`", "every step in memory; in `fit`, running means", keras_list, 3000),
    ("`SummaryWriter.add_scalar`", "every step, in a file", summary_writer, 300),
]
