"""One of two workers under ``Model``: training_rank.py SCENARIO."""

import json
import os
import signal
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import communication, nn

import stepsignal as ss
from stepsignal.adapters.mindspore import DistributedGroup, TrackerCallback

communication.init("mccl")
RANK = communication.get_rank()


class Scale(nn.Cell):
    def __init__(self, **options):
        super().__init__()
        self.weight = ms.Parameter(np.ones(1, np.float32), name="weight", **options)

    def construct(self, x):
        return x * self.weight


class OnRank1(ss.Callback):
    """Acts after the third step, and gives each row a number from the rank's own random state."""

    def __init__(self, act=None):
        self.act = act

    def on_step_end(self, tracker):
        tracker.add(noise=np.random.rand())
        if self.act and (RANK, tracker.step) == (1, 3):
            self.act(tracker)


def data():
    """The loss is w² on rank 0 and 4 w² on rank 1, so the mean gradient is 5 w."""
    columns = np.full((5, 1), RANK + 1, np.float32), np.zeros((5, 1), np.float32)
    return ms.dataset.NumpySlicesDataset(columns, ["x", "y"], shuffle=False).batch(1)


def train(*callbacks, grouped=True, tracked=True, validation=None, beside=None, **options):
    np.random.seed(RANK)
    group = {"group": DistributedGroup()} if grouped else {}
    network, tracker = Scale(**options), ss.Tracker(callbacks, flush_every=2, **group)
    optimizer = nn.SGD(network.trainable_params(), 0.1)
    model = ms.Model(network, nn.MSELoss(), optimizer, metrics={"mae"})
    own = [TrackerCallback(tracker)] if tracked else []
    model.fit(2, data(), validation, callbacks=own + ([beside(model, *own)] if beside else []))
    return {"step": tracker.step, "weight": network.weight.item(), "ranks": tracker.group.size}


def resumable(name, act=None):
    path = f"{name}/last"
    saving = ss.Resume(path), ss.Snapshot(path, ss.AtEnd())
    return train(ss.JsonLines(f"{name}/run.jsonl"), OnRank1(act), *saving)


class EvaluatesOnRank0(ms.train.Callback):
    def __init__(self, model, callback):
        self.model, self.callback = model, callback

    def on_train_epoch_end(self, run_context):
        if RANK == 0:
            self.model.eval(data(), callbacks=[self.callback])


def refusal(*callbacks, **options):
    history = ss.History()
    try:
        train(history, *callbacks, **options)
    except ValueError as error:
        return str(error), len(history.window())


def plain():
    found = {
        "whole": resumable("whole"),
        "stopped": resumable("stop", lambda tracker: tracker.request_stop("enough")),
        "after stop": resumable("stop"),
        "after signal": resumable("signal"),
        "validated": train(ss.JsonLines("validated.jsonl"), validation=data()),
        "refusal": refusal(ss.Snapshot("slices", ss.AtEnd()), layerwise_parallel=True),
        "ungrouped": refusal(*ss.defaults("ungrouped"), grouped=False),
        "own paths": train(ss.JsonLines("own.{rank}.jsonl"), grouped=False),
        "formatted paths": train(ss.JsonLines(f"formatted.{RANK}.jsonl"), grouped=False),
        "rank 0 validates": train(validation=None if RANK else data(), grouped=False),
        "rank 0 evaluates": train(beside=EvaluatesOnRank0, grouped=False),
        "chief": train(ss.JsonLines("chief.jsonl"), grouped=False, tracked=RANK == 0),
    }
    ms.set_context(mode=ms.GRAPH_MODE)
    found["graph"] = resumable("graph")
    Path(f"plain.{RANK}.json").write_text(json.dumps(found))


ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
if sys.argv[1] == "signal":
    resumable("signal", lambda tracker: os.kill(os.getpid(), signal.SIGTERM))
elif sys.argv[1] == "failure":
    # Inside a window, so that rank 0 goes on to a gradient's collective.
    train(ss.JsonLines("run.jsonl"), OnRank1(lambda tracker: 1 / 0))
else:
    plain()
