"""Snapshots that have what trains and a fingerprint of the rest, against uninterrupted runs."""

import gc
import weakref

import pytest
import torch
from torch import nn

import stepsignal as ss
from frozen_bases import check_resume, quick_searches, saved_names, train, weights_of  # noqa: F401
from helpers import contents
from stepsignal.adapters.torch import TorchControls, Trainable, fingerprints

pytestmark = pytest.mark.usefixtures("quick_searches")
HEAD = {"3.weight", "3.bias"}


def new_model(is_resumed=False, seed=0):
    """Only the head trains, and a resumed process draws another one."""
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(4, 120), nn.Tanh(), nn.Linear(120, 100)).requires_grad_(False)
    torch.manual_seed(is_resumed)
    return Trainable(nn.Sequential(*base, nn.Linear(100, 1)))


def test_a_snapshot_has_what_trains_and_resumes_exactly(tmp_path):
    assert check_resume(new_model, tmp_path) == HEAD


def test_what_is_not_marked_is_saved_whole(tmp_path):
    model = nn.Sequential(Trainable(nn.Linear(4, 4)), nn.Linear(4, 4), nn.Linear(4, 1))
    model[:2].requires_grad_(False)
    train(model, tmp_path, 1)
    assert saved_names(tmp_path / "1") == {"1.weight", "1.bias", "2.weight", "2.bias"}
    with pytest.raises(TypeError, match="model must be"):
        Trainable(model.state_dict())


def swap_two_rows(model):
    model[2].weight[[0, 1]] = model[2].weight[[1, 0]]


OTHER_BASES = {
    "one bit": (lambda model: model[2].weight.view(torch.int32)[7, 9].bitwise_xor_(1), "2.weight"),
    "two rows swapped": (swap_two_rows, "1 of the 4 .* 2.weight"),
    "another type": (lambda model: model.bfloat16(), r"was float32 \[120, 4\].* is bfloat16"),
    "another layer": (lambda model: model.append(nn.Linear(1, 1)), "only the model has 4.bias"),
}


@pytest.mark.parametrize("how", OTHER_BASES)
def test_another_base_is_refused_before_anything_changes(how, tmp_path):
    train(new_model(), tmp_path, 2)
    (change, cause), model, files = OTHER_BASES[how], new_model(), contents(tmp_path)
    change(model)
    before, optimizer = weights_of(model), torch.optim.Adam(model.parameters())
    controls = TorchControls(optimizer=optimizer, model=model)
    for load in (controls.load, controls.load_weights, controls.roll_back):
        with pytest.raises(ValueError, match=cause):
            load(str(tmp_path / "2/model.pt"))
    with pytest.raises(ValueError, match=cause):
        train(model, tmp_path, 4)
    assert (weights_of(model), optimizer.state, contents(tmp_path)) == (before, {}, files)


def test_it_loads_into_an_unmarked_model_in_which_everything_trains(tmp_path):
    model, plain = new_model(), nn.Sequential(nn.Linear(4, 120), nn.Tanh(), nn.Linear(120, 100))
    plain.load_state_dict(model[:3].state_dict())
    train(model, tmp_path, 2)
    ss.load_snapshot(tmp_path / "2", TorchControls(model=plain.append(nn.Linear(100, 1))))
    assert weights_of(plain) == weights_of(model)


def test_a_frozen_batch_norms_statistics_are_resumed_and_rolled_back(tmp_path):
    def make(is_resumed):
        model = new_model(is_resumed)
        model[1] = Trainable(nn.BatchNorm1d(120).requires_grad_(False))
        return model

    statistics = {"1.running_mean", "1.running_var", "1.num_batches_tracked"}
    assert check_resume(make, tmp_path) == HEAD | statistics
    model = make(False)
    train(model, tmp_path / "back", 2)
    ss.load_snapshot(tmp_path / "back/0", TorchControls(model=model))
    assert weights_of(model) == weights_of(make(False))


def replace_with_pruned(layer):
    layer.weight = nn.Parameter(layer.weight.clone(), requires_grad=False)
    layer.weight.data[3, 5] = 0


WRITES = {
    "one element": lambda layer: layer.weight[3, 5].add_(1),
    "a new parameter": replace_with_pruned,
    "all, through data": lambda layer: layer.weight.data.mul_(0.5),
    "a row, through data": lambda layer: layer.weight.data[97].zero_(),
    "a column, through data": lambda layer: layer.weight.data[:, 61].zero_(),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_frozen_weight_that_changes_is_saved(write, tmp_path):
    def before_step(model, step):
        if step == 1:
            WRITES[write](model[2])

    assert check_resume(new_model, tmp_path, before_step=before_step) == HEAD | {"2.weight"}


def test_a_snapshot_from_before_a_frozen_weight_was_overwritten_is_refused(tmp_path):
    model = new_model()
    train(model, tmp_path, 2)
    model[2].weight.data[0, 1] += 1  # the sample lacks this element
    with pytest.raises(ValueError, match="2.weight, which this process has overwritten"):
        ss.load_snapshot(tmp_path / "0", TorchControls(model=model))


def test_a_cast_in_the_run_does_not_change_which_base_is_expected(tmp_path):
    def make():
        layer = nn.Linear(2, 2).requires_grad_(False)
        nn.init.zeros_(layer.bias)
        return TorchControls(model=Trainable(layer)), layer

    controls, layer = make()
    controls.check_complete()
    layer.bfloat16()
    controls.save(tmp_path / "model.pt")
    controls, fresh = make()
    controls.load(tmp_path / "model.pt")
    assert weights_of(fresh) == weights_of(layer)


def unfreeze_for_a_while(model, step):
    model[0].requires_grad_(step == 1)


def test_a_weight_that_has_trained_is_saved_though_frozen_again(tmp_path):
    names = check_resume(new_model, tmp_path, before_step=unfreeze_for_a_while)
    assert names == HEAD | {"0.weight", "0.bias"}


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize("action", [ss.RestoreWeights, ss.Rollback])
def test_a_snapshot_from_before_a_weight_was_unfrozen_can_be_restored(action, is_resumed, tmp_path):
    model, early = new_model(), tmp_path / "early"
    for steps in (3, 4) if is_resumed else (4,):
        model = new_model()
        callbacks = ss.Snapshot(early, ss.At(1)), action(early, ss.At(4))
        train(model, tmp_path / "all", steps, *callbacks, before_step=unfreeze_for_a_while)
    expected = new_model()
    train(expected, tmp_path / "one", 1)
    assert weights_of(model) == weights_of(expected)


def test_a_script_in_stages_resumes_although_its_second_freezes_what_its_first_trained(tmp_path):
    def script(folder, steps):
        model = new_model()
        ran = train(model, folder, 2)
        model[3].requires_grad_(False)
        model[0].requires_grad_(True)
        return ran + train(model, folder, steps), weights_of(model)

    script(tmp_path / "cut", 3)
    assert script(tmp_path / "cut", 5) == ([4, 5], script(tmp_path / "whole", 5)[1])


def test_tied_weights_are_left_out_or_saved_under_all_their_names(tmp_path):
    def make(is_resumed):
        torch.manual_seed(0)
        frozen, trained = nn.Linear(4, 4, False).requires_grad_(False), nn.Linear(4, 4, False)
        return Trainable(nn.Sequential(frozen, trained, frozen, trained))

    assert check_resume(make, tmp_path) == {"1.weight", "3.weight"}


class Quantized(nn.Module):
    """It keeps its weight in buffers, as the layers of GPTQ and AWQ do."""

    def __init__(self, scale):
        super().__init__()
        self.register_buffer("qweight", torch.arange(16, dtype=torch.int8).reshape(4, 4))
        self.register_buffer("scales", torch.full((4,), scale))

    def forward(self, x):
        return x @ (self.qweight * self.scales)


def test_a_quantized_layers_buffers_belong_to_the_base(tmp_path):
    def make(is_resumed, scale=0.1):
        torch.manual_seed(is_resumed)
        return Trainable(nn.Sequential(Quantized(scale), nn.Linear(4, 1)))

    assert check_resume(make, tmp_path) == {"1.weight", "1.bias"}
    with pytest.raises(ValueError, match="other frozen weights.* 0.scales"):
        train(make(False, scale=0.2), tmp_path / "cut", 6)


def test_no_save_reads_the_base_whole(tmp_path, monkeypatch):
    names, read = [], fingerprints.read
    monkeypatch.setattr(fingerprints, "read", lambda some: names.extend(some) or read(some))
    train(new_model(), tmp_path, 5, ss.RestoreWeights(tmp_path / "{step}", ss.At(3)))
    assert names == ["0.weight", "0.bias", "2.weight", "2.bias"] * 2  # at the start and the load


def test_the_model_is_freed_after_the_run(tmp_path):
    model = new_model()
    train(model, tmp_path, 1)
    references = weakref.ref(model), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def checksum_in_python(tensor):
    """Snapshots hold this number, so it may never change."""

    def mixed(value):
        product = value * 0x2545F4914F6CDD1D % 2**64
        return product ^ (product >> 32)

    def summed(values, axis):
        if not isinstance(values, list):
            return mixed(values) if tensor.element_size() == 8 else values
        factors = (mixed(mixed(index + 1 + (axis << 48))) | 1 for index in range(len(values)))
        return sum(summed(one, axis + 1) * factor for one, factor in zip(values, factors))

    bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return summed(bits.tolist(), 0) % 2**64


ON_GPU = pytest.param(
    "cuda",
    marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
)


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
def test_a_checksum_depends_on_the_values_alone(device, monkeypatch):
    monkeypatch.setattr(fingerprints, "_BLOCK_SIZE", 16)
    monkeypatch.setattr(fingerprints, "_BLOCK_SIZE_ON_CPU", 16)
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool):
        for shape in ((), (0, 3), (50,), (7, 9), (3, 1, 20, 2)):
            tensor = torch.randn(shape).to(dtype)
            strided = tensor.transpose(0, -1).contiguous().transpose(0, -1)
            for one in (tensor, strided):
                found = fingerprints.read({"": one.to(device)})[""].checksum
                assert found % 2**64 == checksum_in_python(tensor)


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
def test_the_same_base_is_accepted_on_another_device_and_in_another_layout(device, tmp_path):
    trained = new_model()
    train(trained, tmp_path, 2)
    model = new_model(True).to(device)
    model[2].weight.data = model[2].weight.t().contiguous().t()
    ss.load_snapshot(tmp_path / "2", TorchControls(model=model))
    assert weights_of(model) == weights_of(trained)
    TorchControls(model=model.cpu()).save(tmp_path / "model.pt")
    assert saved_names(tmp_path) == HEAD
