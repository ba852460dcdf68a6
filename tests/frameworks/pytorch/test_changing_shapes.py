"""Added parameter groups, lazy modules and compiled parts, beside uninterrupted runs."""

from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import stepsignal as ss
from frozen_bases import CrashAt, quick_searches, saved_names, weights_of  # noqa: F401
from stepsignal.adapters.torch import TorchControls, TrackerHook, Trainable

pytestmark = pytest.mark.usefixtures("quick_searches")


def halving(step):
    return 0.5 ** (step / 4)


class Wrapper(torch.optim.Optimizer):
    """Shares its groups with the optimizer that does the work, as sharpness-aware ones do."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})
        self.base = torch.optim.Adam(self.param_groups, lr)
        self.param_groups, self.defaults = self.base.param_groups, self.base.defaults

    def step(self):
        self.base.step()


class Tuning:
    """Trains a head, and unfreezes a layer at the start of each later epoch of three steps."""

    def __init__(self, kind=torch.optim.Adam, mark=lambda model: model, lr=0.1):
        torch.manual_seed(0)
        self.model = mark(nn.Sequential(*(nn.Linear(2, 2) for _ in range(4))))
        self.model[:2].requires_grad_(False)
        self.optimizer = kind(self.model[2].parameters(), lr)
        self.other = torch.optim.SGD(self.model[3].parameters(), 0.1, 0.9)
        self.scheduler = schedulers.LambdaLR(self.optimizer, halving)
        self.function = halving

    def unfreeze(self, layer):
        weights = reversed([*self.model[layer].requires_grad_().parameters()])
        self.optimizer.add_param_group({"params": weights, "lr": 0.02, "betas": (0.5, 0.9)})
        self.scheduler.base_lrs.append(0.02)
        self.scheduler.lr_lambdas.append(self.function)

    def train(self, folder, *more, crash=None, spike=None, **options):
        names = "model", "optimizer", "other", "scheduler"
        controls = TorchControls(**{name: getattr(self, name) for name in names})
        callbacks = ss.defaults(folder, snapshot=ss.Every(1), keep=9, **options)
        tracker = ss.Tracker([*callbacks, CrashAt(crash), *more], controls=controls, flush_every=1)
        self.rates = []
        with suppress(InterruptedError), tracker:
            for epoch in tracker.epochs(3):
                if epoch:
                    self.unfreeze(2 - epoch)
                for _ in tracker.steps(range(3)):
                    self.model.zero_grad()
                    loss = self.model(torch.randn(4, 2)).square().mean()
                    loss = loss * (torch.nan if tracker.step == spike else 1)
                    loss.backward()
                    self.rates.append([group["lr"] for group in self.optimizer.param_groups])
                    for part in (self.optimizer, self.other, self.scheduler):
                        part.step()
                    tracker.record(loss=loss)
        return weights_of(self.model)


@pytest.mark.parametrize(
    "options", [{}, {"kind": Wrapper}, {"mark": Trainable}], ids=["plain", "wrapped", "base"]
)
def test_added_groups_are_rebuilt_between_epochs_and_within_one(options, tmp_path):
    for step in (4, 5, 7, 8):
        Tuning(**options).train(tmp_path / "cut", crash=step)
    assert Tuning(**options).train(tmp_path / "cut") == Tuning(**options).train(tmp_path / "whole")


@pytest.mark.parametrize("options", [{"kind": Wrapper}, {"mark": Trainable}])
def test_added_groups_survive_a_rollback_and_start_afresh(options, tmp_path):
    run, seen = Tuning(**options), {}

    @ss.when(ss.Every(1))
    def note(tracker):
        tracker.at_safe_point(lambda _: seen.update({tracker.step: weights_of(run.model)}))

    path = tmp_path / "early"
    steering = ss.Snapshot(path, ss.At(2)), ss.Rollback(path, ss.Spike()), note
    run.train(tmp_path, *steering, crash=6, spike=4)
    states = getattr(run.optimizer, "base", run.optimizer).state
    assert seen[5] == seen[2] != seen[4]
    assert [states[run.model[index].weight]["step"] for index in (1, 2)] == [1, 3]
    assert run.rates[5] == [0.1 * halving(5), 0.02 * halving(5)]


def test_a_branch_or_an_accepted_rate_has_the_added_groups_follow_the_first(tmp_path):
    parent = Tuning()
    weights, snapshot = parent.train(tmp_path / "parent"), tmp_path / "parent/snapshots/4"
    assert Tuning().train(tmp_path / "same", start_from=snapshot) == weights
    Tuning().train(tmp_path / "accepted", crash=5)
    for name, options in (
        ("branch", {"start_from": snapshot}),
        ("accepted", {"accept_changes": True}),
    ):
        run = Tuning(lr=0.2)
        run.train(tmp_path / name, **options)
        assert run.rates[:2] == [
            pytest.approx([0.2 * halving(n), 0.04 * halving(n)]) for n in (4, 5)
        ]
    run = Tuning()
    run.scheduler = schedulers.LambdaLR(run.optimizer, lambda step: 1 / (step + 1))
    run.train(tmp_path / "curve", crash=6, start_from=snapshot)
    assert run.rates == [pytest.approx([0.1 / count, 0.02 / count]) for count in (5, 6)]


@pytest.mark.parametrize("adds_group", [False, True])
def test_a_restart_passes_through_a_stage_that_trains_other_weights(adds_group, tmp_path):
    def train(folder, crash=None):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        optimizer = torch.optim.Adam(model[1].parameters(), 0.1)
        tracker = ss.Tracker([*ss.defaults(folder, snapshot=ss.Every(1)), CrashAt(crash)])
        for epochs in (1, 2):
            with TrackerHook(tracker, optimizer, model=model) as hook:
                for _ in tracker.epochs(epochs):
                    for _ in tracker.steps(range(3)):
                        model.zero_grad()
                        model(torch.randn(2)).square().backward()
                        hook.add(loss=1.0)
                        optimizer.step()
            if epochs == 1 and adds_group:
                optimizer.add_param_group({"params": model[0].parameters()})
            else:
                optimizer = torch.optim.Adam(model[0].parameters(), 0.1)
        return weights_of(model)

    with pytest.raises(InterruptedError):
        train(tmp_path / "cut", crash=5)
    assert train(tmp_path / "cut") == train(tmp_path / "whole")


def test_a_group_with_a_function_of_its_own_needs_before_load(tmp_path):
    def tuning():
        run = Tuning()
        run.function = lambda step: 1 / step
        return run

    tuning().train(tmp_path / "cut", crash=5)
    with pytest.raises(ValueError, match="function of its own for parameter group 1.*before_load"):
        tuning().train(tmp_path / "cut")
    run = tuning()
    weights = run.train(tmp_path / "cut", before_load=lambda found: run.unfreeze(1))
    assert weights == tuning().train(tmp_path / "whole")


def test_a_group_that_the_script_has_dropped_is_refused_and_another_order_is_not(tmp_path):
    model = nn.Linear(1, 1)
    saved = torch.optim.Adam([{"params": [model.weight]}, {"params": [model.bias]}])
    TorchControls(model=model, optimizer=saved).save(tmp_path / "two")
    with pytest.raises(ValueError, match=r"other weights.*\[1, 1\].*\[1\].*start_from"):
        TorchControls(model=model, optimizer=torch.optim.Adam([model.bias])).load(tmp_path / "two")
    saved = torch.optim.SGD([model.weight, model.bias], 0.1, 0.9)
    model(torch.tensor([3.0])).backward()
    saved.step()
    TorchControls(model=model, optimizer=saved).save(tmp_path / "one")
    loaded = torch.optim.SGD([model.bias, model.weight], 0.1, 0.9)
    TorchControls(model=model, optimizer=loaded).load(tmp_path / "one")
    assert [loaded.state[one]["momentum_buffer"].item() for one in model.parameters()] == [3, 1]


def test_a_weight_that_was_unfrozen_within_its_group_trains_after_a_load(tmp_path):
    def controls():
        model = nn.Linear(1, 1).requires_grad_(False)
        return model, TorchControls(model=model, optimizer=torch.optim.SGD(model.parameters(), 1))

    (first, saving), (second, loading) = controls(), controls()
    first.bias.requires_grad_()
    saving.save(tmp_path / "model.pt")
    loading.load(tmp_path / "model.pt")
    assert [weight.requires_grad for weight in second.parameters()] == [False, True]


def lazy_model(seed=0):
    torch.manual_seed(seed)
    norms = nn.LazyBatchNorm1d(), nn.LazyInstanceNorm1d()
    return nn.Sequential(nn.LazyConv1d(2, 1), *norms, nn.Flatten(), nn.LazyLinear(1))


def train_lazily(model, folder, *more, crash=None, spike=None, every=9):
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    controls = TorchControls(model=model, optimizer=optimizer)
    callbacks = [*ss.defaults(folder, snapshot=ss.Every(every, at_start=True), keep=9), *more]
    callbacks.append(CrashAt(crash))
    tracker = ss.Tracker(callbacks, controls=controls, total_steps=4, flush_every=1)
    with suppress(InterruptedError), tracker:
        for step in tracker.steps():
            optimizer.zero_grad()
            loss = model(torch.randn(4, 3, 5)).square().mean() * (torch.nan if step == spike else 1)
            loss.backward()
            optimizer.step()
            tracker.record(loss=loss)
    return weights_of(model)


@pytest.mark.parametrize("step", [1, 3])
def test_a_lazy_model_resumes_from_before_and_after_its_first_pass(step, tmp_path):
    train_lazily(lazy_model(), tmp_path / "cut", crash=step, every=2)
    resumed = train_lazily(lazy_model(seed=1), tmp_path / "cut")
    assert resumed == train_lazily(lazy_model(), tmp_path / "whole")


def test_a_lazy_model_rolls_back_to_the_weights_that_its_first_pass_gave_it(tmp_path):
    expected = lazy_model().eval()
    expected(torch.randn(4, 3, 5))
    rollback = ss.Rollback(tmp_path / "snapshots/{step}", ss.Spike())
    assert train_lazily(lazy_model(), tmp_path, rollback, spike=3) == weights_of(expected)


def test_a_resumed_lazy_model_that_rolls_back_to_the_start_is_initialised_anew(tmp_path):
    train_lazily(lazy_model(), tmp_path, crash=3, every=2)
    model = lazy_model()
    trained = train_lazily(model, tmp_path)
    ss.load_snapshot(tmp_path / "snapshots/0", TorchControls(model=model))
    assert weights_of(model)["0.weight"] != trained["0.weight"]
    assert (model[1].running_var.tolist(), model[1].weight.tolist()) == ([1, 1], [1, 1])


def test_a_lazy_model_loads_either_snapshot_outside_training(tmp_path):
    trained, model = train_lazily(lazy_model(), tmp_path, every=4), lazy_model()
    ss.load_snapshot(tmp_path / "snapshots/0", TorchControls(model=model))
    assert model[0].has_uninitialized_params()
    ss.load_snapshot(tmp_path / "snapshots/4", TorchControls(model=model))
    assert weights_of(model) == trained


def nested(inner, outer, has_base):
    """Return a model with parts that are compiled or not, and the plain parts inside it."""
    torch.manual_seed(0)
    parts = nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2), nn.InstanceNorm1d(2)
    wrap = {False: lambda part: part, True: lambda part: torch.compile(part, backend="eager")}
    model = nn.Sequential(wrap[outer](nn.Sequential(*map(wrap[inner], parts))))
    return Trainable(model) if has_base else model, nn.Sequential(*parts)


@pytest.mark.parametrize("has_base", [False, True])
@pytest.mark.parametrize("saved_as", [(False, False), (True, True), (False, True)])
def test_a_snapshot_loads_whichever_parts_are_compiled(saved_as, has_base, tmp_path):
    model, trained = nested(*saved_as, has_base)
    nn.init.normal_(trained[1].weight)
    trained[:2](torch.randn(4, 2))
    TorchControls(model=model).save(tmp_path / "model.pt")
    assert "0.1.weight" in saved_names(tmp_path)
    for loaded_as in [(False, False), (True, True), (True, False)]:
        model, loaded = nested(*loaded_as, has_base)
        TorchControls(model=model).load(tmp_path / "model.pt")
        assert weights_of(loaded) == weights_of(trained)


def test_a_snapshot_with_the_wrappers_in_its_names_loads_into_the_plain_model(tmp_path):
    (model, trained), (plain, loaded) = nested(True, True, False), nested(False, False, False)
    nn.init.normal_(trained[1].weight)
    torch.save({"model": model.state_dict()}, tmp_path / "model.pt")
    TorchControls(model=plain).load(tmp_path / "model.pt")
    assert weights_of(loaded) == weights_of(trained)


def test_a_sharded_snapshot_loads_into_a_compiled_part(tmp_path, monkeypatch):
    tensor = pytest.importorskip("torch.distributed.tensor", reason="it needs a newer PyTorch")
    if not hasattr(tensor, "distribute_module"):
        pytest.skip("it needs a newer PyTorch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        mesh = tensor.init_device_mesh("cpu", (1,))
        first, second = (tensor.distribute_module(nn.Linear(2, 2), mesh) for _ in range(2))
        TorchControls(model=nn.Sequential(first)).save_part(str(tmp_path / "model.pt"))
        compiled = nn.Sequential(torch.compile(second, backend="eager"))
        TorchControls(model=compiled).load(str(tmp_path / "model.pt"))
        assert torch.equal(second.weight.to_local(), first.weight.to_local())
    finally:
        torch.distributed.destroy_process_group()
