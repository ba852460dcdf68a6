"""Wherever a signal, a kill or a failing sink strikes, the resumed run comes out the same."""

import os
from dataclasses import replace

import pytest

from faults import LIBRARY, SCRIPT, WORKER, resumed, uninterrupted
from programs import Program

if not hasattr(os, "fork"):
    pytest.skip("Windows lacks fork and POSIX signals", allow_module_level=True)

pytestmark = pytest.mark.exhaustive

LOOPS = {
    "epochs": Program(batches=2, epochs=2, validations=("epoch's body",)),
    "while": Program("while", total_steps=4, validations=("body",)),
    "several updates": Program("rollouts", total_steps=6, updates=3),
    "validation in the body": Program("steps", batches=4, validations=("body", "end")),
    "validation in a callback": Program(
        batches=3, epochs=2, validations=("callback",), stops=("stalled",), decays=("step",)
    ),
    "a stream": Program("steps", batches=3, is_stream=True, micro_batches=2),
}
BUSY = replace(LOOPS["validation in a callback"], validations=("callback", "epoch's body"))


def lines_that_differ(program, files, fault, count=None):
    expected, lines = uninterrupted(program, files)
    chosen = range(1, lines + 1, max(1, lines // (count or lines)))
    assert len(chosen) > 20
    return [line for line in chosen if resumed(program, files, [(fault, line)]) != expected]


@pytest.mark.parametrize("loop", LOOPS)
def test_sigterm_at_every_line_of_the_script(loop):
    assert lines_that_differ(LOOPS[loop], SCRIPT, "SIGTERM") == []


@pytest.mark.parametrize("loop", LOOPS)
def test_a_kill_at_every_line_of_a_script_that_saves_often(loop):
    assert lines_that_differ(replace(LOOPS[loop], saves=("step",)), SCRIPT, "SIGKILL") == []


@pytest.mark.parametrize(
    "fault",
    [
        "Ctrl-C",
        "SIGTERM and a handler that exits",
        "SIGTERM and a handler that goes on",
        "a failing sink",
    ],
)
def test_other_faults_at_every_line_of_the_script(fault):
    assert lines_that_differ(LOOPS["epochs"], SCRIPT, fault) == []


def test_sigterm_in_slow_steps():
    assert lines_that_differ(LOOPS["epochs"], SCRIPT, "SIGTERM in a slow step", count=25) == []


@pytest.mark.parametrize(
    "change",
    [{"ranks": 2}, {"overlap": True, "flush_every": 1}, {"spike_at": 3, "flush_every": 2}],
    ids=str,
)
def test_sigterm_in_a_group_with_overlap_and_around_a_rollback(change):
    assert lines_that_differ(replace(LOOPS["epochs"], **change), SCRIPT, "SIGTERM", count=60) == []


@pytest.mark.parametrize("fault", ["SIGTERM", "Ctrl-C", "SIGKILL"])
def test_at_lines_all_through_the_library(fault):
    assert lines_that_differ(replace(BUSY, saves=("step",)), LIBRARY, fault, count=100) == []


@pytest.mark.parametrize("fault", ["SIGKILL", "an error"])
def test_at_lines_all_through_the_worker(fault):
    program = replace(LOOPS["epochs"], saves=("step",), validations=())
    assert lines_that_differ(program, WORKER, fault, count=21) == []


@pytest.mark.parametrize("fault", ["SIGTERM", "SIGKILL"])
def test_while_the_ranks_write_their_parts(fault):
    program = replace(LOOPS["epochs"], ranks=2, is_sharded=True, saves=("step",), flush_every=1)
    assert lines_that_differ(program, WORKER, fault, count=21) == []


@pytest.mark.filterwarnings("ignore:.*safe_point")
def test_a_loop_that_offers_no_safe_point_does_differ(monkeypatch):
    monkeypatch.setattr("stepsignal.Tracker.safe_point", lambda tracker: None)
    assert lines_that_differ(LOOPS["while"], SCRIPT, "SIGTERM", count=30)
