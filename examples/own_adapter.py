"""An adapter with controls and resuming, for a toy trainer, on public names alone."""

import json
from pathlib import Path

import stepsignal as ss
from stepsignal.adapters import Adapter, TrainerLoop


class ToyControls(ss.Controls):
    def __init__(self, trainer):
        self.state = trainer.state  # the weight, the velocity and the rate

    def scale(self, name, factor):
        if name != "lr":
            raise ValueError(f"there is no setting {name!r}, only 'lr'")
        self.state[name] *= factor

    def save(self, path):
        Path(path).write_text(json.dumps(self.state))

    def load(self, path):
        self.state.update(json.loads(Path(path).read_text()))

    def load_weights(self, path):
        self.state["weight"] = json.loads(Path(path).read_text())["weight"]


class ToyAdapter(Adapter):
    def started(self, trainer):
        tracker, self.size = self.tracker, len(trainer.batches)
        position = {"step": trainer.epoch * self.size, "epoch": trainer.epoch}
        self.begin_training(trainer, controls=ToyControls(trainer), **position)
        trainer.epoch, trainer.batch = tracker.epoch, self.batches_done(self.size)  # after a Resume
        trainer.stopping = tracker.stop_requested
        self.loop = TrainerLoop(self)

    def epoch_started(self, trainer):
        self.loop.begin_epoch()

    def batch_started(self, trainer):
        self.tracker.begin_step()

    def batch_done(self, trainer, loss):
        self.loop.end_batch({"loss": loss})
        self.at_rest(trainer)

    def validation_started(self, trainer):
        self.begin_phase("eval", trainer)

    def validation_batch_done(self, trainer, loss):
        self.tracker.record(loss=loss)

    def validation_done(self, trainer, loss):
        self.report_evaluation({"loss": loss})
        self.end_phase()

    def epoch_done(self, trainer):
        self.loop.end_epoch(is_whole=self.tracker.batch == self.size)
        self.at_rest(trainer)

    def finished(self, trainer):
        self.end_phase()

    def at_rest(self, trainer):
        self.loop.at_rest()
        trainer.stopping = self.tracker.stop_requested
