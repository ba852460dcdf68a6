"""A resumed loop gets the batches and the noise of an uninterrupted one."""

import contextlib
import random

import numpy as np
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

import stepsignal as ss
from released import ReleasedControlsSample
from stepsignal.adapters.torch import TorchControls
from stepsignal.adapters.torch_loaders import sources_of
from stepsignal.testing import ControlsContract


class TestTorchControls(ControlsContract, ReleasedControlsSample):
    sample = "torch-controls"

    def make(self, job):
        torch.manual_seed(0)
        weight, rng = nn.Parameter(torch.tensor(job.weight)), np.random.default_rng(0)
        optimizer, other = torch.optim.SGD([weight], job.lr, job.momentum), random.Random(0)

        def step(x):
            optimizer.zero_grad()
            loss = (weight * x) ** 2
            loss.backward()
            optimizer.step()
            return loss.detach()

        controls = TorchControls(weight=weight, optimizer=optimizer, rng=rng, other=other)
        return controls, step, lambda: torch.rand(()).item() * rng.random() * other.random()


class Counted(torch.utils.data.Dataset):
    def __init__(self, size=12):
        self.size, self.loaded = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded += 1
        return index


class KeepsItsPlace:
    def __init__(self):
        self.place = 0

    def __len__(self):
        return 4

    def __iter__(self):
        while self.place < 4:
            self.place += 1
            yield torch.tensor(self.place)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class DatasetThatKeepsItsPlace(KeepsItsPlace, torch.utils.data.IterableDataset):
    pass


def sampled(kind, **options):
    return kind(Counted(), 3, sampler=DistributedSampler(Counted(), 1, 0), **options)


LOADERS = {
    "shuffled": lambda: DataLoader(Counted(), 3, True),
    "unbatched": lambda: DataLoader(Counted(4), None, True, collate_fn=torch.tensor),
    "workers": lambda: DataLoader(Counted(), 3, True, num_workers=1),
    "persistent": lambda: DataLoader(Counted(), 3, True, num_workers=1, persistent_workers=True),
    "sampler": lambda: sampled(DataLoader),
    "sampler that is never set": lambda: sampled(DataLoader),
    "accelerate": lambda: prepare_data_loader(
        DataLoader(Counted(), 3, True), use_seedable_sampler=True
    ),
    "stateful": lambda: StatefulDataLoader(Counted(), 3, True),
    "stateful workers": lambda: StatefulDataLoader(Counted(), 3, True, num_workers=1),
    "stateful sampler": lambda: sampled(StatefulDataLoader),
    "stateful by hand": KeepsItsPlace,
    "stateful dataset": lambda: DataLoader(DatasetThatKeepsItsPlace(), None),
}


def batches(folder, kind, trigger, skip_done, total_steps=None):
    torch.manual_seed(0)
    loader, seen = LOADERS[kind](), {}
    saved = loader.dataset if kind == "stateful dataset" else loader
    controls = TorchControls(model=nn.Linear(1, 1), data=saved if "stateful" in kind else None)
    callbacks = [ss.Resume(folder), ss.Snapshot(folder, trigger)]
    with ss.Tracker(callbacks, controls=controls, total_steps=total_steps) as tracker:
        for epoch in tracker.epochs(3):
            if kind.endswith("sampler"):
                loader.sampler.set_epoch(epoch + 100)
            for batch in tracker.steps(loader, skip_done=skip_done):
                tracker.record()
                seen[tracker.step] = epoch, batch.tolist(), torch.rand(()).item()
    return seen


@pytest.mark.parametrize(
    ("trigger", "step", "cut_at"),
    [
        (ss.At(2), 2, 3),
        (ss.At(6), 6, 7),
        (ss.At(8), 8, 9),
        ((1, "epoch"), 4, 5),
        ((2, "epoch"), 8, 8),
    ],
)
@pytest.mark.parametrize("kind", LOADERS)
def test_the_same_batches_follow(kind, trigger, step, cut_at, tmp_path, monkeypatch):
    # A loader that is collected late waits this long for each of its workers.
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.2)
    expected = batches(tmp_path / "whole", kind, trigger, True)
    for skip_done in (None, False if "stateful" in kind else "fast"):
        folder = tmp_path / str(skip_done)
        batches(folder, kind, trigger, skip_done, total_steps=cut_at)
        assert batches(folder, kind, trigger, skip_done) == {
            number: expected[number] for number in range(step + 1, 13)
        }


@pytest.mark.parametrize(("trigger", "step"), [(ss.At(6), 6), ((2, "epoch"), 8)])
@pytest.mark.parametrize("wrapper", [enumerate, lambda loader: tqdm(loader, disable=True)])
@pytest.mark.parametrize("kind", ["stateful", "shuffled"])
def test_a_wrapped_loader_beside_a_stateful_one_for_validation(
    kind, wrapper, trigger, step, tmp_path
):
    def run():
        torch.manual_seed(0)
        loader, validation, seen = LOADERS[kind](), LOADERS["stateful"](), []
        stateful = {"validation": validation, "data": loader if kind == "stateful" else None}
        controls = TorchControls(model=nn.Linear(1, 1), **stateful)
        callbacks = [ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", trigger)]
        with ss.Tracker(callbacks, controls=controls) as tracker:
            for _ in tracker.epochs(3):
                for item in tracker.steps(wrapper(loader), skip_done=True):
                    batch = item[1] if wrapper is enumerate else item
                    seen.append((batch.tolist(), torch.rand(()).item()))
                    tracker.record()
                list(validation)
        return seen

    assert run()[step:] == run()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_wrapped_loader_moves_its_dataset_only_without_workers(kind, workers):
    dataset = DatasetThatKeepsItsPlace()
    items = enumerate(kind(dataset, None, num_workers=workers))
    assert (dataset in sources_of(items)) == (workers == 0)
    list(items)


@pytest.mark.parametrize(("skip_done", "loaded"), [(True, 100), ("fast", 10)])
def test_fast_loads_only_the_rest(skip_done, loaded, tmp_path):
    for total in (90, 100):
        data, controls = Counted(100), TorchControls(model=nn.Linear(1, 1))
        callbacks = [ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", ss.AtEnd())]
        with ss.Tracker(callbacks, controls=controls, total_steps=total) as tracker:
            for _ in tracker.steps(DataLoader(data, shuffle=True), skip_done=skip_done):
                tracker.record()
    assert (tracker.step, data.loaded) == (100, loaded)


def test_a_batch_that_is_drawn_ahead_is_resumed_and_its_data_stays(tmp_path):
    def run(name, crash_at=None):
        torch.manual_seed(0)
        data, seen, average = torch.arange(100.0), [], torch.zeros(())

        def draw():
            return data[torch.randint(90, ()) :][:4]

        loop = {"x": draw(), "average": average, "count": 0}
        callbacks = [ss.Resume(tmp_path / name), ss.Snapshot(tmp_path / name, ss.At(3))]
        tracker = ss.Tracker(callbacks, controls=TorchControls(model=nn.Linear(1, 1), loop=loop))
        with contextlib.suppress(InterruptedError), tracker:
            while tracker.step < 6:
                tracker.safe_point()
                average += loop["x"].mean()
                seen.append((loop["x"].tolist(), average.item(), loop["count"]))
                loop.update(x=draw(), count=loop["count"] + 1)
                tracker.record()
                if tracker.step == crash_at:
                    raise InterruptedError
        assert data.tolist() == list(range(100))
        return seen

    run("cut", crash_at=5)
    assert run("cut") == run("whole")[3:]


def test_what_cannot_be_saved_is_refused_by_name():
    with pytest.raises(TypeError, match="extra.inner.0 cannot be saved"):
        TorchControls(extra={"inner": [object()]})
    with pytest.raises(TypeError, match="count must have state_dict.*a tensor or a dict"):
        TorchControls(count=3)


def test_every_kind_of_tensor_is_checked_for_nan():
    nan = torch.tensor([1.0, float("nan")])
    state = {"short": nan.half(), "complex": nan * 1j, "eight": nan.to(torch.float8_e5m2)}
    model = nn.Module()
    for name, tensor in {
        **state,
        "sparse": nan.to_sparse(),
        "mask": -1 / nan[:1].floor().sub(1),
    }.items():
        model.register_parameter(name, nn.Parameter(tensor))
    model.fine = nn.Parameter(torch.full([2], 60000.0).half())
    found = TorchControls(model=model, empty=torch.ones(0), n=torch.tensor(1)).find_non_finite()
    assert {name: str(value) for name, value in found.items()} == {
        **{f"model.{name}": "nan" for name in (*state, "sparse")},
        "model.mask": "-inf",
    }
