import stat

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from mindspore.experimental import optim

import stepsignal as ss
from ms_model import Scale, dataset
from released import ReleasedControlsSample
from stepsignal.adapters.mindspore import MindSporeControls, TrackerCallback
from stepsignal.testing import ControlsContract


@pytest.mark.usefixtures("mode")
class TestMindSporeControls(ControlsContract, ReleasedControlsSample):
    sample = "mindspore-controls"

    def make(self, job):
        network, rng = Scale(job.weight), np.random.default_rng(0)
        optimizer = nn.SGD(network.trainable_params(), job.lr, job.momentum)
        train = nn.TrainOneStepCell(nn.WithLossCell(network, nn.MSELoss()), optimizer)
        return (
            MindSporeControls(network=network, optimizer=optimizer, rng=rng),
            lambda x: train(ms.Tensor([x], ms.float32), ms.Tensor([0], ms.float32)),
            rng.random,
        )


@pytest.mark.parametrize("mode", ["pynative"], indirect=True)
@pytest.mark.usefixtures("mode")
class TestAnOptimizerWithParameterGroups(ControlsContract):
    def make(self, job):
        network, rng = Scale(job.weight), np.random.default_rng(0)
        optimizer = optim.SGD(network.trainable_params(), job.lr, job.momentum)
        both = ms.value_and_grad(lambda x: (network(x) ** 2).sum(), None, optimizer.parameters)

        def step(x):
            loss, gradients = both(ms.Tensor([x], ms.float32))
            optimizer(gradients)
            return loss

        return MindSporeControls(network=network, optimizer=optimizer, rng=rng), step, rng.random


def test_a_loss_scaler_is_resumed_but_is_no_weight(tmp_path):
    def controls_with(scale):
        scaler = ms.amp.DynamicLossScaler(scale, 2, 1)
        return scaler, MindSporeControls(network=Scale(1.0), scaler=scaler)

    with ss.Tracker([ss.Snapshot(tmp_path / "s", ss.AtEnd())], controls=controls_with(8)[1]):
        pass
    scaler, controls = controls_with(2)
    for weights_only, scale in ((True, 2), (False, 8)):
        ss.load_snapshot(tmp_path / "s", controls, weights_only)
        assert float(scaler.scale_value) == scale


@pytest.mark.parametrize("is_random", [False, True])
def test_a_hand_written_loop_is_told_what_is_not_restored(is_random, tmp_path, caplog, recwarn):
    ms.set_seed(1)
    for _ in range(2):
        data = dataset([1] * 3).shuffle(3) if is_random else dataset([1] * 3)
        callbacks = [ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", ss.At(1))]
        with ss.Tracker(callbacks, controls=MindSporeControls(model=nn.Dense(1, 1))) as tracker:
            for _ in tracker.steps(data.create_tuple_iterator(num_epochs=1)):
                tracker.record(noise=ops.randn(1) if is_random else 0)
    ms.set_seed(1)  # forgets the ops
    assert ("mindspore.ops is not restored" in caplog.text) == is_random
    assert any("shuffled dataset" in str(one.message) for one in recwarn) == is_random


def test_the_default_generator_is_resumed(tmp_path):
    ms.manual_seed(7)
    controls = MindSporeControls(network=Scale(1.0))
    with ss.Tracker([ss.Snapshot(tmp_path / "s", ss.AtEnd())], controls=controls):
        pass
    ms.manual_seed(8)
    ss.load_snapshot(tmp_path / "s", controls, weights_only=False)
    assert ms.initial_seed() == 7


@pytest.mark.parametrize("operation", ["load", "load_weights", "roll_back"])
def test_a_snapshot_has_the_buffers_that_state_dict_has(operation, tmp_path):
    def network_with(value, size):
        network = nn.SequentialCell(Scale(1.0))
        network[0].register_buffer("seen", ms.Tensor([value]))
        network[0].register_buffer("grown", ms.Tensor([int(value)] * size))
        network[0].register_buffer("cache", ms.Tensor([value]), persistent=False)
        return network

    MindSporeControls(network=network_with(7.0, 2)).save(str(tmp_path / "model.ckpt"))
    fresh = network_with(0.0, 1)
    getattr(MindSporeControls(network=fresh), operation)(str(tmp_path / "model.ckpt"))
    assert [one.tolist() for one in fresh.buffers()] == [[7], [7, 7], [0]]


def test_the_file_is_not_read_only_since_windows_could_not_prune_it(tmp_path):
    MindSporeControls(network=Scale(1.0)).save(str(tmp_path / "model.ckpt"))
    assert (tmp_path / "model.ckpt").stat().st_mode & stat.S_IWUSR


def test_two_networks_with_the_same_names_stay_apart(tmp_path):
    controls = MindSporeControls(first=Scale(1.0), second=Scale(2.0))
    with ss.Tracker([ss.Snapshot(tmp_path / "s", ss.AtEnd())], controls=controls):
        pass
    first, second = Scale(0.0), Scale(0.0)
    ss.load_snapshot(tmp_path / "s", MindSporeControls(second=second, first=first))
    assert (first.weight.item(), second.weight.item()) == (1, 2)


def test_a_parameter_tuple_is_a_model_and_a_path_needs_no_ending(tmp_path):
    def controls_of(weight):
        weights = ms.ParameterTuple(Scale(weight).trainable_params())
        return weights[0], MindSporeControls(weights=weights)

    controls_of(7.0)[1].save(str(tmp_path / "model"))
    for operation in ("load", "load_weights", "roll_back"):
        weight, controls = controls_of(0.0)
        getattr(controls, operation)(str(tmp_path / "model"))
        assert weight.item() == 7


@pytest.mark.parametrize("kind", [nn.SGD, optim.SGD])
def test_a_rate_that_is_a_tensor_is_changed_in_place(kind, tmp_path):
    def rate_of(optimizer):
        return optimizer.learning_rate if kind is nn.SGD else optimizer.param_groups[0]["lr"]

    def start(rate):
        optimizer, path = kind(Scale(1.0).trainable_params(), ms.Tensor(rate)), tmp_path / "s"
        given, resume = rate_of(optimizer), ss.Resume(path, accept_changes=["lr"])
        callbacks = [resume, ss.Snapshot(path, ss.AtEnd()), ss.Decay("lr", 0.5, ss.At(1))]
        with ss.Tracker(callbacks, controls=MindSporeControls(optimizer=optimizer)) as tracker:
            tracker.record(loss=1.0)
        assert rate_of(optimizer) is given
        return given.item()

    assert [start(0.5), start(0.5), start(0.125)] == [0.25, 0.25, 0.0625]


def losses(make_optimizer, *callbacks):
    network, history = Scale(1.0), ss.History()
    model = ms.Model(network, nn.MSELoss(), make_optimizer(network.trainable_params()))
    model.train(1, dataset([1] * 4), [TrackerCallback(ss.Tracker([history, *callbacks]))])
    return history.window()["loss"].tolist()


@pytest.mark.usefixtures("mode")
def test_the_rate_of_a_parameter_group_decays():
    found = losses(lambda w: nn.SGD([{"params": w, "lr": 0.25}]), ss.Decay("lr", 0.5, ss.At(1)))
    assert found == pytest.approx([1, 0.5**2, 0.375**2, 0.28125**2])


def test_eps_decays_once_it_is_a_parameter(mode):
    def make(weights):
        kind, name = (nn.Adam, "eps") if mode == "graph" else (nn.Adadelta, "epsilon")
        optimizer = kind(weights, 0.1)
        setattr(optimizer, name, ms.Parameter(ms.Tensor(0.01, ms.float32), name=name))
        return optimizer

    plain, decayed = losses(make), losses(make, ss.Decay("eps", 0.01, ss.At(2)))
    assert plain[:3] == decayed[:3]
    assert plain[3] != decayed[3]


@pytest.mark.parametrize(
    ("name", "make"), [("eps", nn.Adadelta), ("lr", lambda w: nn.SGD(w, [0.1] * 4))]
)
def test_a_constant_is_refused_at_the_start(name, make):
    with pytest.raises(ValueError, match="compiled into a constant"):
        losses(make, ss.Decay(name, 0.5, ss.At(100)))


def test_a_snapshot_is_a_plain_checkpoint(tmp_path):
    losses(lambda w: nn.SGD(w, 0.25), ss.Snapshot(tmp_path / "s", ss.At(1)))
    network = Scale(0.0)
    ms.load_param_into_net(network, ms.load_checkpoint(str(tmp_path / "s" / "model.ckpt")))
    assert network.weight.item() == 0.5
