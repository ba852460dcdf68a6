"""Streams, generators and memory of an accelerator with two devices."""

import logging

import pytest
import torch
from torch import nn

import stepsignal as ss
from fake_torch_device import DEVICE, SECOND, reads
from helpers import check_device, recorded
from stepsignal.adapters.torch import TorchControls, TrackerHook
from stepsignal.arrays import torch_devices

MIXED = {"bool": True, "float": 0.5, "int": 2**62 + 1}


def mixed_on(device):
    return {name: torch.tensor(value).to(device) for name, value in MIXED.items()}


def test_the_simulation_notices_a_race_and_an_early_read():
    with torch.fake.stream(torch.fake.Stream(SECOND)):
        value = torch.ones((), device=SECOND)
        assert value.to("cpu", non_blocking=True) != 1
    with pytest.raises(RuntimeError, match="races"):
        value.item()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("device", [DEVICE, SECOND])
def test_values_from_side_streams_are_awaited(device, overlap):
    history = ss.History()
    with ss.Tracker([history], flush_every=2, overlap=overlap) as tracker:
        for step in range(7):
            with torch.fake.stream(torch.fake.Stream(device)):
                loss = torch.full((), float(step), device=device)
                tracker.record(loss=loss, twice=loss * 2, pair=loss.repeat(2))
    assert history.window()["twice"].tolist() == [*range(0, 14, 2)]
    assert history.window()["pair"].tolist() == [[step] * 2 for step in range(7)]


def test_with_overlap_a_closing_window_does_not_wait():
    history, stream = ss.History(), torch.fake.current_stream()
    with ss.Tracker([history], flush_every=1, overlap=True) as tracker:
        before = stream.finished_at
        tracker.record(mixed_on(DEVICE))
        assert (len(stream.copies), stream.finished_at) == (1, before)
    assert {name: history.window()[name].item() for name in MIXED} == MIXED


@pytest.mark.parametrize(("can_view_bytes", "expected"), [(True, 2), (False, 6)])
def test_a_device_without_streams_is_read_later(can_view_bytes, expected, monkeypatch):
    """MPS has none. Nor has XLA, which cannot see a tensor as bytes either."""
    monkeypatch.delattr(torch.fake, "current_stream")
    monkeypatch.setattr(torch_devices, "can_view_bytes", lambda device: can_view_bytes)
    reads.clear()
    window = recorded(mixed_on(DEVICE), mixed_on(SECOND), flush_every=2, overlap=True)
    assert len(reads) == expected
    assert {name: window[name].tolist() for name in MIXED} == {n: [MIXED[n]] * 2 for n in MIXED}


def buffered(device):
    module = nn.Module()
    module.register_buffer("mean", torch.zeros(1, device=device))
    return module


def draws(*devices):
    return [torch.rand(3, device=device).tolist() for device in devices]


@pytest.mark.parametrize(
    "objects",
    [
        lambda: {"model": nn.Linear(1, 1).to(SECOND)},
        lambda: {"model": nn.Linear(1, 1).to(DEVICE), "statistics": buffered(SECOND)},
        lambda: {"model": nn.Linear(1, 1), "noise": {"x": torch.ones(1, device=SECOND), "n": 1}},
        lambda: {"model": nn.DataParallel(nn.Linear(1, 1).to(DEVICE), [0, 1])},
    ],
    ids=["weights", "buffer", "tensor", "replicas"],
)
def test_random_state_is_restored_on_each_device_in_use(objects, tmp_path):
    TorchControls(**objects()).save(tmp_path / "model.pt")
    expected = draws("cpu", "fake", SECOND)
    TorchControls(**objects()).load(tmp_path / "model.pt")
    assert draws("cpu", "fake", SECOND) == expected != draws("cpu", "fake", SECOND)


@pytest.mark.parametrize("now", [DEVICE, SECOND])
def test_random_state_follows_the_model_to_another_index(now, tmp_path):
    draws(SECOND)
    TorchControls(model=nn.Linear(1, 1).to(SECOND)).save(tmp_path / "model.pt")
    expected = draws(SECOND)
    model = nn.Linear(1, 1).to(now)
    TorchControls(model=model).load(tmp_path / "model.pt")
    assert draws(now) == expected


def test_random_state_that_is_out_of_reach_is_warned_of(tmp_path, monkeypatch, caplog):
    monkeypatch.delattr(torch.fake, "get_rng_state")
    controls = TorchControls(model=nn.Linear(1, 1).to(SECOND))
    controls.save(tmp_path / "model.pt")
    with caplog.at_level(logging.WARNING):
        controls.load(tmp_path / "model.pt")
    assert "the random state of fake:1 is not restored" in caplog.text


def test_memory_is_summed_over_the_models_devices():
    controls = TorchControls(first=nn.Linear(1, 1).to(DEVICE), second=nn.Linear(1, 1).to(SECOND))
    held = [torch.zeros(10**6, device=device) for device in (DEVICE, SECOND)]
    assert controls.device_bytes() == pytest.approx(sum(one.nbytes for one in held), rel=0.05)


class Parallel(nn.DataParallel):
    """PyTorch's threads and replicas, without its compiled code for moving tensors."""

    def scatter(self, inputs, kwargs, device_ids):
        halves = zip(*(one.chunk(2) for one in inputs))
        return [tuple(one.to(to) for one in half) for half, to in zip(halves, (DEVICE, SECOND))], [
            {}
        ] * 2

    def replicate(self, module, device_ids):
        return [module._replicate_for_data_parallel() for _ in device_ids]

    def gather(self, outputs, output_device):
        return torch.stack([one.to(DEVICE) for one in outputs])


@pytest.mark.parametrize("is_wrapper_given", [False, True])
def test_a_criterion_under_data_parallel_gives_the_replicas_mean(is_wrapper_given):
    parallel, history = Parallel(nn.MSELoss(), [0, 1]), ss.History()
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
    criterion = parallel if is_wrapper_given else parallel.module
    with TrackerHook(ss.Tracker([history]), optimizer, criterion=criterion):
        for step in (1, 2):
            losses = parallel(torch.tensor([1.0, 3.0]) * step, torch.zeros(2))
            optimizer.step()
    assert losses.tolist() == [4, 36]
    assert history.window()["loss"].tolist() == [5, 20]


def test_a_compiled_loss_is_kept_when_the_next_call_reuses_its_memory():
    outputs = []

    def reusing_memory(graph, inputs):
        """As CUDA graphs do, once the backward pass is over."""

        def run(*arguments):
            while outputs:
                outputs.pop().data.fill_(-1)
            outputs.extend(graph.forward(*arguments))
            return tuple(outputs)

        return run

    torch.compiler.reset()
    weight, criterion = torch.ones(1, device=DEVICE).requires_grad_(), nn.MSELoss()
    optimizer, history = torch.optim.SGD([weight], 0.0, foreach=False), ss.History()
    loss = torch.compile(
        lambda x: criterion(x, x * 0) + criterion(x, x * 3), backend=reusing_memory, fullgraph=True
    )
    with TrackerHook(ss.Tracker([history]), optimizer, criterion=criterion):
        for step in (1, 2):
            for x in (1, 3):
                loss(weight.cpu() * x * step).backward()
            optimizer.step()
    assert history.window()["loss"].tolist() == [12.5, 50]  # (1 + 4 + 9 + 36) / 4
    assert not weight._post_accumulate_grad_hooks


@pytest.mark.parametrize("is_broken", [False, True])
def test_the_hardware_check_tells_whether_the_second_devices_draws_are_restored(
    capsys, monkeypatch, is_broken
):
    if is_broken:
        monkeypatch.setattr(torch.fake, "set_rng_state", lambda state, device: None)
    status, table = check_device(capsys, monkeypatch, "--framework", "torch", "--device", "fake:1")
    assert (status, list(table.values()).count("pass")) == (is_broken, 4 - is_broken), table
