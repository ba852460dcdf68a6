"""Marks for the tests that need what Windows lacks, and Ctrl-C on any system."""

import gc
import itertools
import os
import signal
import sys

import pytest

IS_WINDOWS = os.name == "nt"


def lacking_on_windows(what):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows lacks {what}")


needs_fork = lacking_on_windows("fork")
needs_signals = lacking_on_windows("POSIX signals")
needs_links = lacking_on_windows("symbolic links for ordinary users")
needs_terminal = lacking_on_windows("pseudo-terminals")


def press_ctrl_c():
    """On Windows, ``os.kill`` would end the process."""
    signal.raise_signal(signal.SIGINT) if IS_WINDOWS else os.kill(os.getpid(), signal.SIGINT)


def interrupted_at_line(number, call):
    lines = itertools.count(1)

    def trace(frame, event, argument):
        if event == "line" and next(lines) == number:
            press_ctrl_c()
        return trace

    gc.disable()  # Python drops an interrupt that lands in a collector's callback
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
        gc.enable()
    assert next(lines) <= number, "the interrupt was swallowed"
