import pytest
import torch
from torch import nn

import stepsignal as ss
from fake_torch_device import DEVICE, capturing, operations, reads, waits
from sharpness import OWN_LOSSES, WAYS, losses_of
from stepsignal.adapters.torch import TorchControls, TrackerHook, Trainable
from torch_values import TensorValues


class TestFakeDevice(TensorValues):
    device = DEVICE


class Training:
    def __init__(self, device):
        torch.manual_seed(0)
        self.inputs, self.targets = torch.randn(16, 4).to(device), torch.randn(16, 1).to(device)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, foreach=False)
        self.criterion = nn.MSELoss()
        reads.clear()

    def step(self, micro_batches=1):
        self.optimizer.zero_grad()
        for _ in range(micro_batches):
            loss = self.criterion(self.model(self.inputs), self.targets)
            (loss / micro_batches).backward()
        self.optimizer.step()
        return loss


def test_reading_by_hand_costs_a_wait_a_step():
    training = Training(DEVICE)
    for _ in range(100):
        training.step().item()
    assert len(reads) == 100


@pytest.mark.parametrize(("micro_batches", "overlap"), [(1, False), (2, False), (1, True)])
def test_100_steps_in_windows_of_25_cost_4_waits(micro_batches, overlap, tmp_path):
    on_cpu = Training("cpu")
    expected = [on_cpu.step(micro_batches).item() for _ in range(100)]
    training, path = Training(DEVICE), tmp_path / "run.jsonl"
    callbacks = [ss.ProgressBar(), ss.JsonLines(path), ss.StopOnNonFinite(), ss.Log(ss.Every(7))]
    tracker = ss.Tracker(callbacks, flush_every=25, overlap=overlap)
    with TrackerHook(tracker, training.optimizer, criterion=training.criterion) as hook:
        for _ in range(100):
            hook.add(positive=(training.targets > 0).sum(), first=training.inputs[0].bfloat16())
            training.step(micro_batches)
    assert len(reads) == 4
    assert ss.read_run(path)["loss"].tolist() == expected
    assert expected[-1] < expected[0] / 2


def test_nothing_in_the_defaults_waits_when_the_clock_closes_a_window(monkeypatch, tmp_path):
    monkeypatch.setattr("stepsignal.rows.schedule.DEFAULT_SECONDS", 0)  # each step closes one
    on_cpu = Training("cpu")
    expected = [on_cpu.step().item() for _ in range(7)]
    training, history = Training(DEVICE), ss.History()
    monitors = ss.OptimizerSettings(), ss.GradientNorms(), ss.Memory()
    tracker = ss.Tracker([history, *monitors, *ss.defaults(tmp_path)])
    options = {"model": training.model, "criterion": training.criterion}
    with TrackerHook(tracker, training.optimizer, **options):
        training.step()
        tracker.flush()
        for done in (1, 4):
            torch.fake.synchronize()
            waits.clear()
            for _ in range(3):
                training.step()
                assert (history.window()["loss"].tolist(), waits) == (expected[:done], [])
    assert history.window()["loss"].tolist() == expected


@pytest.mark.parametrize("way", WAYS[:4])  # the last replaces the data, which this device ignores
def test_telling_a_second_pass_from_accumulation_costs_no_wait(way):
    reads.clear()
    assert losses_of([way] * 3, device=DEVICE) == pytest.approx(OWN_LOSSES)
    assert len(reads) == 1


def test_a_loop_with_one_loss_a_step_pays_one_copy_for_it():
    training = Training(DEVICE)

    def count_operations():
        operations.clear()
        training.step()
        return len(operations)

    alone = count_operations()
    with TrackerHook(ss.Tracker(flush_every=9), training.optimizer, criterion=training.criterion):
        training.step()
        assert count_operations() - alone <= 2  # a detach and a copy


def test_a_frozen_base_stays_on_its_device_and_has_the_fingerprint_of_the_cpu(tmp_path):
    def controls_on(device):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(100, 100) for _ in range(5))).requires_grad_(False)
        return TorchControls(model=Trainable(model.to(device)))

    controls = controls_on(DEVICE)
    reads.clear()
    controls.check_complete()
    assert len(reads) == 1  # all checksums
    controls.save(tmp_path / "model.pt")
    assert len(reads) == 2  # whether each sample has changed
    assert (tmp_path / "model.pt").stat().st_size < 4 * 100 * 100
    controls_on("cpu").load_weights(tmp_path / "model.pt")


def test_a_nested_mapping_is_not_read():
    history, norm = ss.History(), torch.ones(()).to(DEVICE)
    with ss.Tracker([history], flush_every=10) as tracker:
        reads.clear()
        tracker.record(grad={"norm": norm})
        tracker.record({"loss": norm, "time": {"data": norm}})
        assert reads == []
    assert history.window().names == ("grad/norm", "loss", "time/data")


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float32, 1), (torch.bfloat16, 2)])
@pytest.mark.parametrize("call", ["record", "add"])
def test_20_scalars_of_one_dtype_cost_at_most_two_operations(call, dtype, expected):
    values = {f"v{n}": torch.tensor(n, dtype=dtype).to(DEVICE).requires_grad_() for n in range(20)}
    history = ss.History()
    with ss.Tracker([history]) as tracker:
        operations.clear()
        getattr(tracker, call)({"nested": values}, lr=0.1)
        tracker.record()
        assert len(operations) == expected
    assert [history.window()[f"nested/v{n}"].item() for n in range(20)] == list(range(20))


def test_the_check_for_nan_reads_the_device_once():
    training = Training(DEVICE)
    training.model[2].bias.data.fill_(float("nan"))
    controls = TorchControls(model=training.model, optimizer=training.optimizer)
    assert (list(controls.find_non_finite()), len(reads)) == (["model.2.bias"], 1)


def test_an_update_or_a_value_is_refused_while_a_graph_is_captured():
    training, tracker = Training(DEVICE), ss.Tracker()
    with TrackerHook(tracker, training.optimizer):
        loss = training.step()
        with capturing():
            with pytest.raises(RuntimeError, match=r"after each replay call tracker\.record"):
                training.step()
            with pytest.raises(TypeError, match="'loss'.*being captured"):
                tracker.record(loss=loss)
        training.step()
    assert tracker.step == 2


@pytest.mark.parametrize("per_layer", [False, True])
def test_gradient_norms_take_no_wait_and_as_many_calls_for_any_number_of_layers(per_layer):
    def calls(layers):
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(layers))).to(DEVICE)
        for weight in model.parameters():
            weight.grad = torch.ones(2, 2).to(DEVICE)
        optimizer, history = Idle(model.parameters(), {"lr": 0.1}), ss.History()
        monitors = ss.GradientNorms(per_layer=per_layer), ss.OptimizerSettings(), ss.Memory()
        with TrackerHook(ss.Tracker([history, *monitors]), optimizer, model=model):
            optimizer.step()
            operations.clear(), reads.clear()
            optimizer.step()
            count = len(operations)
            assert reads == []
        assert history.window()["grad/norm"].tolist() == pytest.approx([2 * layers**0.5] * 2)
        return count

    class Idle(torch.optim.Optimizer):
        def step(self):
            pass

    assert calls(2) == calls(40) <= 12
