"""Marks for the tests that need what Windows lacks."""

import os
import signal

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
