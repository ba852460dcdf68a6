"""A LoRA snapshot of distilgpt2 against the Trainer's checkpoint, in bytes and in waiting."""

import tempfile
from pathlib import Path
from time import perf_counter

import peft
import torch
import transformers

import stepsignal as ss
from harness import print_ratio, spread
from stepsignal.adapters.torch import TorchControls
from stepsignal.adapters.transformers import TrackerCallback

SAVES = 15


def timed(seconds, function, *arguments):
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # the step's own work is no part of the wait
    start = perf_counter()
    function(*arguments)
    seconds.append(perf_counter() - start)


class TimedSnapshot(ss.Snapshot):
    seconds = []

    def act(self, tracker, controls):
        timed(self.seconds, super().act, tracker, controls)


class TimedTrainer(transformers.Trainer):
    seconds = []

    def _save_checkpoint(self, *arguments):
        timed(self.seconds, super()._save_checkpoint, *arguments)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(50_000, (64, 16))]
steps = 4 * (SAVES + 1)

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    # The two take turns, two steps apart, so that neither waits for the other's writing.
    arguments = transformers.TrainingArguments(
        name,
        max_steps=steps + 2,
        per_device_train_batch_size=1,
        save_steps=4,
        save_total_limit=2,
        report_to="none",
        disable_tqdm=True,
    )
    snapshot = TimedSnapshot(folder / "snapshots/{step}", ss.At(range(2, steps, 4)), keep=2)
    callbacks = [TrackerCallback(ss.Tracker([snapshot]))]
    trainer = TimedTrainer(model, arguments, train_dataset=rows, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    first_reading = []
    timed(first_reading, TorchControls(model=model).check_complete)
    trainer.train()
    ours = size_of(folder / f"snapshots/{steps - 2}")
    theirs = size_of(folder / f"checkpoint-{steps}")

waits = [one.seconds[1 : SAVES + 1] for one in (snapshot, trainer)]  # the first warms up
print(f"  reading the frozen base, once before training: {first_reading[0]:.2f} s")
for label, size, seconds in zip(("a snapshot", "the Trainer's checkpoint"), (ours, theirs), waits):
    print(f"  {label}: {size:,} bytes; the loop waits {spread([s * 1e3 for s in seconds], 1)} ms")
verdict = "met" if ours <= 1.2 * theirs else "MISSED"
print(f"a snapshot's bytes / the checkpoint's: {ours / theirs:.3f}; target at most 1.2: {verdict}")
print_ratio("the loop's wait for it / for the checkpoint", *waits, at_most=1)
