"""A small Chainer network on handwritten digits, with a Trainer and an Evaluator."""

import chainer
import numpy as np
from chainer import functions, iterators, links, training

import shared
import stepsignal as ss
from stepsignal.adapters.chainer import TrackerExtension

FOLDER = "runs/digits-chainer"

np.random.seed(0)
train, validation = (chainer.datasets.TupleDataset(*data) for data in shared.load_data())
model = links.Classifier(
    chainer.Sequential(links.Linear(64, 64), functions.relu, links.Linear(64, 10))
)
optimizer = chainer.optimizers.Adam(0.01).setup(model)
updater = training.StandardUpdater(iterators.SerialIterator(train, shared.BATCH_SIZE), optimizer)
trainer = training.Trainer(updater, (shared.EPOCHS, "epoch"), out=FOLDER)
all_at_once = iterators.SerialIterator(validation, len(validation), repeat=False)
trainer.extend(training.extensions.Evaluator(all_at_once, model))

trainer.extend(TrackerExtension(ss.Tracker(ss.defaults(FOLDER))))
trainer.run()

shared.summarize(FOLDER)
