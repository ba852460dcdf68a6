"""A branch has the parent's running state, and the script's schedules and patience."""

import mindspore as ms
import pytest
from mindspore import nn
from mindspore.experimental import optim

import stepsignal as ss
from ms_model import Scale, dataset, fit
from stepsignal.adapters.mindspore import MindSporeControls, TrackerCallback
from stepsignal.testing import Job

RATE = 0.0625


def weight_after(rates):
    """The closed form of the job under SGD with the momentum 0.5."""
    weight, velocity = 1.0, 0.0
    for step, rate in enumerate(rates, 1):
        velocity = 0.5 * velocity + 2 * weight * Job(None).batch_of(step) ** 2
        weight -= rate * velocity
    return pytest.approx(weight, rel=1e-4)


def train(folder, rate, epochs, *others, **options):
    network = Scale(1.0)
    model = ms.Model(network, nn.MSELoss(), nn.Momentum(network.trainable_params(), rate, 0.5))
    callback = TrackerCallback(ss.Tracker(ss.defaults(folder, **options)))
    model.train(epochs, dataset(Job(None).batches), [*others, callback])
    return network.weight.item()


def test_a_rate_a_schedule_and_a_table_replace_each_other(tmp_path):
    halving = [RATE * 0.5**step for step in range(6)]
    train(tmp_path / "0", RATE, 1)
    rates = [RATE] * 3
    stages = [(nn.ExponentialDecayLR(RATE, 0.5, 1), halving[3:]), (RATE / 2, [RATE / 2] * 3)]
    stages += [([0.0] * 9 + halving[:3], halving[:3]), (RATE, [RATE] * 3)]
    for number, (rate, more) in enumerate(stages, 1):
        rates += more
        parent = tmp_path / str(number - 1)
        assert train(tmp_path / str(number), rate, number + 1, start_from=parent) == weight_after(
            rates
        )


def test_a_scheduler_callback_gives_the_rates_that_it_would_have_reached(tmp_path):
    train(tmp_path / "a", RATE, 2, snapshot=ss.At(4))
    scheduler = ms.train.LearningRateScheduler(lambda rate, step: rate / 2)
    weight = train(tmp_path / "b", RATE, 2, scheduler, start_from=tmp_path / "a")
    assert weight == weight_after([RATE] * 4 + [RATE / 16, RATE / 32])


def test_mindspores_own_patience_is_new(tmp_path):
    def stopped_in(name, **options):
        tracker = ss.Tracker(ss.defaults(tmp_path / name, **options))
        stopping = ms.train.EarlyStopping("eval_loss", patience=1, mode="max")
        fit(Job(tmp_path, 9, validation=(1.0,)), TrackerCallback(tracker), stopping)
        return tracker.epoch

    assert (stopped_in("a"), stopped_in("b", start_from=tmp_path / "a")) == (2, 4)


def test_a_scheduler_steps_up_to_the_parents_or_is_placed_by_before_load(tmp_path):
    def last_rate(name, steps, kind=None, is_placed=False, **options):
        network = Scale(1.0)
        objects = {"network": network, "optimizer": optim.SGD(network.trainable_params(), 1.0)}
        if kind is not None:
            scheduler = objects["scheduler"] = kind(objects["optimizer"])
        if is_placed:
            options["before_load"] = lambda found: [scheduler.step() for _ in range(found.step)]
        controls, saving = MindSporeControls(**objects), ss.defaults(tmp_path / name, **options)
        with ss.Tracker(saving, controls=controls, total_steps=steps) as tracker:
            for _ in tracker.steps():
                if kind is not None:
                    scheduler.step()
                tracker.record(loss=1.0)
        return float(controls.get("lr"))

    def halving(optimizer):
        return optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    last_rate("steps", 2, lambda optimizer: optim.lr_scheduler.StepLR(optimizer, 1, 0.1))
    assert last_rate("a", 3, halving, start_from=tmp_path / "steps") == 1 / 8
    last_rate("fixed", 2)
    with pytest.raises(ValueError, match="step it in before_load"):
        last_rate("b", 3, halving, start_from=tmp_path / "fixed")
    assert last_rate("b", 3, halving, True, start_from=tmp_path / "fixed") == 1 / 8


def test_before_load_gives_a_weight_the_shape_that_it_has_grown_to(tmp_path):
    def grow(found=None):
        network.weight = ms.Parameter(ms.Tensor([0.0, 0.0] if found else [2.0, 3.0]), name="weight")

    def begun(**options):
        return ss.Tracker(ss.defaults(tmp_path, **options), controls=MindSporeControls(net=network))

    network = Scale(1.0)
    with begun() as tracker:
        grow()
        tracker.record(loss=1.0)
    network = Scale(1.0)
    with pytest.raises(ValueError, match="before_load=function"), begun():
        pass
    with begun(before_load=grow):
        assert network.weight.asnumpy().tolist() == [2, 3]


@pytest.mark.parametrize("is_branch", [False, True])
def test_a_saved_layer_that_the_model_lacks_is_refused(tmp_path, is_branch):
    def grow(found=None):
        network.head = Scale(0.0 if found else 3.0)
        network.head.weight.name = "head.weight"

    def begun(name, others=(), **options):
        saving = ss.defaults(tmp_path / name, **options)
        return ss.Tracker(saving, controls=MindSporeControls(net=network, **dict(others)))

    network = Scale(1.0)
    # The script may do without an object, and without an optimizer's state.
    others = {"other": Scale(2.0), "adam": nn.Adam(network.trainable_params())}
    with begun("a", others) as tracker:
        grow()
        tracker.record(loss=1.0)
    network, name = Scale(1.0), "ab"[is_branch]
    refused = pytest.raises(ValueError, match="(?s)head.weight.*lacks.*before_load=function")
    with refused, begun(name, start_from=tmp_path / "a"):
        pass
    with begun(name, start_from=tmp_path / "a", before_load=grow):
        assert network.head.weight.item() == 3
