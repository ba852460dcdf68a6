"""Real signals, in real subprocesses."""

import signal
import textwrap
import threading

import pytest

import stepsignal as ss
from helpers import run_python
from systems import needs_signals

PRELUDE = """
import ctypes, multiprocessing, os, signal, threading, time
import stepsignal as ss

class Ends(ss.Trigger):
    def at_end(self, tracker):
        return True

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)

def record(steps):
    for _ in range(steps):
        tracker.record(loss=1.0)

say = ss.when(Ends())(lambda tracker: print("at end:", tracker.stop_reason, flush=True))

def make(grace_seconds=0.3, **options):
    callbacks = [ss.JsonLines("run.jsonl"), say]
    return ss.Tracker(callbacks, flush_every=1000, grace_seconds=grace_seconds, **options)

tracker = make()
"""
REFUSED = {
    **dict.fromkeys(["SIGKILL", "SIGSTOP", "SIGSEGV"], "cannot be caught"),
    "SIGCHLD": "does not end",
}


def run(code, folder):
    result = run_python(PRELUDE + textwrap.dedent(code), folder, timeout=60)
    return result, len(ss.read_run(folder / "run.jsonl"))


@needs_signals
def test_sigterm_closes_at_the_next_boundary_and_still_kills(tmp_path):
    code = """
    tracker = make(30)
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
@needs_signals
def test_sigterm_closes_a_run_that_reaches_no_boundary(stuck, tmp_path):
    code = f"""
    with tracker:
        record(7)
        threading.Timer(0.2, terminate).start()
        {stuck}
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows, result.stdout) == (-signal.SIGTERM, 7, "")


@needs_signals
def test_sigterm_just_before_the_end_is_not_forgotten(tmp_path):
    result, rows = run("with tracker:\n record(7); terminate()\nprint('survived')", tmp_path)
    assert (result.returncode, rows) == (-signal.SIGTERM, 7)
    assert "survived" not in result.stdout


@pytest.mark.parametrize(("pause", "expected"), [(0.02, (8, "at end: SIGTERM\n")), (3, (0, ""))])
@needs_signals
def test_a_second_sigterm_ends_the_process_only_after_two_seconds(pause, expected, tmp_path):
    code = f"""
    tracker = make(30)
    with tracker:
        record(7); terminate(); time.sleep({pause}); terminate(); record(1)
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows, result.stdout) == (-signal.SIGTERM, *expected)


@pytest.mark.parametrize("order", ["handle()\nwith tracker:\n", "with tracker:\n handle()\n"])
@needs_signals
def test_somebody_elses_handler_is_left_alone(order, tmp_path):
    code = (
        "def handle(): signal.signal(signal.SIGTERM, lambda *_: print('mine'))\n"
        f"{order} terminate(); time.sleep(0.6); record(3)\nterminate()"
    )
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows, result.stdout.count("mine")) == (0, 3, 2)


@needs_signals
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
@needs_signals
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


@needs_signals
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


@needs_signals
def test_after_the_grace_between_passes_a_warning_says_what_may_run_twice(tmp_path):
    code = """
    with tracker:
        for _ in tracker.steps(range(7)):
            record(1)
        terminate()
        with tracker.run("eval"):
            for _ in tracker.steps(range(10**8)):
                record(1)
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows, result.stdout) == (-signal.SIGTERM, 7, "at end: SIGTERM\n")
    assert "may run twice" in result.stderr


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
@pytest.mark.parametrize("pause", [0, 100])
@needs_signals
def test_each_listed_signal_closes_the_run_and_has_its_usual_effect(name, pause, tmp_path):
    code = f"""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    listed = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
    try:
        with make(0.3 if {pause} else 30, handle_signals=listed) as tracker:
            for _ in range(2):
                for _ in tracker.steps(range(3)):
                    record(1)
                os.kill(os.getpid(), signal.{name})
                time.sleep({pause})
    except KeyboardInterrupt:
        with make():
            raise SystemExit(3)
    """
    result, rows = run(code, tmp_path)
    assert result.returncode == (3 if name == "SIGINT" else -getattr(signal, name)), result.stderr
    assert (rows, result.stdout) == (3 if pause else 4, f"at end: {name}\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"handle_signals": [signal.SIGTERM, getattr(signal, name)]}, f"{name} {problem}")
            for name, problem in REFUSED.items()
            if hasattr(signal, name)
        ),
        ({"handle_signals": [999]}, "999, which is no known signal"),
        ({"handle_signals": ["TERM"]}, "such as signal.SIGTERM, got 'TERM'"),
        ({"grace_seconds": -1}, "grace_seconds must be at least 0, got -1"),
    ],
)
def test_bad_signals_and_a_negative_grace_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ss.Tracker(**options)


@pytest.mark.parametrize("trigger", ["ss.At(2)", "ss.Improved('val')"])
@needs_signals
def test_a_save_that_has_begun_outlasts_every_time_limit(trigger, tmp_path):
    code = f"""
    from stepsignal.process import shutdown
    shutdown.FORCED_CLOSE_SECONDS = 0.2

    def save(path):
        terminate()
        time.sleep(1)
        open(path, "w").close()

    callbacks = [ss.JsonLines("run.jsonl"), ss.Snapshot("s", {trigger}), say]
    with ss.Tracker(callbacks, controls=ss.Controls(save=save), grace_seconds=0.3) as tracker:
        for _ in tracker.steps(range(9)):
            record(1)
            if tracker.step == 2:
                tracker.report(val=1)
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows, result.stdout) == (-signal.SIGTERM, 2, "at end: SIGTERM\n")
    assert (tmp_path / "s" / "snapshot.json").exists()


@needs_signals
def test_every_open_tracker_gets_its_own_safe_point(tmp_path):
    code = """
    tracker = make(30)
    tell = ss.when(ss.AtEnd())(lambda other: print("other at", other.step, flush=True))
    other = ss.Tracker([tell])
    with ss.Tracker().run("predict") as onlooker, tracker, other:
        for step in tracker.steps(range(1, 99)):
            if step == 4:
                terminate()
            onlooker.record()
            record(1)
            if step % 3 == 0:
                other.record()
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows, result.stderr) == (-signal.SIGTERM, 4, "")
    assert result.stdout == "at end: SIGTERM\nother at 2\n"


@pytest.mark.parametrize("order", ["handle()\nwith tracker:\n", "with tracker:\n handle()\n"])
@needs_signals
def test_a_native_handler_keeps_working_during_the_run_and_after_it(order, tmp_path):
    code = (
        "import faulthandler\ndef handle(): faulthandler.register(signal.SIGTERM)\n"
        f"{order} terminate(); time.sleep(0.6); record(3)\nterminate()"
    )
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows, result.stderr.count("in terminate")) == (0, 3, 2)
