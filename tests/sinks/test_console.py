import re

import pytest

import stepsignal as ss
from helpers import run_python
from stepsignal.sinks import progress_bar
from stepsignal.testing import FakeDevice


def test_log_gives_each_firing_its_own_steps_values_without_a_wait(caplog):
    device = FakeDevice()
    device.train(ss.Tracker([ss.Log(ss.Every(4))], flush_every=10), 10)
    assert caplog.messages == ["step 4, epoch 0: loss=0.25", "step 8, epoch 0: loss=0.125"]
    assert device.waits == 1


def test_log_at_an_epochs_end_includes_its_report(caplog):
    with ss.Tracker([ss.Log((1, "epoch"))]) as tracker:
        for _ in tracker.epochs(1):
            tracker.record(loss=2.0, note="\x1b[2J")
            tracker.report(accuracy=0.5)
    assert caplog.messages == [r"step 1, epoch 1: loss=2, note=\x1b[2J, accuracy=0.5"]


def test_log_is_seen_in_a_program_that_never_set_up_logging(tmp_path):
    code = "import stepsignal as ss\nwith ss.Tracker([ss.Log(ss.Every(1))]) as t: t.record(a=1)"
    assert run_python(code, tmp_path).stderr == "step 1, epoch 0: a=1\n"


def test_a_redirected_bar_writes_a_plain_line_now_and_then(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress_bar, "monotonic", lambda: now[0])
    with ss.Tracker([ss.ProgressBar()], flush_every=10) as tracker:
        for _ in tracker.epochs(2):
            for item in tracker.steps(range(80)):
                now[0] += 0.5
                if item % 2:  # two items to a step
                    tracker.record(loss=tracker.step + 1)
    assert capsys.readouterr().err.splitlines() == [
        "train: 30/80 [00:30<00:50,  1.00step/s, loss=20]",
        "train: 60/80 [01:00<00:20,  1.00step/s, loss=50]",
        "train: 80/80 [01:20<00:00,  1.00step/s, loss=80]",
    ]


def test_the_bar_counts_batches_outside_training(capsys):
    with ss.Tracker([ss.ProgressBar()]).run("predict") as tracker:
        for _ in tracker.steps(range(3)):
            tracker.record()
    assert re.fullmatch(r"predict: 3 \[.*batch/s\]\n", capsys.readouterr().err)


def test_log_has_its_last_line_after_a_callback_that_reports(caplog):
    validate = ss.when(ss.Every(2))(lambda tracker: tracker.report(val=tracker.step))
    FakeDevice().train(ss.Tracker([validate, ss.Log(ss.Every(2))]), 4)
    assert caplog.messages == [
        "step 2, epoch 0: loss=0.5, val=2",
        "step 4, epoch 0: loss=0.25, val=4",
    ]


@pytest.mark.parametrize("place", [lambda sink: sink, ss.Background])
def test_log_shows_the_row_that_fired(place, caplog):
    device = FakeDevice(lambda step: {"loss": 99 if step == 3 else 1, "x": step})
    device.train(ss.Tracker([place(ss.Log(ss.Above("loss", 50)))], flush_every=10), 10)
    assert caplog.messages == ["step 3, epoch 0: loss=99, x=3"]


def test_a_progress_line_stays_short_and_keeps_the_loss_and_the_score(capsys):
    with ss.Tracker([ss.ProgressBar()]) as tracker:
        tracker.record({f"grad/{'layer' * 40}{n}": 1.0 for n in range(10_000)})
        tracker.record(loss=0.5)
        tracker.report({"eval/accuracy": 0.25})
    line = capsys.readouterr().err
    assert ("loss=0.5" in line, "eval/accuracy=0.25" in line, len(line) < 2000) == (True,) * 3
