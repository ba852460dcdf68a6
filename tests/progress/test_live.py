import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading

import pytest

import stepsignal as ss
from helpers import run_python
from stepsignal.testing import FakeDevice


def read(progress):
    return progress.step, progress.epoch, progress.total_steps, progress.loss


def test_it_follows_a_run_without_waiting_and_outlives_it():
    progress, device = ss.LiveProgress(), FakeDevice()
    tracker = ss.Tracker([progress], start_step=3, flush_every=100)
    copy = pickle.loads(pickle.dumps(progress))
    assert read(copy) == (3, 0, None, None)
    tracker.begin("train", total_steps=9)
    tracker.record(device.run())
    tracker.record_loop(2)
    assert (read(copy), device.waits) == ((6, 0, 9, None), 0)
    tracker.end_epoch()
    tracker.end()
    assert read(copy) == (6, 1, 9, 1.0)


def test_it_is_right_as_soon_as_a_state_is_loaded():
    progress = ss.LiveProgress()
    state = ss.Tracker([ss.LiveProgress()], start_step=7).state_dict()
    ss.Tracker([progress]).load_state_dict(state)
    assert progress.step == 7


READER = """
import sys
for _ in iter(sys.stdin.readline, ""):
    print(progress.step, flush=True)
"""


def test_an_unrelated_process_sees_it_move():
    progress = ss.LiveProgress()
    code = f"import pickle; progress = pickle.loads({pickle.dumps(progress)!r})" + READER
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as reader:
        tracker = ss.Tracker([progress])
        with tracker:
            for step in (1, 2, 3):
                tracker.record()
                reader.stdin.write(b"\n")
                assert int(reader.stdout.readline()) == step


@pytest.mark.parametrize("kind", [threading.Thread, multiprocessing.get_context("fork").Process])
def test_no_read_is_torn(kind):
    progress, stride = ss.LiveProgress(), 0x0001_0101_0101  # every step changes five bytes
    ready, torn = multiprocessing.Event(), multiprocessing.Event()

    def watch():
        ready.set()
        while progress.step < 50_000 * stride:
            if progress.step % stride:
                torn.set()

    reader = kind(target=watch, daemon=True)
    reader.start()
    ready.wait()
    with ss.Tracker([progress]) as tracker:
        for _ in range(50_000):
            tracker.step += stride - 1
            tracker.record()
    reader.join()
    assert not torn.is_set()


@pytest.mark.parametrize("end", ["", "import os; os.kill(os.getpid(), 9)"])
def test_nothing_is_left_behind_and_a_late_copy_keeps_its_values(end, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    code = f"""
    import pickle, stepsignal as ss
    progress = ss.LiveProgress()
    ss.Tracker([progress], start_step=5)
    print(pickle.dumps(progress).hex(), flush=True)
    {end}
    """
    result = run_python(code, tmp_path)
    assert (result.returncode, result.stderr) == (-signal.SIGKILL if end else 0, "")
    assert list((tmp_path / "temporary").iterdir()) == []
    with pytest.warns(UserWarning, match="original is gone"):
        assert pickle.loads(bytes.fromhex(result.stdout.strip())).step == 5
