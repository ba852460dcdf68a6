"""How many steps old a live step is when its batch is trained on: lag.py FRAMEWORK."""

import statistics
import sys
import time

import numpy as np

import stepsignal as ss

STEPS, BATCH_SIZE = 500, 8
progress = ss.LiveProgress()


class Stamps:
    def __len__(self):
        return STEPS * BATCH_SIZE

    def __getitem__(self, index):
        return np.int64(progress.step)


def torch():
    from torch.utils.data import DataLoader

    for workers in (0, 2):
        yield f"{workers} workers", DataLoader(Stamps(), BATCH_SIZE, num_workers=workers)


def tensorflow():
    import tensorflow as tf

    from stepsignal.adapters.tensorflow import step_tensor

    stamps = tf.data.Dataset.range(len(Stamps())).map(lambda _: step_tensor(progress))
    yield "defaults", stamps.batch(BATCH_SIZE)
    yield "prefetch(10)", stamps.batch(BATCH_SIZE).prefetch(10)


def mindspore():
    from mindspore.dataset import GeneratorDataset

    batches = GeneratorDataset(Stamps(), ["step"]).batch(BATCH_SIZE)
    yield "defaults", (row[0] for row in batches.create_tuple_iterator(None, 1, True))


def chainer():
    from chainer import iterators

    for kind in (iterators.SerialIterator, iterators.MultiprocessIterator):
        with kind(Stamps(), BATCH_SIZE, repeat=False) as iterator:
            yield kind.__name__, iterator


for name, batches in globals()[sys.argv[1]]():
    lags = []
    with ss.Tracker([progress]) as tracker:
        for batch in batches:
            lags.append(tracker.step - int(np.min(np.asarray(batch))))
            time.sleep(0.005)  # the step
            tracker.record()
    print(f"{sys.argv[1]}, {name}: median lag {statistics.median(lags)}, most {max(lags)} steps")
    ss.Tracker([progress])  # back to step 0, before the next pipeline starts to prefetch
