"""What a copy of PyTorch's state must do, on whichever device it is."""

import copy
import math
import threading

import pytest
import torch
from torch import nn

import stepsignal as ss
from stepsignal.adapters.torch import TorchControls
from stepsignal.staging import buffers
from stepsignal.storage.snapshots.worker import Job


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def read(path):
    return torch.load(path, map_location="cpu", weights_only=True)


def on_host(state):
    return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class StagedCopies:
    device = None

    def make(self):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).to(self.device)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)

        def step():
            optimizer.zero_grad()
            loss = model(torch.randn(5, 3).to(self.device)).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return model, optimizer, step

    def test_a_snapshot_has_its_steps_state_while_training_goes_on(self, tmp_path, monkeypatch):
        may_write, run = threading.Event(), Job.run
        monkeypatch.setattr(Job, "run", lambda job: may_write.wait(60) and run(job))
        model, optimizer, step = self.make()
        controls = TorchControls(model=model, optimizer=optimizer)
        with ss.Tracker([ss.Snapshot(tmp_path / "s", ss.At(2))], controls=controls) as tracker:
            for _ in tracker.steps(range(5)):
                tracker.record(loss=step())
                if tracker.step == 2:
                    weights = on_host(model.state_dict())
                    moments = on_host(optimizer.state_dict()["state"][0])
            assert not [*tmp_path.rglob("model.pt")]
            may_write.set()
        saved = read(tmp_path / "s/model.pt")
        assert_same(dict(saved["model"]), weights)
        assert_same(saved["optimizer"]["state"][0], moments)
        assert not torch.equal(weights["0.weight"], model[0].weight.cpu())

    def test_every_kind_of_tensor_comes_back_as_it_was(self, tmp_path):
        grid = torch.arange(24.0).reshape(2, 3, 2, 2)
        kinds = {
            "channels last": grid.contiguous(memory_format=torch.channels_last),
            "transposed": grid[0, :, 0].clone().t(),
            "scalar": torch.tensor(3),
            "empty": torch.empty(0, 2),
            "mask": grid > 5,
            "bfloat16": grid.bfloat16(),
            "complex": torch.complex(grid, -grid),
        }
        state = {name: tensor.to(self.device, copy=True) for name, tensor in kinds.items()}
        whole = grid.to(self.device, copy=True)
        state.update(gaps=whole[:, ::2], slice=whole[1], tied=state["bfloat16"].detach())
        kinds.update(gaps=grid[:, ::2], slice=grid[1], tied=kinds["bfloat16"])
        others = {"history": [1, 2], "seen": {"a": [3]}}
        holders = {"tensors": Holder(state), "others": Holder(others)}
        write = TorchControls(model=nn.Linear(1, 1), **holders).stage()
        for tensor in state.values():
            tensor.zero_()
        others["seen"]["a"].append(4)
        write(tmp_path / "model.pt")
        saved = read(tmp_path / "model.pt")
        tensors = saved["tensors"]
        assert_same(tensors, kinds)
        assert saved["others"] == {"history": [1, 2], "seen": {"a": [3]}}
        for name in ("channels last", "transposed"):
            assert tensors[name].stride() == kinds[name].stride()
        assert tensors["tied"].data_ptr() == tensors["bfloat16"].data_ptr()
        assert tensors["slice"].untyped_storage().nbytes() == 12 * 4

    def test_one_block_serves_all_saves_and_goes_with_the_run(self, tmp_path, monkeypatch):
        blocks, take = [], buffers.HostBuffers.take

        def noting(self, *arguments):
            taken = take(self, *arguments)
            blocks.append((taken[0].ctypes.data, self._block.size))
            return taken

        monkeypatch.setattr(buffers.HostBuffers, "take", noting)
        model, optimizer, step = self.make()
        model.register_parameter("large", nn.Parameter(torch.ones(250_000, device=self.device)))
        saving = ss.Snapshot(tmp_path / "{step}", ss.Every(1) | ss.AtEnd())
        controls = TorchControls(model=model, optimizer=optimizer)
        with ss.Tracker([saving], controls=controls) as tracker:
            for _ in tracker.steps(range(3)):
                tracker.record(loss=step())
        assert len(blocks) == 3  # the final save makes no copy
        assert len(set(blocks)) == 1
        assert 10**6 < blocks[0][1] < 1.05 * 10**6
        assert saving._manager.buffers._block.size == 0

    @pytest.mark.parametrize("value", [math.nan, math.inf])
    @pytest.mark.parametrize("name", ["model.2.weight", "optimizer.state.0.exp_avg"])
    def test_the_copy_is_what_is_checked(self, name, value):
        model, optimizer, step = self.make()
        step()
        controls = TorchControls(model=model, optimizer=optimizer)
        moment = optimizer.state[model[0].weight]["exp_avg"]
        tensor = model[2].weight.detach() if "model" in name else moment
        sound = controls.copy_state(buffers.HostBuffers())
        tensor.fill_(value)
        broken = controls.copy_state(buffers.HostBuffers())
        expected = controls.find_non_finite()
        tensor.zero_()
        assert sound.find_non_finite() == {}
        assert repr(broken.find_non_finite()) == repr(expected) == repr({name: value})

    def test_a_run_resumed_from_a_copy_equals_an_uninterrupted_one(self, tmp_path):
        def train(steps, *callbacks):
            model, optimizer, step = self.make()
            controls = TorchControls(model=model, optimizer=optimizer)
            with ss.Tracker(callbacks, controls=controls) as tracker:
                for _ in tracker.steps(range(steps)):
                    tracker.record(loss=step())
            return on_host(model.state_dict())

        callbacks = [ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", ss.At(2))]
        train(4, *copy.deepcopy(callbacks))
        assert_same(train(6, *callbacks), train(6))
