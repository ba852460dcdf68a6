"""Real signals, in real subprocesses."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import threading

import pytest

import stepsignal as ss
from helpers import DictControls, run_python, settle
from stepsignal.storage.runfile.meta import read_status
from systems import needs_signals, press_ctrl_c

PRELUDE = """
import ctypes, multiprocessing, os, signal, sys, threading, time
import stepsignal as ss
from stepsignal.process import shutdown

# These are short, so that a step which outlasts them all is quick.
shutdown.NOTHING_TO_SAVE_SECONDS = shutdown.STUCK_SINK_SECONDS = 0.2
shutdown.SAME_REQUEST_SECONDS, shutdown.FORCED_CLOSE_SECONDS = 1, 1
signal.signal(signal.SIGINT, signal.default_int_handler)

class Ends(ss.Trigger):
    def at_end(self, tracker):
        return True

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)

def record(steps):
    for _ in range(steps):
        tracker.record(loss=1.0)

say = ss.when(Ends())(lambda tracker: print("at end:", tracker.stop_reason, flush=True))

def make(*more, at_end=True, **options):
    callbacks = [ss.JsonLines("run.jsonl"), *[say] * at_end, *more]
    return ss.Tracker(callbacks, flush_every=1000, **options)

def with_defaults(*more):
    controls = ss.Controls(save=lambda path: open(path, "w").close(), load=print)
    return ss.Tracker([*ss.defaults("."), *more], controls=controls)

tracker = make()
"""
REFUSED = {
    **dict.fromkeys(["SIGKILL", "SIGSTOP", "SIGSEGV"], "cannot be caught"),
    "SIGCHLD": "does not end",
}


def run(code, folder):
    result = run_python(PRELUDE + textwrap.dedent(code), folder, timeout=60)
    return result, len(ss.read_run(folder / "run.jsonl"))


def saved_steps(folder):
    return sorted(map(int, os.listdir(folder / "snapshots")))


def status(folder):
    return read_status(str(folder / "run.jsonl"))[:2]


@needs_signals
def test_an_error_at_a_safe_point_is_shown_though_a_signal_ends_the_process(tmp_path):
    code = """
    def fail():
        terminate()
        raise RuntimeError("the script's own mistake")

    with with_defaults() as tracker:
        for _ in tracker.steps():
            tracker.record(loss=1.0)
            if tracker.step == 3:
                tracker.at_safe_point(fail)
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows, saved_steps(tmp_path)) == (-signal.SIGTERM, 3, [0, 3])
    assert "RuntimeError: the script's own mistake" in result.stderr


STUCK = [
    "time.sleep(100)",
    # A C call that signals do not interrupt, like a hung collective.
    "m = ctypes.create_string_buffer(64); [ctypes.CDLL(None).pthread_mutex_lock(m) for _ in 'ab']",
]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
@needs_signals
def test_a_signal_waits_for_a_slow_step_and_for_the_save(name, tmp_path):
    code = f"""
    with with_defaults() as tracker:
        for step in tracker.steps():
            if step == 6:
                os.kill(os.getpid(), signal.{name})
                time.sleep(1.5)
            record(1)
    """
    result, rows = run(code, tmp_path)
    assert (rows, saved_steps(tmp_path), status(tmp_path)) == (7, [0, 7], ("interrupted", name))
    assert result.stderr.count(f"got {name}; finishing this step and saving") == 1
    assert result.stderr.count("stepsignal: saved step 7.") == 1
    assert ("KeyboardInterrupt" in result.stderr) == (name == "SIGINT")
    assert name == "SIGINT" or result.returncode == -signal.SIGTERM


@pytest.mark.parametrize("stuck", STUCK)
@pytest.mark.parametrize("options", ["at_end=False", "grace_seconds=0.3"])
@needs_signals
def test_without_a_safe_point_in_time_the_rows_are_delivered_and_nothing_fires(
    options, stuck, tmp_path
):
    code = f"""
    with make(ss.when(ss.Below("loss", 2))(print), {options}) as tracker:
        for step in tracker.steps(range(7)):
            record(1)
        threading.Timer(0.2, terminate).start()
        {stuck}
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows, result.stdout) == (-signal.SIGTERM, 7, "")
    assert status(tmp_path) == ("interrupted", "SIGTERM")


def test_with_nothing_to_save_ctrl_c_is_an_ordinary_interrupt(tmp_path, capsys):
    tracker = ss.Tracker(ss.defaults(tmp_path, snapshot=None))
    with pytest.raises(KeyboardInterrupt), tracker:
        tracker.record(loss=1.0)
        press_ctrl_c()
        tracker.record(loss=1.0)
    assert (len(ss.read_run(tmp_path / "run.jsonl")), "finishing" in capsys.readouterr().err) == (
        1,
        False,
    )


@pytest.mark.parametrize(("presses", "saved"), [(1, [0, 3]), (2, [0])])
def test_ctrl_c_saves_first_unless_it_is_pressed_again(presses, saved, tmp_path):
    tracker = ss.Tracker(ss.defaults(tmp_path), controls=DictControls())
    with pytest.raises(KeyboardInterrupt), tracker:
        for step in tracker.steps(range(9)):
            settle(tracker)  # a second Ctrl-C would not wait for the snapshot of the start
            for _ in range(presses * (step == 2)):
                press_ctrl_c()
            tracker.record(loss=1.0)
    assert (saved_steps(tmp_path), tracker.step) == (saved, 4 - presses)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_script_that_catches_ctrl_c_can_still_report(tmp_path):
    with ss.Tracker(ss.defaults(tmp_path), controls=DictControls()) as tracker:
        with contextlib.suppress(KeyboardInterrupt):
            for _ in tracker.steps(range(9)):
                press_ctrl_c()
                tracker.record(loss=1.0)
        tracker.report(score=2)
    assert ss.read_run(tmp_path / "run.jsonl", "report").steps.tolist() == [1]
    assert status(tmp_path) == ("interrupted", "SIGINT")


@needs_signals
def test_sigterm_just_before_the_end_is_not_forgotten(tmp_path):
    result, rows = run("with tracker:\n record(7); terminate()\nprint('survived')", tmp_path)
    assert (result.returncode, rows, result.stdout) == (-signal.SIGTERM, 7, "at end: None\n")


@pytest.mark.parametrize(("pause", "expected"), [(0.02, (8, "at end: SIGTERM\n")), (1.5, (0, ""))])
@needs_signals
def test_a_second_sigterm_ends_the_process_unless_it_follows_at_once(pause, expected, tmp_path):
    code = f"""
    with tracker:
        record(7); terminate(); time.sleep({pause}); terminate(); time.sleep(0.3); record(1)
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows, result.stdout) == (-signal.SIGTERM, *expected)


@needs_signals
def test_a_second_sigterm_ends_a_process_that_is_stuck_in_native_code(tmp_path):
    code = f"""
    with tracker:
        for delay in (0.1, 1.6):
            threading.Timer(delay, terminate).start()
        {STUCK[1]}
    """
    assert run(code, tmp_path)[0].returncode == -signal.SIGTERM


HANDLERS = {
    "sys.exit(3)": (3, 4),
    "os._exit(3)": (3, 4),
    "(signal.signal(15, signal.SIG_DFL), terminate())": (-15, 4),
    "tracker.request_stop()": (0, 4),
    "None": (0, 9),
}


@pytest.mark.parametrize("handler", HANDLERS)
@pytest.mark.parametrize("is_installed_later", [False, True])
@needs_signals
def test_the_scripts_own_handler_runs_once_after_the_save(handler, is_installed_later, tmp_path):
    code = f"""
    def handle(*details):
        print(sorted(os.listdir("snapshots")), flush=True)
        {handler}

    tracker = with_defaults()
    if not {is_installed_later}:
        signal.signal(signal.SIGTERM, handle)
    with tracker:
        if {is_installed_later}:
            signal.signal(signal.SIGTERM, handle)
        for step in tracker.steps(range(9)):
            if step == 3:
                terminate()
            record(1)
    assert signal.getsignal(signal.SIGTERM) is handle
    """
    result, rows = run(code, tmp_path)
    assert ((result.returncode, rows), result.stdout) == (HANDLERS[handler], "['0', '4']\n")
    assert status(tmp_path)[0] == ("finished" if rows == 9 else "interrupted")


@pytest.mark.parametrize("is_added_later", [False, True])
@needs_signals
def test_asyncios_handlers_run_once_each_and_that_of_sigterm_after_the_save(
    is_added_later, tmp_path
):
    code = f"""
    import asyncio
    from stepsignal.layers.saves import Saves

    def add_handlers():
        for number in (signal.SIGTERM, signal.SIGUSR2):
            asyncio.get_running_loop().add_signal_handler(number, tell, number.name)

    def tell(name):
        print(name, sorted(os.listdir("snapshots")))

    async def send(number):
        os.kill(os.getpid(), number)
        await asyncio.sleep(0.3)

    async def main():
        {is_added_later} or add_handlers()
        with with_defaults() as tracker:
            {is_added_later} and add_handlers()
            for step in tracker.steps(range(9)):
                if step == 2:
                    Saves.of(tracker).settle(tracker)
                    await send(signal.SIGUSR2)
                if step == 4:
                    await send(signal.SIGTERM)
                if step == 5:
                    await asyncio.sleep(0.3)
                tracker.record(loss=1.0)
        await send(signal.SIGTERM)

    asyncio.run(main())
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows) == (0, 9)
    heard = ["SIGUSR2 ['0']", "SIGTERM ['0', '5']", "SIGTERM ['5', '9']"]
    assert result.stdout.splitlines() == heard


@needs_signals
def test_a_later_handler_that_calls_ours_reaches_the_one_before_it(tmp_path):
    code = """
    signal.signal(signal.SIGTERM, lambda *_: print("first"))
    with tracker:
        ours = signal.signal(signal.SIGTERM, lambda *details: (print("later"), ours(*details)))
        for step in tracker.steps(range(3)):
            if step == 1:
                terminate()
            record(1)
    """
    lines = run(code, tmp_path)[0].stdout.splitlines()
    assert lines == ["at end: SIGTERM", "later", "first", "at end: None"]


@needs_signals
def test_with_nothing_to_save_a_handler_runs_after_the_rows_even_in_a_long_step(tmp_path):
    code = """
    signal.signal(signal.SIGTERM, lambda *_: os._exit(3))
    with make(at_end=False) as tracker:
        record(7); terminate(); time.sleep(100)
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows) == (3, 7)


@needs_signals
def test_best_weights_are_not_restored_in_a_run_that_its_handler_lets_go_on(tmp_path):
    controls, best = DictControls(weight=0), tmp_path / "best"
    callbacks = [ss.Snapshot(best, ss.At(1)), ss.RestoreWeights(best, ss.AtEnd())]
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    with ss.Tracker(callbacks, controls=controls) as tracker:
        for _ in tracker.steps(range(4)):
            controls.state["weight"] += 1
            tracker.record()
            os.kill(os.getpid(), signal.SIGTERM)
        trained = controls.state["weight"]
    signal.signal(signal.SIGTERM, before)
    assert (trained, controls.state["weight"]) == (4, 1)


@pytest.mark.parametrize("wrap", ["", "ss.Background"])
@needs_signals
def test_a_stuck_sink_does_not_keep_a_signal_from_its_save(wrap, tmp_path):
    code = f"""
    from stepsignal.sinks import background
    background.CATCH_UP_SECONDS = 0.1

    def retry_for_ever(rows):
        terminate()
        while True:
            try:
                time.sleep(100)
            except Exception:
                pass

    with with_defaults({wrap}(ss.Output(retry_for_ever, every=3))) as tracker:
        for _ in tracker.steps():
            record(1)
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, saved_steps(tmp_path)) == (-signal.SIGTERM, [0, rows]), result.stderr
    assert "stuck" in result.stderr


@needs_signals
def test_the_death_of_the_outputs_reader_does_not_prevent_the_save(tmp_path):
    code = """
    with with_defaults() as tracker:
        for step in tracker.steps():
            if step == 2:
                terminate()
                print("signalled", flush=True)
                input()
            print("x" * 100_000 * (step == 2), flush=True)
            record(1)
    """
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        assert b"signalled\n" in iter(process.stdout.readline, b"")
        process.stdout.close()
        process.stdin.write(b"\n")
    assert (process.returncode, saved_steps(tmp_path)) == (-signal.SIGTERM, [0, 3])


@pytest.mark.parametrize("in_validation", [False, True])
@needs_signals
def test_data_that_fails_under_a_signal_is_saved_only_from_a_safe_point(in_validation, tmp_path):
    code = f"""
    def loader(size, fails):
        yield from range(size)
        if fails:
            terminate()
            raise RuntimeError("the workers are gone")

    with with_defaults() as tracker:
        for _ in tracker.epochs(1):
            for _ in tracker.steps(loader(5, not {in_validation})):
                record(1)
            list(loader(2, True))
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows) == (-signal.SIGTERM, 5)
    assert saved_steps(tmp_path) == ([0] if in_validation else [0, 5])
    assert ("the workers are gone" in result.stderr) == in_validation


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


@pytest.mark.parametrize("saves", [False, True])
def test_outside_the_main_thread_a_run_says_if_signals_cannot_save_it(saves, tmp_path, caplog):
    options = {} if saves else {"snapshot": None}
    tracker = ss.Tracker(ss.defaults(tmp_path, **options), controls=DictControls())

    def train():
        with tracker:
            tracker.record(loss=1.0)

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert (tracker.step, "SIGTERM and SIGINT will not save this run" in caplog.text) == (1, saves)


@needs_signals
def test_a_signal_in_a_validation_waits_for_the_epochs_end(tmp_path):
    code = """
    with tracker:
        for _ in tracker.epochs(2):
            for _ in tracker.steps(range(7)):
                record(1)
            terminate()
            with tracker.run("eval"):
                for _ in tracker.steps(range(3)):
                    time.sleep(0.2)
                    record(1)
            print("validated")
    """
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows) == (-signal.SIGTERM, 7)
    assert result.stdout == "validated\nat end: SIGTERM\n"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
@needs_signals
def test_each_listed_signal_saves_the_run_and_has_its_usual_effect(name, tmp_path):
    code = f"""
    listed = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
    try:
        with make(handle_signals=listed) as tracker:
            for _ in range(2):
                for _ in tracker.steps(range(3)):
                    record(1)
                os.kill(os.getpid(), signal.{name})
    except KeyboardInterrupt:
        with make():
            raise SystemExit(3)
    """
    result, rows = run(code, tmp_path)
    assert result.returncode == (3 if name == "SIGINT" else -getattr(signal, name)), result.stderr
    assert (rows, result.stdout) == (4, f"at end: {name}\n")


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


@pytest.mark.parametrize("trigger", ["ss.At(2)", "ss.Improved('val', mode='min')"])
@needs_signals
def test_a_save_that_has_begun_outlasts_every_time_limit(trigger, tmp_path):
    code = f"""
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
    assert (result.returncode, rows) == (-signal.SIGTERM, 6)
    assert result.stdout == "at end: SIGTERM\nother at 2\n"


@pytest.mark.parametrize("order", ["handle()\nwith tracker:\n", "with tracker:\n handle()\n"])
@needs_signals
def test_a_native_handler_runs_after_the_save_and_works_after_the_run(order, tmp_path):
    code = (
        "import faulthandler\ndef handle(): faulthandler.register(signal.SIGTERM)\n"
        f"{order} record(2); terminate(); record(3)\nterminate()"
    )
    result, rows = run(code, tmp_path)
    assert (result.returncode, rows, result.stderr.count("Current thread")) == (0, 5, 2)
    assert result.stdout == "at end: SIGTERM\nat end: None\n"
