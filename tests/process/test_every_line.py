"""Wherever a signal or a kill arrives, the resumed run equals an uninterrupted one."""

import os
import signal
from dataclasses import replace

import pytest

from faults import LIBRARY, SCRIPT, resumed, uninterrupted
from programs import Program

if not hasattr(os, "fork"):
    pytest.skip("Windows lacks fork and POSIX signals", allow_module_level=True)

LOOPS = {
    "epochs": Program(batches=2, epochs=2, validations=("epoch's body",)),
    "while": Program("while", total_steps=4, validations=("body",), save_every=1),
    "several updates": Program("rollouts", total_steps=6, updates=3, save_every=1),
    "validation in the body": Program("steps", batches=4, validations=("body", "end")),
    "validation in a callback": Program(
        batches=3, epochs=2, validations=("callback",), stops=("stalled",), decays=("step",)
    ),
}
signals = pytest.mark.parametrize("fault", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])


def lines_that_differ(program, files, fault, count=None):
    expected, lines = uninterrupted(program, files)
    chosen = range(1, lines + 1, lines // (count or lines))
    assert len(chosen) > 50
    return [line for line in chosen if resumed(program, files, [(fault, line)]) != expected]


@signals
@pytest.mark.parametrize("loop", LOOPS)
def test_at_every_line_of_the_script(loop, fault):
    assert lines_that_differ(LOOPS[loop], SCRIPT, fault) == []


@signals
def test_at_lines_all_through_the_library(fault):
    program = replace(LOOPS["validation in a callback"], validations=("callback", "epoch's body"))
    assert lines_that_differ(program, LIBRARY, fault, count=100) == []


def test_a_loop_that_offers_no_safe_point_does_differ(monkeypatch):
    monkeypatch.setattr("stepsignal.Tracker.safe_point", lambda tracker: None)
    with pytest.warns(UserWarning, match="safe_point"):
        assert lines_that_differ(LOOPS["while"], SCRIPT, signal.SIGTERM)
