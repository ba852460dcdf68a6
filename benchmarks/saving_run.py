"""A PyTorch run that saves when it is told to, for the benchmarks of snapshots."""

import time

import torch

import stepsignal as ss


class OnRequest(ss.Trigger):
    is_wanted = False

    def after_step(self, tracker, previous_step):
        is_wanted, self.is_wanted = self.is_wanted, False
        return is_wanted


class Run(ss.Callback):
    """An open run with the callbacks of `defaults`, which saves when it is told to."""

    def __init__(self, folder, controls, background=None):
        self.request, self.is_whole = OnRequest(), True
        callbacks = [self, *ss.defaults(folder, snapshot=self.request)[1:]]  # without the bar
        callbacks[-1].background = background
        self.tracker = ss.Tracker(callbacks, controls=controls)

    def on_snapshot(self, tracker, path):
        self.is_whole = True

    def step(self, loss=1.0):
        self.tracker.record(loss=loss)
        self.tracker.safe_point()

    def begin_save(self):
        self.request.is_wanted, self.is_whole = True, False
        return timed(self.step)

    def wait_of_one_save(self):
        seconds = self.begin_save()
        while not self.is_whole:
            time.sleep(0.01)
            self.step()
        return seconds


def synchronize():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def timed(function):
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start
