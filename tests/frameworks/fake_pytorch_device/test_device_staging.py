"""A snapshot's copy goes into pinned memory, on a stream of its own for each device."""

import torch
from torch import nn

import fake_torch_device as fake
from fake_torch_device import DEVICE, SECOND
from stepsignal.adapters.torch import TorchControls
from stepsignal.staging.buffers import HostBuffers
from torch_staging import StagedCopies, assert_same, read


class TestFakeDevice(StagedCopies):
    device = DEVICE


def two_models():
    return {"first": nn.Linear(2, 2).to(DEVICE), "second": nn.Linear(2, 2).to(SECOND)}


def test_the_loop_waits_once_for_each_device_and_on_a_side_stream():
    controls, buffers = TorchControls(**two_models()), HostBuffers()
    fake.waits.clear()
    staged = controls.copy_state(buffers)
    assert sorted(stream.device.index for stream in fake.waits) == [0, 1]
    assert not {torch.fake.current_stream(device) for device in (DEVICE, SECOND)} & {*fake.waits}
    fake.operations.clear()
    assert staged.find_non_finite() == {}
    assert fake.operations == []  # the worker leaves the device alone


def test_memory_is_pinned_once_and_unpinned_when_it_is_released():
    controls, buffers = TorchControls(**two_models()), HostBuffers()
    before = dict(fake.pinned)
    controls.copy_state(buffers)
    (address,) = fake.pinned.keys() - before.keys()
    controls.copy_state(buffers)
    assert fake.pinned.keys() - before.keys() == {address}
    buffers.release()
    assert address not in fake.pinned


def test_a_device_without_streams_is_copied_plainly(monkeypatch, tmp_path):
    monkeypatch.delattr(torch.fake, "current_stream")
    models = two_models()
    TorchControls(**models).stage()(tmp_path / "model.pt")
    assert_same(read(tmp_path / "model.pt")["second"]["weight"], models["second"].weight.cpu())
