"""What a snapshot of 400 MB costs the loop. The argument is "mindspore" or "chainer".

A step sleeps, as one that waits for its device does. The model has 12 layers, and Adam's state.
"""

import statistics
import sys
import tempfile
from time import perf_counter, sleep

import numpy as np

import stepsignal as ss
from harness import print_ratio, spread

LAYERS, WIDTH, SAVES, STEP_SECONDS, QUIET_STEPS = 12, 1667, 8, 0.01, 50


def mindspore_trainer():
    from mindspore import nn

    from stepsignal.adapters.mindspore import MindSporeControls

    def train(callbacks, step, folder):
        with ss.Tracker(callbacks, controls=controls) as tracker:
            for _ in tracker.steps(range(10**6)):
                step()
                tracker.record(loss=1.0)

    network = nn.SequentialCell([nn.Dense(WIDTH, WIDTH, "ones") for _ in range(LAYERS)])
    optimizer = nn.Adam(network.trainable_params())
    controls = MindSporeControls(network=network, optimizer=optimizer)
    return train, [one.asnumpy() for one in optimizer.get_parameters()]


def chainer_trainer():
    import chainer

    from stepsignal.adapters.chainer import TrackerExtension

    def train(callbacks, step, folder):
        def update():
            step()
            optimizer.t += 1

        data = chainer.iterators.SerialIterator(range(10), 1)
        updater = chainer.training.StandardUpdater(data, optimizer)
        updater.update_core = update
        trainer = chainer.training.Trainer(updater, out=folder)
        trainer.extend(TrackerExtension(ss.Tracker(callbacks)))
        trainer.run()

    layers = [chainer.links.Linear(WIDTH, WIDTH, initialW=1) for _ in range(LAYERS)]
    optimizer = chainer.optimizers.Adam().setup(chainer.ChainList(*layers))
    optimizer.update(lambda: sum(map(chainer.functions.sum, optimizer.target.params())))
    parameters = optimizer.target.params()
    return train, [a for one in parameters for a in (one.array, *one.update_rule.state.values())]


class If(ss.Trigger):
    def __init__(self, condition):
        self._condition = condition

    def after_step(self, tracker, previous_step):
        return self._condition()


class Cycles(ss.Callback):
    """Times some quiet steps, a bare copy, a save, and the steps until that save is whole."""

    def __init__(self):
        self.copies, self.waits, self.quiet, self.beside = [], [], [], []
        self._starts, self._is_whole = [], False

    def on_snapshot(self, tracker, path):
        self._is_whole = True

    def is_due(self):
        return len(self._starts) == QUIET_STEPS + 1

    def step(self):
        self._starts.append(perf_counter())
        if self._is_whole:
            seconds = np.diff(self._starts).tolist()
            self.quiet.append(statistics.mean(seconds[:QUIET_STEPS]))
            self.waits.append(seconds[QUIET_STEPS] - self.quiet[-1])
            self.beside.append(statistics.mean(seconds[QUIET_STEPS + 1 :] or self.quiet[-1:]))
            self._starts, self._is_whole, start = [], False, perf_counter()
            for target, source in zip(ready, arrays):
                np.copyto(target, source)
            self.copies.append(perf_counter() - start)
        sleep(STEP_SECONDS)


def measure_saves(background):
    cycles = Cycles()
    with tempfile.TemporaryDirectory() as folder:
        snapshot = ss.Snapshot(f"{folder}/last", If(cycles.is_due), background=background)
        stop = ss.StopWhen(If(lambda: len(cycles.waits) == SAVES))
        train([cycles, snapshot, stop], cycles.step, folder)
    return cycles


train, arrays = {"mindspore": mindspore_trainer, "chainer": chainer_trainer}[sys.argv[1]]()
ready = [array.copy() for array in arrays]
default, blocking = measure_saves(None), measure_saves(False)
first, *waits = default.waits
print(f"{sys.argv[1]}, {sum(array.nbytes for array in arrays) / 1e6:.0f} MB")
print(f"  the loop waits {spread(waits, 3)} s, and {first:.3f} s for the first, which allocates")
print_ratio("the wait / a bare copy", waits, default.copies[1:], at_most=2)
print_ratio("the wait / that with background=False", waits, blocking.waits[1:], at_most=0.2)
print_ratio("a step during the write / a quiet one", default.beside, default.quiet, at_most=1.1)
