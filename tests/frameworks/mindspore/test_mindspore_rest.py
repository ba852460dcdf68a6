"""Validations wherever a callback may run them, and the moment at which they are reported."""

import math

import mindspore as ms
import pytest
from mindspore import ops

import stepsignal as ss
from ms_model import dataset, model_for
from stepsignal.adapters.mindspore import TrackerCallback
from stepsignal.testing import Job

SCORED = 0.75


class Swaps(ms.train.Callback):
    """Swaps a weight in for the validation of ``fit``, and swaps back only at the epoch's end."""

    def __init__(self, model):
        self.model, self.weight = model, model.predict_network.weight

    def on_eval_begin(self, run_context):
        self.trained = self.weight.item()
        ops.assign(self.weight, ms.Tensor([SCORED]))

    def on_train_epoch_end(self, run_context):
        ops.assign(self.weight, ms.Tensor([self.trained]))


def validating(hook, step, model, callback, times=1):
    """Return a callback that validates the swapped weight in this hook, once at this step."""

    def validate(self, run_context):
        if run_context.original_args().cur_step_num == step:
            swaps.on_eval_begin(run_context)
            for _ in range(times):
                model.eval(dataset([1.0]), [callback])
            swaps.on_train_epoch_end(run_context)

    swaps = Swaps(model)
    return type("Validates", (ms.train.Callback,), {hook: validate})()


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("hook", "step", "times"),
    [
        ("on_train_step_end", 3, 1),
        ("on_train_epoch_end", 3, 1),
        ("on_train_epoch_end", 3, 2),
        ("on_train_epoch_begin", 3, 1),
        ("on_train_step_begin", 4, 1),
    ],
)
def test_a_validation_in_any_hook_acts_after_the_swap_back(hook, step, times, first, tmp_path):
    job, history, best = Job(tmp_path), ss.History(), tmp_path / "best"
    model, score = model_for(job), ss.Improved("eval/loss")
    restore = ss.RestoreWeights(tmp_path / "start", score)
    saving = ss.Snapshot(tmp_path / "start", ss.At(1)), ss.Snapshot(best, ss.Improved("eval/loss"))
    restore.priority = -200
    tracker = ss.Tracker([history, ss.Averages(), *saving, restore])
    callbacks = [validating(hook, step, model, TrackerCallback(tracker), times)]
    callbacks.insert(0 if first else 1, TrackerCallback(tracker))
    model.train(2, dataset(job.batches), callbacks)
    assert history.window("report").steps_of("eval/loss").tolist() == [3] * times
    assert history.window().steps.tolist() == [1, 2, 3, 4, 5, 6]
    assert history.window()["loss"][3] == pytest.approx(job.weight_after(1) ** 2)
    assert ms.load_checkpoint(str(best / "model.ckpt"))["weight"].item() == SCORED


@pytest.mark.parametrize("metric", ["loss", "mae"], ids=["the model's", "from Averages"])
def test_a_rollback_to_a_best_snapshot_has_the_trained_weights(metric, tmp_path):
    job, history, best = Job(tmp_path), ss.History(), tmp_path / "best"
    model = model_for(job, metrics={metric})

    class Spoils(ms.train.Callback):
        def on_train_step_begin(self, run_context):
            if run_context.original_args().cur_step_num == 4:
                ops.assign(model.predict_network.weight, ms.Tensor([math.nan]))

    steering = ss.Snapshot(best, ss.Improved("eval/loss")), ss.Rollback(best, ss.Spike())
    callback = TrackerCallback(ss.Tracker([history, ss.Averages(), *steering], flush_every=1))
    model.fit(2, dataset(job.batches), dataset([1.0]), 1, [callback, Swaps(model), Spoils()])
    assert history.window("report")["eval/loss"].tolist() == [SCORED**2] * 2
    assert history.window()["loss"][4] == pytest.approx((job.weight_after(3) * 0.5) ** 2)
    assert ms.load_checkpoint(str(best / "model.ckpt"))["weight"].item() == SCORED


def test_a_later_callback_can_add_to_the_next_step_and_stop(tmp_path):
    job, history = Job(tmp_path), ss.History()
    tracker = ss.Tracker([history])

    class Later(ms.train.Callback):
        def on_train_epoch_end(self, run_context):
            tracker.add(ended=tracker.step)
            if tracker.step == 6:
                tracker.request_stop()

    model_for(job).fit(
        3, dataset(job.batches), dataset([1]), 1, [TrackerCallback(tracker), Later()]
    )
    assert (history.window().steps_of("ended").tolist(), tracker.step) == ([4], 6)


def test_an_error_before_the_report_keeps_the_score_and_saves_nothing(tmp_path):
    class Fails(ms.train.Callback):
        def on_train_epoch_end(self, run_context):
            raise FloatingPointError

    job, history = Job(tmp_path), ss.History()
    tracker = ss.Tracker([history, ss.Snapshot(tmp_path / "best", ss.Improved("eval/loss"))])
    with pytest.raises(FloatingPointError):
        model_for(job).fit(1, dataset([1]), dataset([1]), 1, [TrackerCallback(tracker), Fails()])
    assert history.window("report")["eval/loss"].tolist() == [job.weight_after(1) ** 2]
    assert (tracker.phase, (tmp_path / "best").exists()) == (None, False)


def test_an_evaluation_before_the_first_epoch_leaves_the_training_whole(tmp_path):
    job, history = Job(tmp_path), ss.History()
    model, callback = model_for(job), TrackerCallback(ss.Tracker([history]))
    model.train(
        2, dataset(job.batches), [callback, validating("on_train_begin", 0, model, callback)]
    )
    assert (len(history.window()), callback.tracker.epoch) == (6, 2)
