"""Runs a `Program` in forked processes, and strikes it at a chosen line."""

import contextlib
import functools
import io
import json
import logging
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from pathlib import Path

import programs
import slow_writes
import stepsignal as ss
from stepsignal.actions import capture
from stepsignal.groups.point_to_point import PointToPointGroup
from stepsignal.process import shutdown
from stepsignal.storage.snapshots.worker import Job

SCRIPT = programs.__file__
LIBRARY = (SCRIPT, os.path.dirname(ss.__file__))
#: The files with which a worker writes. If a strike is given these, it counts only workers' lines.
WORKER = (
    slow_writes.__file__,
    *(str(path) for path in Path(LIBRARY[1], "storage").rglob("*.py") if path.stem != "worker"),
)
GATE = "run_when_released"  # this function comes before the work, where nothing can fail
#: After these the run is saved at a safe point, so that no finished step is lost.
GENTLE = (
    "SIGTERM",
    "Ctrl-C",
    "SIGTERM in a slow step",
    "SIGTERM and a handler that exits",
    "SIGTERM and a handler that goes on",
    "a failing sink",
)
FAULTS = (*GENTLE, "SIGKILL", "an error")
# The tests take most of their time to sync files, which costs nothing in memory.
FOLDER = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class Planned(Exception):
    """The error that a fault raises."""


class Strike(ss.Sink):
    """Counts the lines that run in some files, from the run's opening to its closing."""

    priority = -1000  # so that it is the first to exit

    def __init__(self, files, fault=None, at_line=0):
        self.files, self.fault, self.at_line, self.lines = files, fault, at_line, 0
        self.note_step, self.is_broken = None, False

    def __enter__(self):
        if not self.files:
            return
        if self.files == WORKER:
            threading.settrace(self.trace_worker)
            return
        frame = sys._getframe()
        while frame is not None:
            frame.f_trace, frame = self.trace(frame, "call", None), frame.f_back
        sys.settrace(self.trace)

    def __exit__(self, *details):
        sys.settrace(None)

    def on_window(self, tracker, window):
        if self.is_broken:
            raise Planned

    def trace_worker(self, frame, event, argument):
        is_at_work = isinstance(threading.current_thread(), Job) and frame.f_code.co_name != GATE
        return self.trace(frame, event, argument) if is_at_work else None

    def trace(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(self.files):
            return None
        if event == "line":
            self.lines += 1
            if self.lines == self.at_line:
                self.strike()
        return self.trace

    def strike(self):
        sys.settrace(None)  # the later lines need not be counted
        self.note_step()
        if self.fault == "an error":
            raise Planned
        if self.fault == "a failing sink":
            self.is_broken = True
            return
        name = "SIGINT" if self.fault == "Ctrl-C" else self.fault.split()[0]
        os.kill(os.getpid(), signal.Signals[name])
        if "slow" in self.fault:
            time.sleep(0.12)


class OnOneRank(ss.Callback):
    """Sinks run on rank 0 alone, so another rank's strike is inside this."""

    priority = -1000

    def __init__(self, strike):
        self.strike = strike

    def __enter__(self):
        self.strike.__enter__()

    def __exit__(self, *details):
        self.strike.__exit__()


class PipeGroup(PointToPointGroup):
    size = 2

    def __init__(self, rank, connection):
        self._rank, self._connection = rank, connection

    @property
    def rank(self):
        return self._rank

    def _send(self, to, data):
        with contextlib.suppress(OSError):
            self._connection.send_bytes(data)

    def _receive(self, sender):
        try:
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            return b"left"


@contextlib.contextmanager
def quiet():
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            for expected in (".* has not appeared", ".* held another"):
                warnings.filterwarnings("ignore", expected)
            yield
    finally:
        logging.disable(logging.NOTSET)


def run_rank(program, folder, strike, group):
    """In a forked process. Rank 0 leaves the outcome in a file, if the script comes to its end."""
    is_first, fault = group is None or group.rank == 0, strike.fault or ""
    if "slow" in fault:  # so that the step outlasts any time limit that the library might have
        shutdown.NOTHING_TO_SAVE_SECONDS = shutdown.FORCED_CLOSE_SECONDS = 0
    if "handler" in fault:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit() if "exits" in fault else None)
    watchers = [strike, OnOneRank(Strike(()))] if is_first else [Strike(()), OnOneRank(strike)]
    script = programs.Script(program, folder, *watchers, group=group)
    tempfile.tempdir = tempfile.mkdtemp(dir=folder) if program.is_at_url else None
    capture.available_bytes = lambda: math.inf  # reading the kernel's files would take longest
    slow_writes.delay_by_steps(script.tracker, program.write_steps)
    strike.note_step = lambda: (folder / "struck").write_text(str(script.tracker.step))
    with quiet():
        script.run()
    if is_first:
        (folder / "outcome").write_text(json.dumps([script.outcome(), strike.lines]))


def attempt(program, folder, files=(), fault=None, at_line=0):
    """Return the outcome and how many lines it took, or None if the fault has ended the script."""
    ends, children = multiprocessing.Pipe(), []
    is_for_rank_0 = fault in (None, "a failing sink") or (
        files == WORKER and not program.is_sharded
    )
    struck_rank = 0 if is_for_rank_0 else at_line % program.ranks
    for rank in range(program.ranks):
        children.append(os.fork())
        if children[-1]:
            continue
        ends[1 - rank].close()
        strike = Strike(files, fault, at_line) if rank == struck_rank else Strike((), fault)
        try:
            run_rank(
                program, folder, strike, PipeGroup(rank, ends[rank]) if program.ranks > 1 else None
            )
        except BaseException as error:
            is_expected = isinstance(error, (Planned, KeyboardInterrupt, SystemExit))
            is_of_other_rank = "another rank has failed" in str(error) or "Planned" in str(error)
            if not (fault and (is_expected or is_of_other_rank)):
                traceback.print_exc()
                os._exit(1)
        os._exit(0)
    for end in ends:
        end.close()
    for status in [os.waitpid(child, 0)[1] for child in children]:
        was_killed = os.WIFSIGNALED(status) and signal.Signals(os.WTERMSIG(status)).name in str(
            fault
        )
        assert status == 0 or was_killed, "it failed of something else"
    return take(folder / "outcome")


def take(path):
    if not path.exists():
        return None
    content = json.loads(path.read_text())
    path.unlink()
    return content


@functools.lru_cache(maxsize=None)
def warm_up():
    """Import here what each forked process would otherwise import for itself."""
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder, quiet():
        for total_steps in (2, 4):
            programs.Script(programs.Program(total_steps=total_steps), Path(folder)).run()


def uninterrupted(program, files):
    """Return the outcome, and how many lines it took."""
    warm_up()
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        return attempt(program, Path(folder), files)


def resumed(program, files, faults):
    """Return the outcome after a restart has followed each of the pairs of a fault and a line."""
    with tempfile.TemporaryDirectory(dir=FOLDER) as name:
        folder = Path(name)
        for fault, line in faults:
            outcome = attempt(program, folder, files, fault, line)
            struck_at = take(folder / "struck")
            if outcome is not None:
                return outcome[0]
            if fault in GENTLE and not program.spike_at:  # nothing is saved while a spike waits
                saved = [int(one.parent.name) for one in folder.glob("snapshots/*/snapshot.json")]
                assert max(saved, default=0) >= struck_at, f"{fault} at line {line} has lost steps"
        return attempt(program, folder)[0]
