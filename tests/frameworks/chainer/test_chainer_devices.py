"""CuPy needs a GPU, so these use an array type and a device of their own."""

import chainer
import numpy as np
import pytest
from chainer.training import extensions

import stepsignal as ss
from chainer_model import iterator, trainer_for
from stepsignal.adapters.chainer import TrackerExtension
from stepsignal.testing import Job


class Far:
    """A scalar that NumPy may not read, as CuPy's are."""

    shape, ndim, dtype = (), 0, np.dtype(float)

    def __init__(self, number):
        self.number = number

    def __array__(self, *arguments, **options):
        raise TypeError("no implicit conversion")

    def __add__(self, other):
        return Far(self.number + getattr(other, "number", other))

    def __mul__(self, other):
        return Far(self.number * getattr(other, "number", other))

    def __truediv__(self, other):
        return Far(self.number / other)

    def __float__(self):
        return self.number

    __radd__, __rmul__ = __add__, __mul__


ss.register_array_type(Far, copy=lambda one: one * 1, fetch=lambda many: [*map(float, many)])


def test_an_evaluator_on_a_device_is_reported_ranked_and_saved(tmp_path):
    def run():
        trainer, history = trainer_for(Job(tmp_path, epochs=6)), ss.History()
        model = trainer.updater.get_optimizer("main").target

        def evaluate(x):
            error = abs(trainer.updater.epoch - 2) + float(x[0])
            chainer.report({"loss": Far(error), "twice": Far(2 * error)}, model)

        evaluator = extensions.Evaluator(iterator([1, 2], repeat=False), model, eval_func=evaluate)
        trainer.extend(evaluator)
        trainer.extend(extensions.LogReport(trigger=(4, "epoch")))  # its sums are in the snapshot
        best = tmp_path / "best"
        steering = [ss.Resume(best), ss.Snapshot(best, ss.Improved("eval/loss"))]
        stop = ss.StopWhen(ss.Stalled("eval/loss", patience=2))
        trainer.extend(TrackerExtension(ss.Tracker([history, *steering, stop])))
        trainer.run()
        return history, trainer.get_extension("LogReport").log[0]["validation/main/loss"]

    history, logged = run()
    assert history.window("report")["eval/loss"].tolist() == [2.5, 1.5, 2.5, 3.5]
    assert history.window("report")["eval/twice"].tolist() == [5, 3, 5, 7]
    assert history.window("eval")["loss"].tolist()[:4] == [2, 3, 1, 2]
    history, logged_again = run()
    assert history.window("report")["eval/loss"].tolist() == [2.5, 3.5]
    assert logged == logged_again == 2.5


class Sent(np.ndarray):
    pass


class Accelerator(chainer.backend.CpuDevice):
    name = "@far:1"

    def __str__(self):
        return self.name

    def send_array(self, array):
        return array.view(Sent)


@pytest.mark.parametrize("device", [Accelerator(), chainer.backend.CpuDevice()], ids=str)
def test_a_resume_puts_late_statistics_on_the_device_and_warns_of_its_draws(
    device, tmp_path, caplog
):
    def run(first_input):
        trainer = trainer_for(Job(tmp_path, epochs=1))
        optimizer = trainer.updater.get_optimizer("main")
        norm = chainer.links.BatchNormalization(axis=0, use_gamma=False, use_beta=False)
        trainer.updater.loss_func = optimizer.target
        optimizer.setup(chainer.ChainList(optimizer.target, norm.to_device(device)))
        if first_input is not None:
            norm(first_input)
        steering = [ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", ss.At(1))]
        trainer.extend(TrackerExtension(ss.Tracker(steering)))
        trainer.run()
        return norm.avg_mean

    run(np.full((2, 1), 10, "f"))
    assert not caplog.text
    mean, is_far = run(None), isinstance(device, Accelerator)
    assert mean.tolist() == pytest.approx([1])
    assert isinstance(mean, Sent) == ("random state on @far:1" in caplog.text) == is_far
