import mindspore as ms
import pytest
from mindspore import nn

import stepsignal as ss
from ms_model import Scale, dataset
from stepsignal.adapters.mindspore import TrackerCallback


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
