"""Runs a `Program` in a forked process, and strikes it at a chosen line."""

import contextlib
import logging
import os
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import programs
import stepsignal as ss

SCRIPT = programs.__file__
LIBRARY = (SCRIPT, os.path.dirname(ss.__file__))


class Strike(ss.Callback):
    """Counts the lines that run in some files, from the run's opening to its closing."""

    priority = -1000  # so that it is the first to exit

    def __init__(self, files, fault=None, at_line=0):
        self.files, self.fault, self.at_line, self.lines = files, fault, at_line, 0

    def __enter__(self):
        if not self.files:
            return
        frame = sys._getframe()
        while frame is not None:
            frame.f_trace, frame = self.trace(frame, "call", None), frame.f_back
        sys.settrace(self.trace)

    def __exit__(self, *details):
        sys.settrace(None)

    def trace(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(self.files):
            return None
        if event == "line":
            self.lines += 1
            if self.lines == self.at_line:
                self.strike()
        return self.trace

    def strike(self):
        if isinstance(self.fault, signal.Signals):
            os.kill(os.getpid(), self.fault)
        else:
            raise self.fault


@contextlib.contextmanager
def quiet():
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for expected in (
                "no epochs are left",
                ".* has not appeared",
                "(.*/)?best held another",
            ):
                warnings.filterwarnings("ignore", expected)
            yield
    finally:
        logging.disable(logging.NOTSET)


def finish(program, folder, files=()):
    """Return the outcome, and how many lines it took."""
    strike = Strike(files)
    script = programs.Script(program, folder, strike)
    with quiet():
        script.run()
    return script.outcome(), strike.lines


def attempt(program, folder, strike):
    """Return whether the fault came before the run's end."""
    child = os.fork()
    if not child:
        try:
            with quiet():
                programs.Script(program, folder, strike).run()
            os._exit(0)
        except BaseException as error:
            if type(error) is not strike.fault:
                traceback.print_exc()
            os._exit(1 if type(error) is strike.fault else 2)
    status = os.waitpid(child, 0)[1]
    if status == 0:
        return False
    if os.WIFSIGNALED(status):
        assert os.WTERMSIG(status) == strike.fault
    else:
        assert os.WEXITSTATUS(status) == 1, "it failed of something else"
    return True


def uninterrupted(program, files):
    with tempfile.TemporaryDirectory() as folder:
        return finish(program, Path(folder), files)


def resumed(program, files, faults):
    """The outcome after each of the pairs of a fault and a line has been followed by a restart."""
    with tempfile.TemporaryDirectory() as name:
        for fault, line in faults:
            if not attempt(program, Path(name), Strike(files, fault, line)):
                return None
        return finish(program, Path(name))[0]
