"""A step of a tiny Chainer model with TrackerExtension and History, beside LogReport."""

import tempfile

import chainer
import numpy as np
from chainer import training

import stepsignal as ss
from harness import measure, print_ratio, print_times
from stepsignal.adapters.chainer import TrackerExtension

STEPS = 100

data = chainer.datasets.TupleDataset(np.ones((8 * STEPS, 4), "f"), np.ones(8 * STEPS, "i"))


def train(extension):
    optimizer = chainer.optimizers.SGD().setup(chainer.links.Classifier(chainer.links.Linear(4, 2)))
    updater = training.StandardUpdater(chainer.iterators.SerialIterator(data, 8), optimizer)
    with tempfile.TemporaryDirectory() as folder:
        trainer = training.Trainer(updater, (1, "epoch"), folder)
        trainer.extend(extension)
        trainer.run()


times = measure(
    {
        "TrackerExtension": lambda: train(TrackerExtension(ss.Tracker([ss.History()]))),
        "LogReport": lambda: train(training.extensions.LogReport()),
    },
    repeats=101,
)
print_times(times, STEPS)
print_ratio("TrackerExtension / LogReport", *times.values(), at_most=1.05)
