"""What logging every step to a file adds to a Lightning step: ours, and self.log with CSVLogger."""

import logging
import tempfile
import warnings
from time import perf_counter

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger

import stepsignal as ss
from harness import measure, print_ratio, print_times
from stepsignal.adapters.lightning import TrackerCallback

STEPS = 300
logging.disable(logging.WARNING)
warnings.simplefilter("ignore")
torch.set_num_threads(1)


class Tiny(lightning.LightningModule):
    def __init__(self, logs):
        super().__init__()
        self.weight, self.logs = torch.nn.Parameter(torch.ones(())), logs

    def on_train_start(self):
        self.start = perf_counter()

    def training_step(self, x):
        loss = self.weight * x
        if self.logs:
            self.log("loss", loss)
        return loss

    def on_train_end(self):
        self.seconds = perf_counter() - self.start

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def train(ours=False, theirs=False):
    with tempfile.TemporaryDirectory() as folder:
        module, tracker = Tiny(theirs), ss.Tracker([ss.JsonLines(f"{folder}/run.jsonl")])
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            callbacks=[TrackerCallback(tracker)] if ours else [],
            logger=theirs and CSVLogger(folder),
            log_every_n_steps=1,
            enable_progress_bar=False,
            enable_checkpointing=False,
            enable_model_summary=False,
        ).fit(module, torch.utils.data.DataLoader(list(torch.ones(STEPS)), None))
    return module.seconds


times = measure(
    {
        "stepsignal": lambda: train(ours=True),
        "no logging": train,
        "CSVLogger": lambda: train(theirs=True),
    },
    repeats=61,
)
print_times(times, STEPS)
ours, theirs = (
    [seconds - bare for seconds, bare in zip(times[name], times["no logging"])]
    for name in ("stepsignal", "CSVLogger")
)
print_ratio("added by stepsignal / added by CSVLogger", ours, theirs, at_most=0.1)
