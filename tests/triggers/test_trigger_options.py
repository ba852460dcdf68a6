import itertools

import pytest

import stepsignal as ss
from helpers import DictControls, firings, settle


@pytest.mark.parametrize("flush_every", [1, 4, 100])
def test_every_of_a_value_fires_at_each_crossing_also_after_a_restart(flush_every):
    rows, state = [], None
    for counts in ([4, 4, 2, 3], [3, 35, 1, 8]):
        trigger = ss.Every(10, of="tokens/total")
        callback = ss.when(trigger)(lambda tracker: rows.append(tracker.trigger_row["step"]))
        tracker = ss.Tracker([ss.Total("tokens"), callback], flush_every=flush_every)
        if state:
            tracker.load_state_dict(state)
        with tracker:
            for count in counts:
                tracker.record(tokens=count)
            tracker.report(score=1)
        state = tracker.state_dict()
    assert rows == [3, 6, 8]


def test_every_of_a_fraction_misses_no_multiple():
    callback, fired = firings(ss.Every(0.1, of="share"))
    with ss.Tracker([callback], flush_every=1) as tracker:
        for tenths in range(1, 11):
            tracker.record(share=tenths / 10)
    assert fired == list(range(1, 11))


def test_every_of_a_name_that_never_appears_is_warned_of():
    callback, _ = firings(ss.Every(10, of="tokens"))
    with pytest.warns(UserWarning, match="Every watches 'tokens'"), ss.Tracker(
        [callback]
    ) as tracker:
        tracker.record(loss=1)
    with pytest.raises(ValueError, match="a unit or `of`"):
        ss.Every(1, "epoch", of="tokens")


@pytest.mark.parametrize("controls_come_late", [False, True])
def test_at_start_fires_for_a_new_run_alone(controls_come_late, tmp_path):
    def run(steps):
        trigger, controls = ss.Every(3, at_start=True), DictControls(weight=0)
        (callback, fired), path = firings(trigger), tmp_path / "{step}"
        callbacks = [callback, ss.Resume(path), ss.Snapshot(path, trigger)]
        with ss.Tracker(callbacks, controls=None if controls_come_late else controls) as tracker:
            tracker.begin("train", controls=controls)
            settle(tracker)
            assert (tmp_path / "0").exists()
            for _ in range(steps):
                tracker.record()
        return fired

    assert [run(2), run(4), run(3)] == [[0], [3], [6]]


def test_a_time_limit_counts_from_this_start_and_its_stop_does_not_last(tmp_path, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("stepsignal.groups.process_group.monotonic", lambda: now[0])

    def run():
        saving = ss.Resume(tmp_path / "s", keep_stop=True), ss.Snapshot(tmp_path / "s", ss.AtEnd())
        tracker = ss.Tracker([*saving, ss.StopWhen(ss.At(seconds=25))], controls=DictControls())
        now[0] += 100
        with tracker:
            for _ in tracker.steps():
                now[0] += 10
                tracker.record()
        return tracker.stop_reason

    assert [run(), run()] == [f"At(seconds=25) fired at step {step}" for step in (3, 6)]


@pytest.mark.parametrize("flush_every", [1, 3, 100])
def test_misses_count_only_after_start_after_but_an_early_best_stands(flush_every):
    rows, trigger = [], ss.Stalled("loss", 2, start_after=4)
    callback = ss.when(trigger)(lambda tracker: rows.append(tracker.trigger_row["step"]))
    with ss.Tracker([callback], flush_every=flush_every) as tracker:
        for loss in (1, 9, 8, 7, 6, 5, 4, 3, 2):
            tracker.record(loss=loss)
    assert rows == [6, 8]


def test_steps_without_data_counts_on_from_a_resume(tmp_path):
    def run(total_steps):
        saving = ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", ss.AtEnd())
        with ss.Tracker(saving, controls=DictControls(), total_steps=total_steps) as tracker:
            return [tracker.record() or step for step in tracker.steps()]

    assert [run(3), run(5), run(5)] == [[0, 1, 2], [3, 4], []]


def test_steps_without_data_is_for_training_that_records():
    with ss.Tracker(total_steps=5) as tracker:
        with tracker.run("eval"), pytest.raises(TypeError, match="needs the data"):
            tracker.steps()
        with pytest.warns(UserWarning, match="no step is recorded"):
            list(itertools.islice(tracker.steps(), 100_001))
