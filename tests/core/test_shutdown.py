"""Real signals, in real subprocesses."""

import signal
import textwrap
import threading

import pytest

import stepsignal as ss
from helpers import run_python

PRELUDE = """
import ctypes, multiprocessing, os, signal, threading, time
import stepsignal as ss
from stepsignal.core import shutdown

shutdown.GRACE_SECONDS = 0.3

class Ends(ss.Trigger):
    def at_end(self, tracker):
        return True

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)

def record(steps):
    for _ in range(steps):
        tracker.record(loss=1.0)

say = ss.when(Ends())(lambda tracker: print("at end:", tracker.stop_reason, flush=True))
tracker = ss.Tracker([ss.JsonLines("run.jsonl"), say], flush_every=1000)
"""


def run(code, folder):
    result = run_python(PRELUDE + textwrap.dedent(code), folder, timeout=60)
    return result, len(ss.read_run(folder / "run.jsonl"))


def test_sigterm_closes_at_the_next_boundary_and_still_kills(tmp_path):
    code = """
    shutdown.GRACE_SECONDS = 30
    with tracker:
        record(6)
        terminate()
        record(50)
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows, result.stdout) == (-signal.SIGTERM, 7, "at end: SIGTERM\n")


@pytest.mark.parametrize(
    "stuck",
    [
        "time.sleep(100)",
        # A C call that signals do not interrupt, like a hung collective.
        "m = ctypes.create_string_buffer(64); [ctypes.CDLL(None).pthread_mutex_lock(m) for _ in 'ab']",  # noqa: E501
    ],
)
def test_sigterm_closes_a_run_that_reaches_no_boundary(stuck, tmp_path):
    code = f"""
    with tracker:
        record(7)
        threading.Timer(0.2, terminate).start()
        {stuck}
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows, result.stdout) == (-signal.SIGTERM, 7, "")


def test_sigterm_just_before_the_end_is_not_forgotten(tmp_path):
    result, rows = run("with tracker:\n record(7); terminate()\nprint('survived')", tmp_path)
    assert (result.returncode, rows) == (-signal.SIGTERM, 7)
    assert "survived" not in result.stdout


def test_a_second_sigterm_ends_the_process_at_once(tmp_path):
    code = "shutdown.GRACE_SECONDS = 30\nwith tracker:\n record(7); terminate(); terminate()"
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows) == (-signal.SIGTERM, 0)


@pytest.mark.parametrize("order", ["handle()\nwith tracker:\n", "with tracker:\n handle()\n"])
def test_somebody_elses_handler_is_left_alone(order, tmp_path):
    code = (
        "def handle(): signal.signal(signal.SIGTERM, lambda *_: print('mine'))\n"
        f"{order} terminate(); time.sleep(0.6); record(3)\nterminate()"
    )
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows, result.stdout.count("mine")) == (0, 3, 2)


def test_terminating_a_forked_worker_touches_only_the_worker(tmp_path):
    code = """
    with tracker:
        record(3)
        for _ in range(10):
            worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
            worker.start()
            worker.terminate()
            worker.join()
            assert worker.exitcode == -signal.SIGTERM
        time.sleep(0.6)
        record(3)
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows) == (0, 6), result.stderr


def test_a_run_that_nobody_ends_is_closed_at_exit(tmp_path):
    result, rows = run("tracker.begin('train'); record(7); 1 / 0", tmp_path)
    assert (result.returncode, rows, result.stdout) == (1, 7, "")


@pytest.mark.parametrize("handle", [True, False])
def test_the_handler_is_there_only_during_a_run_that_wants_it(handle):
    with ss.Tracker(handle_signals=handle):
        assert (signal.getsignal(signal.SIGTERM) != signal.SIG_DFL) == handle
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert signal.set_wakeup_fd(-1) == -1


def test_a_run_works_outside_the_main_thread():
    tracker = ss.Tracker()

    def train():
        with tracker:
            tracker.record()

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert tracker.step == 1


def test_sigterm_in_a_long_validation_is_between_steps(tmp_path):
    code = """
    with tracker:
        for _ in tracker.steps(range(7)):
            record(1)
        terminate()
        time.sleep(100)
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows, result.stdout) == (-signal.SIGTERM, 7, "at end: SIGTERM\n")
