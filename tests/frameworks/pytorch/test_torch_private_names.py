"""What happens when a release of PyTorch renames one of the private names that are used."""

import os
import warnings
from importlib import import_module

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader

import stepsignal as ss
from helpers import contents
from renaming import gone, listing_patches, private_names_in, renamed, renamed_in

ACTIONS = {
    "Decay": lambda: ss.Decay("lr", 0.5, ss.At(2)),
    "Snapshot": lambda: ss.Snapshot("saved", ss.AtEnd()),
    "Resume": lambda: ss.Resume("saved"),
    "RestoreWeights": lambda: ss.RestoreWeights("saved", ss.At(9)),
    "Rollback": lambda: ss.Rollback("saved", ss.Spike()),
    "GradientNorms": ss.GradientNorms,
}
#: Each name, with the actions that need it.
OF_ACTIONS = {
    "_last_lr": "Decay",
    "base_lrs": "Decay",
    "max_lrs": "Decay",
    "eta_min": "Decay",
    "_schedulers": "Decay Snapshot Resume",
    "last_epoch": "Snapshot Resume",
    "lr_lambdas": "Snapshot Resume",
    "_schedule_phases": "Snapshot Resume",
    "_orig_mod": "Snapshot Resume RestoreWeights Rollback",
    "_foreach_norm": "GradientNorms",
}
OF_SHARDED_SNAPSHOTS = ["_get_layout", "_StorageInfo", "_MEM_FORMAT_ENCODING"]
OF_THE_GROUPS_TIMEOUT = ["_device_types", "_get_backend", "_timeout"]
OF_FROZEN_WEIGHTS = ["_version"]
OF_COMPILED_PARTS = ["_metadata"]
OF_LIGHTNINGS_SIGNALS = ["_get_default_store"]
OF_CLEARER_ERRORS = ["_C", "_is_tracing", "_functorch", "is_functorch_wrapped_tensor"]
OF_LOADER_WORKERS = ["_utils", "signal_handling", "_set_worker_signal_handlers"]
#: The first two are Python's, and the others are stepsignal's own.
NOT_OF_PYTORCH = ["_args", "_exit", "_as_process_begins", "_updates"]

LOSSES = [1, 0.25, 0.0625]


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def adapter():
    return import_module("stepsignal.adapters.torch")


def train(*callbacks, data=range(3), **options):
    """Train a compiled model with many kinds of scheduler, none of which changes the rate."""
    model, criterion, history = nn.Linear(1, 1, bias=False), nn.MSELoss(), ss.History()
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    parts = [
        schedulers.OneCycleLR(optimizer, 0.25, 9, div_factor=1, cycle_momentum=False),
        schedulers.CyclicLR(optimizer, 0.25, 0.25, cycle_momentum=False),
        schedulers.CosineAnnealingLR(optimizer, 9),
        schedulers.ChainedScheduler([schedulers.LambdaLR(optimizer, lambda step: 1)]),
    ]
    given = {"model": torch.compile(model), "criterion": criterion, "scheduler": parts}
    tracker = ss.Tracker([history, *callbacks])
    with adapter().TrackerHook(tracker, optimizer, **given, **options):
        for _ in tracker.steps(data):
            optimizer.zero_grad()
            criterion(model(torch.ones(1)), torch.zeros(1)).backward()
            optimizer.step()
    return history.window()["loss"].tolist()


def test_the_tables_have_every_private_name():
    files = "torch", "torch_loaders.py", "../arrays/torch.py", "../arrays/torch_devices.py"
    lists = [names for key, names in globals().items() if key.startswith(("OF_", "NOT_OF_"))]
    assert private_names_in(*files, "../process/workers.py") <= set().union(*lists)


@pytest.mark.parametrize("name", OF_ACTIONS)
def test_only_the_actions_that_need_a_name_are_refused(name, tmp_path):
    needing = OF_ACTIONS[name].split()
    with renamed(name):
        assert train() == LOSSES
        for action in needing:
            with pytest.raises(ValueError, match=f"{action}.* cannot work.*{gone(name)}"):
                train(ACTIONS[action]())
        assert not any(contents(tmp_path).values())
        others = {"Decay", "Snapshot", "GradientNorms"}.difference(needing)
        assert train(*(ACTIONS[action]() for action in others)) == LOSSES


@pytest.mark.parametrize("name", OF_SHARDED_SNAPSHOTS)
def test_a_sharded_snapshot_that_could_not_be_loaded_is_refused(name):
    with renamed(name):
        assert train(ACTIONS["Snapshot"]()) == LOSSES

        class Sharded(adapter().TorchControls):
            def is_sharded(self):
                return True

        snapshot = ss.Snapshot("sharded", ss.AtEnd())
        with pytest.raises(ValueError, match=gone(name)):
            train(snapshot, controls=Sharded(model=nn.Linear(1, 1)))
    assert not os.path.exists("sharded")


@pytest.mark.parametrize("name", OF_THE_GROUPS_TIMEOUT)
def test_a_group_falls_back_on_the_default_timeout(name, one_rank):
    with renamed(name):
        assert train() == LOSSES
        group = adapter().DistributedGroup()
        with pytest.warns(UserWarning, match=f"default timeout.*{gone(name)}") as caught:
            group.connect()
        assert (len(caught), group.exchange(2, sum)) == (1, 2)
        group.disconnect()


def test_this_release_has_the_names_that_only_groups_use(one_rank):
    internals = import_module("stepsignal.adapters.torch.internals")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert internals.default_timeout() == torch.distributed.constants.default_pg_timeout
    assert internals.default_store() is not None
    assert adapter().TorchControls().why_unable("save_part") is None


@pytest.mark.parametrize("name", OF_FROZEN_WEIGHTS)
def test_without_the_count_of_writes_the_sample_shows_a_changed_frozen_weight(name):
    with renamed(name):
        model = adapter().Trainable(nn.Linear(2, 2).requires_grad_(False))
        controls = adapter().TorchControls(model=model)
        controls.save("before.pt")
        model.bias += 1
        controls.save("after.pt")
    assert {"weight", "bias"} & set(torch.load("after.pt")["model"]) == {"bias"}


@pytest.mark.parametrize("name", OF_COMPILED_PARTS)
def test_a_compiled_part_loads_without_the_versions_of_the_modules(name):
    saved, model = nn.Sequential(nn.Linear(1, 1)), nn.Sequential(torch.compile(nn.Linear(1, 1)))
    with renamed(name):
        adapter().TorchControls(model=saved).save("plain.pt")
        adapter().TorchControls(model=model).load("plain.pt")
    assert model[0].weight == saved[0].weight


@pytest.mark.parametrize("name", OF_LIGHTNINGS_SIGNALS)
def test_the_hook_needs_no_store(name):
    with renamed(name):
        assert train(ACTIONS["Snapshot"]()) == LOSSES


@pytest.mark.parametrize("name", OF_CLEARER_ERRORS)
def test_tensors_are_recorded_without_the_checks_for_tracing(name):
    history = ss.History()
    with renamed_in("stepsignal.arrays.torch", name):
        assert train() == LOSSES
        with ss.Tracker([history]) as tracker:
            tracker.record(pair=torch.ones(2), one=torch.ones(()))
    assert history.window()["pair"].tolist() == [[1, 1]]


@pytest.mark.parametrize("name", OF_LOADER_WORKERS)
def test_workers_that_cannot_be_shielded_from_a_signal_get_one_warning(name, caplog):
    with renamed_in("stepsignal.process.workers", name):
        loader = DataLoader(range(3), num_workers=2, multiprocessing_context="fork")
        assert train(ACTIONS["Snapshot"](), data=loader) == LOSSES
    assert caplog.text.count(gone(name)) == 1


def test_recording_patches_only_the_loss_scaler():
    with listing_patches() as patches:
        assert train(ss.JsonLines("run.jsonl")) == LOSSES
    assert patches == {"GradScaler.step"}
