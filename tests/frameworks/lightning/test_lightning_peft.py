"""A LightningModule that has a PEFT model as an attribute, against uninterrupted runs."""

import pytest
import torch
from torch import nn

import stepsignal as ss
from frozen_bases import CrashAt, saved_names, trained_names, weights_of
from lightning_model import pl, trainer_for
from stepsignal.adapters.lightning import TrackerCallback
from stepsignal.adapters.torch import TorchControls
from stepsignal.testing import Job

peft = pytest.importorskip("peft")


class Tuned(pl.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(0)
        base = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8))
        torch.manual_seed(seed)
        self.peft_config = peft.LoraConfig(r=2, target_modules=["0"])  # PEFT's models have one too
        self.net = peft.get_peft_model(base, self.peft_config)
        self.head = nn.Linear(8, 1, bias=False).requires_grad_(False)

    def training_step(self, x):
        return (self.head(self.net(x)) - x[:, :1]).square().mean()

    def validation_step(self, x):
        self.log("val_loss", self.training_step(x))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class SwapsHalves(pl.Callback):
    """Validates with half of every weight, frozen or not, or of only those that train."""

    def __init__(self, only_trained):
        self.only_trained = only_trained

    def scale(self, module, factor):
        for weight in module.parameters():
            if weight.requires_grad or not self.only_trained:
                weight.data *= factor

    def on_validation_start(self, trainer, module):
        self.scale(module, 0.5)

    def on_validation_end(self, trainer, module):
        self.scale(module, 2)


def fit(module, folder, others=(), epochs=2, crash_at=None, **options):
    x = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    loader, job = torch.utils.data.DataLoader(x, 2), Job(folder, epochs, validation=(1.0,))
    usual = ss.defaults(folder, snapshot=ss.At(4), best="eval/loss", **options)
    tracker = ss.Tracker([*usual, CrashAt(crash_at)])
    trainer_for(job, TrackerCallback(tracker), *others).fit(module, loader, loader)
    return weights_of(module)


def check_resume(folder, others=tuple):
    with pytest.raises(InterruptedError):
        fit(Tuned(), folder / "cut", crash_at=5, others=others())
    resumed = fit(Tuned(seed=1), folder / "cut", others=others())
    assert resumed == fit(Tuned(), folder / "whole", others=others())


def test_only_the_peft_models_base_is_left_out_and_a_resume_is_exact(tmp_path):
    check_resume(tmp_path)
    assert saved_names(tmp_path / "cut/snapshots/4") == {*trained_names(Tuned()), "head.weight"}
    other = Tuned()
    other.net.base_model.model[2].bias += 1
    with pytest.raises(ValueError, match=r"other frozen weights.*model\.2\.bias"):
        fit(other, tmp_path / "cut")


@pytest.mark.parametrize("only_trained", [True, False])
def test_a_best_snapshot_has_the_scored_and_the_trained_weights(only_trained, tmp_path):
    trained, swap = Tuned(), SwapsHalves(only_trained)
    fit(trained, tmp_path / "first", others=[swap], epochs=1)
    best, small = tmp_path / "first/best", {*trained_names(trained), "head.weight"}
    assert saved_names(best) == (small if only_trained else set(trained.state_dict()))
    assert saved_names(best, "stepsignal.trained") == small
    scored = Tuned(seed=1)
    ss.load_snapshot(best, TorchControls(model=scored))
    swap.scale(trained, 0.5)
    assert weights_of(scored) == weights_of(trained)
    resumed = fit(Tuned(seed=1), tmp_path / "on", others=[swap], start_from=best)
    assert resumed == fit(Tuned(), tmp_path / "whole")


def test_an_average_of_all_weights_is_resumed_exactly(tmp_path):
    check_resume(tmp_path, lambda: [pl.callbacks.EMAWeightAveraging(decay=0.7)])
