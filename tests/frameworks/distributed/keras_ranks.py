"""One of two ranks that fit a Keras model: keras_ranks.py BACKEND."""

import os
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import stepsignal as ss
from held_saves import held_until
from stores import join_toy_store

backend = os.environ["KERAS_BACKEND"] = sys.argv[1]
rank = int(os.environ["PLACE"])
if backend == "jax":
    from jax_ranks import start

    start()
    from stepsignal.adapters.jax import DistributedGroup
else:
    import torch

    from stepsignal.adapters.torch import DistributedGroup

    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)

import keras  # noqa: E402

from stepsignal.adapters.keras import TrackerCallback  # noqa: E402

# Of (w x)^2 for two weights, where x^2 has a mean of 5 over a batch.
LOSSES = [5 * 0.5 ** (2 * step) for step in range(4)]


def fit(*callbacks, group=None, split=False):
    layer = keras.layers.Dense(2, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    inputs = np.array([1, 3] * 2 if split else [1 + 2 * rank] * 4, "float32")[:, None]
    tracker = ss.Tracker(callbacks, group=group, flush_every=1)
    listed = [TrackerCallback(tracker)] if callbacks else []
    options = {"batch_size": 2, "epochs": 2, "shuffle": False, "verbose": 0}
    model.fit(inputs, np.zeros((4, 2), "float32"), callbacks=listed, **options)
    return tracker.step


def stops_and_resumes(name, **options):
    for steps, stop in ((1, [ss.StopWhen(ss.At(1))] * rank), (4, [])):
        saving = ss.JsonLines(f"{name}.jsonl"), ss.Resume(name), ss.Snapshot(name, ss.AtEnd())
        assert fit(*saving, *stop, group=DistributedGroup(), **options) == steps
    assert rank or ss.read_run(f"{name}.jsonl")["loss"].tolist() == pytest.approx(LOSSES, rel=1e-5)


def resumes_from_a_background_snapshot():
    def saving():
        return ss.Resume("early/s"), ss.Snapshot("early/s", ss.At(1))

    # Only rank 0 can tell that no file came early, since it is the one that releases the writer.
    with nullcontext(ss.Callback()) if rank else held_until(3, Path("early")) as held:
        fit(*saving(), held, group=DistributedGroup())
    history = ss.History()
    fit(*saving(), history, group=DistributedGroup())
    assert rank or history.window()["loss"].tolist() == pytest.approx(LOSSES[1:], rel=1e-5)


def works_without_a_group():
    assert fit(*[ss.JsonLines("chief.jsonl"), ss.Snapshot("chief", ss.At(1))] * (rank == 0)) in (
        0,
        4,
    )
    assert fit(ss.JsonLines("run.{rank}.jsonl"), ss.Snapshot("own{rank}", ss.AtEnd())) == 4
    assert len(ss.read_run(f"run.{rank}.jsonl")["loss"]) == 4
    warning = pytest.warns(UserWarning, match="rank 1 .*other ranks may use .*shared")
    with warning if rank else nullcontext():
        fit(*[ss.JsonLines("shared.jsonl")] * rank)
    with pytest.raises(ValueError, match=f"rank {rank} .*StopOnNonFinite.*adapters.{backend}"):
        fit(ss.StopOnNonFinite())


warnings.filterwarnings("error", ".*has no group")
spread = keras.distribution
if backend == "jax":
    spread.set_distribution(spread.DataParallel(auto_shard_dataset=False))
works_without_a_group()
stops_and_resumes("whole")
stops_and_resumes(f"{join_toy_store()}/whole")
resumes_from_a_background_snapshot()

layouts = spread.LayoutMap(spread.DeviceMesh((1, 2), ["batch", "model"], spread.list_devices()))
layouts[".*kernel"] = (None, "model")
spread.set_distribution(spread.ModelParallel(layout_map=layouts, auto_shard_dataset=False))
if backend == "torch":
    stops_and_resumes("split", split=True)
    stops_and_resumes(f"{join_toy_store()}/split", split=True)
with pytest.raises(ValueError, match="Snapshot cannot work: .*(split over JAX|every rank must)"):
    fit(ss.Snapshot("refused1", ss.AtEnd()), split=True)
