"""The manual's adapter, which lives outside the package."""

import re
import runpy

from helpers import ROOT
from stepsignal.testing import AdapterContract

EXAMPLE = ROOT / "examples" / "own_adapter.py"
ToyAdapter = runpy.run_path(str(EXAMPLE))["ToyAdapter"]


class ToyTrainer:
    def __init__(self, job):
        self.job, self.batches, self.epoch, self.batch = job, job.batches, job.epochs_done, 0
        self.state = {"weight": job.weight, "velocity": 0.0, "lr": job.lr}
        self.stopping = False

    def fit(self, listener):
        listener.started(self)
        while self.epoch < self.job.epochs and not self.stopping:
            listener.epoch_started(self)
            while self.batch < len(self.batches) and not self.stopping:
                listener.batch_started(self)
                listener.batch_done(self, self.train_on(self.batches[self.batch]))
            if self.job.validation:
                self.validate(listener)
            self.epoch, self.batch = self.epoch + 1, 0
            listener.epoch_done(self)
        listener.finished(self)

    def train_on(self, x):
        self.job.before_step()
        state, loss = self.state, (self.state["weight"] * x) ** 2
        state["velocity"] = self.job.momentum * state["velocity"] + 2 * state["weight"] * x**2
        state["weight"] -= state["lr"] * state["velocity"]
        self.batch += 1
        return loss

    def validate(self, listener):
        listener.validation_started(self)
        losses = [(self.state["weight"] * x) ** 2 for x in self.job.validation]
        for loss in losses:
            listener.batch_started(self)
            listener.validation_batch_done(self, loss)
        listener.validation_done(self, sum(losses) / len(losses))


class TestToy(AdapterContract):
    def train(self, tracker, job):
        with ToyAdapter(tracker) as adapter:
            ToyTrainer(job).fit(adapter)


def test_it_is_short_and_uses_public_names_alone():
    source = EXAMPLE.read_text()
    assert len(source.splitlines()) < 100
    assert not re.search(r"\._|internals|stepsignal\.(?!adapters )", source)
