"""Ctrl-C, kills and full disks."""

import contextlib
import itertools
import signal
from pathlib import Path

import numpy as np
import pytest

import stepsignal as ss
from helpers import ROOT, DictControls, run_script
from stepsignal.sinks import jsonlines
from systems import interrupted_at_line, lacking_on_windows, needs_signals, press_ctrl_c

needs_a_limit = lacking_on_windows("a limit on the size of files")


@needs_signals
@pytest.mark.exhaustive
def test_signals_and_kills_at_random_moments(tmp_path):
    result = run_script(ROOT / "benchmarks" / "faults.py", tmp_path, 10)
    assert result.returncode == 0, result.stdout + result.stderr


def test_ctrl_c_at_any_line_of_a_flush_leaves_each_row_once(tmp_path):
    for line in itertools.count(1):
        path, history = tmp_path / f"{line}.jsonl", ss.History()
        finished = False
        with contextlib.suppress(KeyboardInterrupt), ss.Tracker(
            [ss.JsonLines(path), history]
        ) as tracker:
            tracker.record(loss=1.0)
            tracker.record(loss=2.0)
            interrupted_at_line(line, tracker.flush)
            finished = True
        assert ss.read_run(path).steps.tolist() == history.window().steps.tolist() == [1, 2]
        if finished:
            break
    assert line > 50
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_gets_out_of_a_stuck_sink():
    reached = []

    def stuck(rows):
        for number in range(3):
            reached.append(number)
            press_ctrl_c()

    with pytest.raises(KeyboardInterrupt), ss.Tracker([ss.Output(stuck, every=1)]) as tracker:
        tracker.record()
    assert reached == [0, 1]


@contextlib.contextmanager
def disk_full_at(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def record_on_a_full_disk(path, steps, policy="warn"):
    with ss.Tracker([ss.JsonLines(path)], flush_every=3, on_sink_error=policy) as tracker:
        with disk_full_at(400):
            for _ in range(steps):
                tracker.record(loss=0.5)
        assert len(ss.read_run(path)) == 3
        tracker.record(loss=0.5)
    return ss.read_run(path).steps.tolist()


@needs_a_limit
def test_a_full_disk_raises_and_the_rows_still_arrive_if_it_clears(tmp_path):
    with pytest.raises(OSError, match="too large: .*run'"):
        record_on_a_full_disk(tmp_path / "run", 30, "raise")
    assert ss.read_run(tmp_path / "run").steps.tolist() == list(range(1, 7))


@pytest.mark.parametrize(
    "save", [lambda path: Path(path).write_bytes(bytes(9000)), np.zeros(9000).tofile]
)
@needs_a_limit
def test_a_snapshot_on_a_full_disk_is_named(save, tmp_path):
    controls = DictControls()
    controls.save = save
    tracker = ss.Tracker([ss.Snapshot(tmp_path / "last", ss.AtEnd())], controls=controls)
    with pytest.raises(OSError, match="/last"), disk_full_at(400), tracker:
        tracker.record()


@needs_a_limit
def test_under_warn_the_file_catches_up(tmp_path, caplog):
    assert record_on_a_full_disk(tmp_path / "run", 30) == list(range(1, 32))
    assert "JsonLines failed" in caplog.text


@needs_a_limit
def test_the_backlog_is_bounded_and_says_what_it_drops(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(jsonlines, "BACKLOG_BYTES", 1000)
    steps = record_on_a_full_disk(tmp_path / "run", 60)
    assert len(steps) < 20
    assert steps[:3] + steps[-3:] == [1, 2, 3, 59, 60, 61]
    assert "dropped its oldest" in caplog.text


def test_each_rank_gets_its_own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    with ss.Tracker([ss.JsonLines(tmp_path / "{a}-{rank}.jsonl")]) as tracker:
        tracker.record()
    assert len(ss.read_run(tmp_path / "{a}-3.jsonl")) == 1


def test_ctrl_c_at_any_line_of_a_nested_phase_closes_the_whole_run():
    def evaluate():
        with tracker.run("eval"):
            tracker.record()

    for line in itertools.count(1):
        tracker, finished = ss.Tracker([ss.History()]), False
        with contextlib.suppress(KeyboardInterrupt), tracker:
            interrupted_at_line(line, evaluate)
            finished = True
        assert tracker.phase is None
        if finished:
            break
