"""Seeded random scripts, each struck up to three times. `ROUNDS` sets how many."""

import os
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from faults import FAULTS, LIBRARY, SCRIPT, WORKER, resumed, uninterrupted
from programs import PLACES, Program

if not hasattr(os, "fork"):
    pytest.skip("Windows lacks fork and POSIX signals", allow_module_level=True)


def some_of(*choices, most=3):
    return st.lists(st.sampled_from(choices), unique=True, max_size=most).map(tuple)


def rarely(rare, usual):
    return st.sampled_from([usual, usual, usual, rare])


def without(names, *left_out):
    return tuple(name for name in names if name not in left_out)


def within_the_promise(program):
    """Leave out what the manual says that a resume cannot repeat."""
    if program.loop == "while":  # its first safe_point() would come after its second record
        program = replace(program, updates=1)
    if program.overlap or not program.flush_every or program.ranks > 1:
        # A step's value then acts at a step that depends on the clock, or on the last flush.
        lists = {name: getattr(program, name) for name in ("decays", "stops", "saves")}
        lists = {name: without(one, "low loss", "rising loss") for name, one in lists.items()}
        program = replace(program, **lists, spike_at=0)
    if program.ranks > 1:  # a stop takes effect at the next exchange, and a save makes one
        program = replace(program, stops=())
    else:
        program = replace(program, is_sharded=False)
    if "score" in program.saves:  # the report must be all the work of its stretch of the loop
        program = replace(program, validations=program.validations[:1], schedules=False, updates=1)
        if program.loop == "bare_epochs" or program.validations == ("before the step",):
            program = replace(program, loop="epochs", validations=("body",))
    return program


programs = st.builds(
    Program,
    loop=st.sampled_from(["epochs", "steps", "bare_epochs", "rollouts", "while", "while_true"]),
    batches=st.integers(1, 5),
    epochs=st.integers(1, 4),
    total_steps=st.just(0) | st.integers(1, 12),
    updates=st.integers(1, 3),
    micro_batches=st.integers(1, 2),
    flush_every=st.integers(0, 7),
    overlap=rarely(True, False),
    is_stream=rarely(True, False),
    schedules=st.booleans(),
    validations=some_of(*PLACES),
    validate_every=st.integers(1, 4),
    decays=some_of("stalled", "low loss", "rising loss", "step", "epoch"),
    stops=some_of("patience", "low loss", "step 5", most=1),
    saves=some_of("step", "epoch", "score", "rising loss", most=4),
    save_every=st.integers(1, 5),
    background=st.booleans(),
    spike_at=st.one_of(st.just(0), st.just(0), st.integers(1, 6)),
    ranks=rarely(2, 1),
    is_sharded=st.booleans(),
    copies=rarely(False, True),
    is_at_url=rarely(True, False),
    write_steps=st.sampled_from([0, 1, 2, 5, 100]),
).map(within_the_promise)
FILES = {"script": SCRIPT, "library": LIBRARY, "worker": WORKER}
strikes = st.tuples(st.sampled_from(FAULTS), st.integers(0, 10**6))


@settings(max_examples=int(os.environ.get("ROUNDS", 200)), suppress_health_check=list(HealthCheck))
@example(
    Program(
        batches=4, epochs=2, flush_every=4, decays=("rising loss",), saves=("step", "rising loss")
    ),
    [("SIGKILL", 150)],
    "script",
)
@example(
    Program(updates=3, flush_every=2, decays=("rising loss",)), [("a failing sink", 0)], "script"
)
@example(
    Program(loop="while", flush_every=1, validations=("body",), spike_at=2),
    [("SIGTERM", 0)],
    "script",
)
@given(programs, st.lists(strikes, min_size=1, max_size=3), st.sampled_from(list(FILES)))
def test_a_resumed_program_equals_an_uninterrupted_one(program, strikes, place):
    expected, lines = uninterrupted(program, FILES[place])
    # An exception comes from the script's own code, or from a write. A write that fails just before
    # the last save loses its snapshot for good, so none may be needed later.
    needs_each_snapshot = program.validations or program.spike_at
    may_raise = place == "script" or (place == "worker" and not needs_each_snapshot)
    # Later attempts have less left to do.
    faults = [
        ("SIGKILL" if fault == "an error" and not may_raise else fault, 1 + at % (most + 1))
        for (fault, at), most in zip(strikes, (max(lines - 1, 0), lines // 3, lines // 6))
    ]
    assert resumed(program, FILES[place], faults) == expected
