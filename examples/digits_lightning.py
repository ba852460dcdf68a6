"""A small Lightning module on handwritten digits."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

import shared
import stepsignal as ss
from stepsignal.adapters.lightning import TrackerCallback

FOLDER = "runs/digits-lightning"


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1].long())

    def validation_step(self, batch):
        self.log("val_accuracy", (self.network(batch[0]).argmax(dim=1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


torch.manual_seed(0)
train, validation = (DataLoader(list(zip(*data)), shared.BATCH_SIZE) for data in shared.load_data())
trainer = lightning.Trainer(
    max_epochs=shared.EPOCHS,
    callbacks=[TrackerCallback(ss.Tracker(ss.defaults(FOLDER)))],
    logger=False,
    enable_progress_bar=False,
    enable_checkpointing=False,
)
trainer.fit(Classifier(), train, validation)

shared.summarize(FOLDER)
