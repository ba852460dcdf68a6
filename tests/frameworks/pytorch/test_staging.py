"""Copies of the state for a snapshot in the background, and the memory that a save takes."""

import gc
import sys
import threading

import pytest
import torch
from torch import nn

import stepsignal as ss
from stepsignal.adapters.torch import TorchControls
from stepsignal.arrays import torch_transfers
from stepsignal.staging.buffers import HostBuffers
from torch_staging import Holder, StagedCopies, assert_same, read

pytestmark = pytest.mark.varies


class Tagged(torch.Tensor):
    """A subclass that keeps its values in a storage of its own."""


def save_once(controls, path, trigger=None, **options):
    with ss.Tracker([ss.Snapshot(path, trigger or ss.At(1), **options)], controls=controls) as run:
        for _ in run.steps(range(2)):
            run.record(loss=1.0)


class TestCpu(StagedCopies):
    device = "cpu"


def test_a_sparse_tensor_is_copied_by_its_parts(tmp_path):
    sparse = torch.eye(3).to_sparse()
    write = TorchControls(model=nn.Linear(1, 1), counts=Holder({"x": sparse})).stage()
    sparse.values().zero_()
    write(tmp_path / "model.pt")
    assert_same(read(tmp_path / "model.pt")["counts"]["x"].to_dense(), torch.eye(3))


@pytest.mark.newer_torch
def test_a_tensor_that_cannot_be_copied_is_written_in_the_loop(tmp_path):
    tagged = torch.ones(2).as_subclass(Tagged)
    controls = TorchControls(model=nn.Linear(1, 1), odd=Holder({"x": tagged}))
    with torch.serialization.safe_globals([Tagged]):
        assert controls.copy_state(HostBuffers()) is None
        save_once(controls, tmp_path / "s")
        found = read(tmp_path / "s/model.pt")["odd"]["x"]
    assert (type(found), found.tolist()) == (Tagged, [1, 1])


@pytest.mark.parametrize("odd", [torch.ones(2).as_subclass(Tagged), threading.Thread])
@pytest.mark.parametrize("background", [True, False])
def test_a_state_that_could_not_be_loaded_is_refused_at_its_first_save(odd, background, tmp_path):
    controls = TorchControls(model=nn.Linear(1, 1), odd=Holder({"x": [odd]}))
    with pytest.raises(ValueError, match="more than tensors and plain data"):
        save_once(controls, tmp_path / "s", background=background)
    assert not [*tmp_path.iterdir()]


def test_a_subclass_that_saves_more_is_not_bypassed(tmp_path):
    class WithNotes(TorchControls):
        def save(self, path):
            super().save(path)
            torch.save(torch.ones(1), f"{path}.notes")

    save_once(WithNotes(model=nn.Linear(1, 1)), tmp_path / "s")
    assert (tmp_path / "s/model.pt.notes").exists()


def peak_megabytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
@pytest.mark.parametrize(
    ("trigger", "background", "copies"),
    [(ss.At(1), None, 1), (ss.At(1), False, 0), (ss.AtEnd(), True, 0)],
    ids=["background", "in the loop", "final"],
)
def test_a_save_holds_one_copy_or_none(trigger, background, copies, tmp_path):
    save_once(TorchControls(model=nn.Linear(1, 1)), tmp_path / "imports")
    model = nn.ParameterList(torch.ones(1024, 1024) for _ in range(20))  # 80 MB
    gc.collect()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # restarts the peak
    before = peak_megabytes()
    save_once(TorchControls(model=model), tmp_path / "s", trigger, background=background)
    assert peak_megabytes() - before == pytest.approx(80 * copies, abs=25)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.cuda
class TestCuda(StagedCopies):
    device = "cuda"

    def test_the_buffers_are_pinned_until_they_are_released(self):
        buffers, allocate = HostBuffers(), torch_transfers.allocator_for([torch.device("cuda:0")])
        (block,) = buffers.take([2**20], allocate)
        assert torch.from_numpy(block).is_pinned()
        memory = block.base.base
        del block
        buffers.release()
        assert not torch.frombuffer(memory, dtype=torch.uint8).is_pinned()

    @pytest.mark.parametrize("is_on_side", [False, True])
    def test_the_copy_comes_after_the_work_that_is_queued(self, is_on_side, tmp_path):
        model = nn.Linear(1000, 1000, device="cuda")
        controls, buffers = TorchControls(model=model), HostBuffers()
        controls.copy_state(buffers)  # pinning memory waits for the device by itself
        stream = torch.cuda.Stream() if is_on_side else torch.cuda.current_stream()
        with torch.cuda.stream(stream), torch.no_grad():
            torch.cuda._sleep(10**8)
            model.weight.fill_(3)
            staged = controls.copy_state(buffers)
            model.weight.fill_(4)
        staged.write(tmp_path / "model.pt")
        assert read(tmp_path / "model.pt")["model"]["weight"].unique().tolist() == [3]

    def test_the_copy_takes_no_memory_on_the_device(self):
        model = nn.Conv2d(256, 256, 3, device="cuda").to(memory_format=torch.channels_last)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.max_memory_allocated()
        assert TorchControls(model=model).copy_state(HostBuffers()).find_non_finite() == {}
        assert torch.cuda.max_memory_allocated() == before

    def test_memory_that_cannot_be_pinned_is_used_as_it_is(self, monkeypatch, tmp_path):
        pinned = torch_transfers.allocator_for([torch.device("cuda:0")])(2**20)
        monkeypatch.setattr(torch_transfers, "shared_block", lambda size: pinned)  # not twice
        model = nn.Linear(3, 3, device="cuda")
        TorchControls(model=model).stage()(tmp_path / "model.pt")
        assert_same(read(tmp_path / "model.pt")["model"]["weight"], (model.weight * 1).cpu())

    def test_a_forked_loader_can_run_beside_pinned_buffers(self, tmp_path):
        model, _, step = self.make()
        loader = torch.utils.data.DataLoader(range(2), num_workers=1)
        saving = ss.Snapshot(tmp_path / "{step}", ss.Every(1))
        with ss.Tracker([saving], controls=TorchControls(model=model)) as tracker:
            for _ in tracker.epochs(3):
                for _ in tracker.steps(loader):
                    tracker.record(loss=step())
        assert_same(read(tmp_path / "6/model.pt")["model"]["0.weight"], model[0].weight.cpu())
