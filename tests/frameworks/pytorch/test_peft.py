"""PEFT's models in a plain loop, against uninterrupted runs."""

import shutil

import pytest
import torch
from torch import nn

import stepsignal as ss
from frozen_bases import (
    check_resume,
    quick_searches,  # noqa: F401
    saved_names,
    train,
    trained_names,
    weights_of,
)
from released import SAMPLES
from stepsignal.adapters.torch import TorchControls

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("quick_searches")


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["0", "2"], **options})


def new_model(is_resumed=False, wrap=peft.get_peft_model, has_new_head=False, **options):
    """A resumed process has the same base, but draws other adapters."""
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 1))
    torch.manual_seed(1 + is_resumed)
    if has_new_head:
        base[3].reset_parameters()
    return wrap(base, lora(**options))


def injected(base, config):
    return peft.inject_adapter_in_model(config, base)


@pytest.mark.parametrize(
    "options", [{}, {"wrap": injected}, {"bias": "all"}, {"use_dora": True}], ids=str
)
def test_a_snapshot_has_what_trains_and_resumes_exactly(options, tmp_path):
    names = check_resume(lambda is_resumed: new_model(is_resumed, **options), tmp_path)
    assert names == trained_names(new_model(**options))


def test_a_compiled_and_replicated_model_saves_what_fits_the_plain_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, model = torch.distributed.FileStore(str(tmp_path / "store"), 1), new_model()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
        train(model, tmp_path / "run", 2, controlled=wrapped)
    finally:
        torch.distributed.destroy_process_group()
    plain = new_model(True)
    ss.load_snapshot(tmp_path / "run/2", TorchControls(model=plain))
    assert saved_names(tmp_path / "run/2") == trained_names(plain)
    assert weights_of(plain) == weights_of(model)


def test_a_random_head_in_modules_to_save_needs_no_seed(tmp_path):
    options = {"has_new_head": True, "modules_to_save": ["3"]}
    names = check_resume(lambda is_resumed: new_model(is_resumed, **options), tmp_path)
    assert not any("base_layer" in name for name in names)


def test_a_random_frozen_head_is_refused_by_name(tmp_path):
    train(new_model(has_new_head=True), tmp_path, 1)
    with pytest.raises(ValueError, match=r"2 of the 6 .*model\.3\.weight.* set the seed"):
        train(new_model(True, has_new_head=True), tmp_path, 2)


def test_an_inactive_adapter_is_saved(tmp_path):
    def make(is_resumed):
        model = new_model(is_resumed)
        model.add_adapter("other", lora())
        return model

    assert check_resume(make, tmp_path) == {key for key in make(0).state_dict() if "lora" in key}


def test_a_base_that_a_random_decomposition_has_rewritten_is_saved(tmp_path):
    options = {"init_lora_weights": "pissa_niter_1"}
    names = check_resume(lambda is_resumed: new_model(is_resumed, **options), tmp_path)
    assert names == {name for name in new_model().state_dict() if ".3." not in name}


def test_adapters_that_are_disabled_at_the_first_save_are_saved(tmp_path):
    model, fresh = new_model(init_lora_weights=False), new_model(True)
    with model.disable_adapter():
        TorchControls(model=model).save(tmp_path / "model.pt")
    TorchControls(model=fresh).load(tmp_path / "model.pt")
    assert weights_of(fresh) == weights_of(model)


@pytest.mark.parametrize("is_temporary", [True, False])
def test_an_adapter_that_is_merged_at_a_save_counts_once(is_temporary, tmp_path):
    model, fresh, x = new_model(), new_model(True), torch.ones(4)
    train(model, tmp_path / "run", 2)
    model.merge_adapter()
    if not is_temporary:
        model.requires_grad_(False)
    TorchControls(model=model).save(tmp_path / "model.pt")
    if is_temporary:
        model.unmerge_adapter()
    TorchControls(model=fresh).load(tmp_path / "model.pt")
    assert (weights_of(fresh), fresh(x).item()) == (weights_of(model), model(x).item())
    assert fresh.get_model_status().merged_adapters == ([] if is_temporary else ["default"])


def merge_and_unmerge(model, step):
    model.merge_adapter()
    model.unmerge_adapter()


def test_the_rounding_that_a_merge_leaves_is_resumed_exactly(tmp_path):
    names = check_resume(new_model, tmp_path, before_step=merge_and_unmerge)
    assert any("base_layer" in name for name in names)


def test_a_snapshot_from_before_a_merge_loads_once_that_is_undone(tmp_path):
    model = new_model()
    train(model, tmp_path, 3)
    model.merge_adapter()
    with pytest.raises(ValueError, match=r"call unmerge_adapter\(\) first"):
        ss.load_snapshot(tmp_path / "0", TorchControls(model=model))
    model.unmerge_adapter()
    ss.load_snapshot(tmp_path / "0", TorchControls(model=model))
    assert weights_of(model) != weights_of(new_model())
    torch.testing.assert_close(model.state_dict(), new_model().state_dict(), atol=1e-7, rtol=0)


def test_a_model_whose_adapter_is_merged_for_good_is_saved_whole(tmp_path):
    model = new_model().merge_and_unload()
    TorchControls(model=model).save(tmp_path / "model.pt")
    assert saved_names(tmp_path) == set(model.state_dict())


def test_a_whole_snapshot_of_release_0_2_resumes(tmp_path):
    """That release wrote the sample with ``train(new_model(), folder, 3)``."""
    shutil.copytree(SAMPLES / "0.2/peft", tmp_path / "cut/3")
    whole, resumed = new_model(), new_model(True, has_new_head=True)
    train(whole, tmp_path / "whole", 5)
    assert train(resumed, tmp_path / "cut", 4) == [4]
    resumed = new_model(True, has_new_head=True)
    assert train(resumed, tmp_path / "cut", 5) == [5]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
