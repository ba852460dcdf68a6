"""One of two ranks under ChainerMN."""

import json
import warnings
from contextlib import nullcontext
from pathlib import Path

import chainer
import chainermn
import numpy as np
import pytest
from chainer import training

import stepsignal as ss
from renaming import renamed
from stepsignal.adapters.chainer import TrackerExtension
from stepsignal.adapters.mpi import DistributedGroup

comm = chainermn.create_communicator("naive")


class Scale(chainer.Link):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.weight = chainer.Parameter(np.ones(1, "f"))

    def forward(self, x):
        loss = chainer.functions.sum((self.weight * x) ** 2)
        chainer.report({"loss": loss}, self)
        return loss


class StopsOnRank1(ss.Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, tracker):
        if (comm.rank, tracker.step) == (1, self.step):
            tracker.request_stop("enough")


def train(tracker, inputs):
    np.random.seed(comm.rank)
    link, data = Scale(), np.array(inputs, "f")[:, None] * (comm.rank + 1)
    optimizer = chainermn.create_multi_node_optimizer(chainer.optimizers.SGD(0.1), comm).setup(link)
    updater = training.StandardUpdater(chainer.iterators.SerialIterator(data, 1), optimizer)
    trainer = training.Trainer(updater, (2, "epoch"))
    validation = chainer.iterators.SerialIterator(data, 1, repeat=False, shuffle=False)
    evaluator = training.extensions.Evaluator(validation, link)
    trainer.extend(chainermn.create_multi_node_evaluator(evaluator, comm))
    if comm.rank == 0:
        trainer.extend(training.extensions.LogReport())
    if tracker is not None:
        trainer.extend(TrackerExtension(tracker))
    trainer.run()
    return updater.iteration, link.weight.array.item()


def in_group(name, inputs, stop=None):
    callbacks = [ss.JsonLines(f"{name}/run.jsonl"), StopsOnRank1(stop), ss.Resume(f"{name}/last")]
    callbacks.append(ss.Snapshot(f"{name}/last", ss.AtEnd()))
    return train(ss.Tracker(callbacks, group=DistributedGroup(comm), flush_every=2), inputs)


warnings.filterwarnings("error", ".*has no group")
even, varied = [1] * 5, [0.2, 0.4, 0.6, 0.8, 1]
found = {
    "mean": in_group("mean", even),
    "whole": in_group("whole", varied),
    "stopped": in_group("resumed", varied, stop=1),
    "resumed": in_group("resumed", varied),
    "chief": train(None if comm.rank else ss.Tracker([ss.JsonLines("chief.jsonl")]), even),
    "own": train(ss.Tracker([ss.JsonLines("own.{rank}.jsonl")]), even),
}
with (
    pytest.warns(UserWarning, match="rank 1 .*other ranks may use .*shared")
    if comm.rank
    else nullcontext()
):
    train(ss.Tracker([ss.JsonLines("shared.jsonl")] * comm.rank), even)
with pytest.raises(ValueError, match=f"rank {comm.rank} .*StopOnNonFinite.*group=.*adapters.mpi"):
    train(ss.Tracker([ss.StopOnNonFinite()]), even)
with renamed("is_changed"):
    from stepsignal.adapters.chainer import TrackerExtension

    with pytest.raises(ValueError, match="Resume.* cannot work.*is_changed_gone"):
        in_group("renamed", even)
    found["renamed"] = train(ss.Tracker(group=DistributedGroup(comm)), even)
Path(f"{comm.rank}.json").write_text(json.dumps(found))
