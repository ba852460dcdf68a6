"""A step of a tiny MindSpore model with TrackerCallback and History, beside LossMonitor."""

import contextlib
import io
from time import perf_counter

import mindspore as ms
import numpy as np
from mindspore import nn

import stepsignal as ss
from harness import measure, print_ratio, print_times
from stepsignal.adapters.mindspore import TrackerCallback

STEPS = 100

network = nn.Dense(4, 1)
model = ms.Model(network, nn.MSELoss(), nn.SGD(network.trainable_params(), 0.01))
columns = (np.ones((STEPS, 8, 4), np.float32), np.ones((STEPS, 8, 1), np.float32))


class Timer(ms.train.Callback):
    """Leaves out the start of the data pipeline, which would hide any difference."""

    def on_train_epoch_begin(self, run_context):
        self.start = perf_counter()

    def on_train_end(self, run_context):
        self.seconds = perf_counter() - self.start


def train(callback):
    timer = Timer()
    with contextlib.redirect_stdout(io.StringIO()):
        model.train(1, ms.dataset.NumpySlicesDataset(columns, ["x", "y"]), [callback, timer])
    return timer.seconds


times = measure(
    {
        "TrackerCallback": lambda: train(TrackerCallback(ss.Tracker([ss.History()]))),
        "LossMonitor": lambda: train(ms.train.LossMonitor()),
    },
    repeats=41,
)
print_times(times, STEPS)
print_ratio("TrackerCallback / LossMonitor", *times.values(), at_most=1.05)
