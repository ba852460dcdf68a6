import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading

import pytest

import stepsignal as ss
from helpers import run_python
from stepsignal.testing import FakeDevice
from systems import IS_WINDOWS, needs_fork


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


def count_descriptors():
    if IS_WINDOWS:
        import psutil

        return psutil.Process().num_handles()
    return len(os.listdir("/dev/fd"))


def test_several_stay_apart_and_release_their_descriptors():
    ss.LiveProgress()  # the first one may import modules
    gc.collect()
    before = count_descriptors()
    kept = [ss.LiveProgress() for _ in range(20)]
    copies = pickle.loads(pickle.dumps(kept))
    for step in range(20):
        with ss.Tracker([kept[step]], start_step=step, handle_signals=False) as tracker:
            tracker.record()
    assert [copy.step for copy in copies] == list(range(1, 21))
    del kept, copies, tracker
    gc.collect()
    assert count_descriptors() <= before + 2


def test_a_copy_can_be_sent_on_after_its_original_is_collected(tmp_path):
    original = ss.LiveProgress()
    copy = pickle.loads(pickle.dumps(original))
    del original
    code = f"import pickle; print(pickle.loads({pickle.dumps(copy)!r}).step)"
    ss.Tracker([copy], start_step=4)
    assert run_python(code, tmp_path).stdout.strip() == "4"


def test_a_late_copy_does_not_follow_another_that_has_the_same_address():
    sent = pickle.dumps(ss.LiveProgress())
    other = ss.LiveProgress()  # it gets the descriptor that the first one has released
    ss.Tracker([other], start_step=7)
    with pytest.warns(UserWarning, match="original is gone"):
        assert pickle.loads(sent).step == 0


@needs_fork
def test_one_that_a_forked_child_makes_is_its_own():
    first = ss.LiveProgress()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: (made.wait(), ss.Tracker([ss.LiveProgress()], start_step=7))
    )
    made = multiprocessing.Event()
    child.start()
    second = ss.LiveProgress()
    made.set()
    child.join()
    assert (child.exitcode, first.step, second.step) == (0, 0, 0)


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


@pytest.mark.parametrize("kind", ["thread", pytest.param("fork", marks=needs_fork)])
def test_no_read_is_torn(kind):
    progress, stride = ss.LiveProgress(), 0x0001_0101_0101  # every step changes five bytes
    ready, torn = multiprocessing.Event(), multiprocessing.Event()

    def watch():
        ready.set()
        while progress.step < 50_000 * stride:
            if progress.step % stride:
                torn.set()

    make = threading.Thread if kind == "thread" else multiprocessing.get_context(kind).Process
    reader = make(target=watch, daemon=True)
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
    assert (result.returncode, result.stderr) == ((9 if IS_WINDOWS else -9) if end else 0, "")
    assert list((tmp_path / "temporary").iterdir()) == []
    with pytest.warns(UserWarning, match="original is gone"):
        assert pickle.loads(bytes.fromhex(result.stdout.strip())).step == 5
