"""Connects one tracker to the signal handling of the process, which is in process/shutdown.py.

A signal's handler does almost nothing: it holds the signal back, and raises `ATTENTION`. Each open
tracker then notices at its next step. emergency.py saves the run at the next safe point, and
forced.py is what happens when the signal finally takes effect.
"""

from __future__ import annotations

from typing import Any, Callable

from stepsignal.core.failures import ErrorPolicy
from stepsignal.core.layer import Layer, Opener, Protection
from stepsignal.core.progress import Phase
from stepsignal.process.guard import Guard
from stepsignal.process.interrupts import uninterrupted
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.support.errors import logger

#: The cause that stands in place of a signal's name when the run must be saved for a sink's error.
FAILED_SINK = "a failed sink"


class Signals(Layer, Protection):
    def __init__(self, guard: Guard, policy: ErrorPolicy) -> None:
        #: It stands for this tracker in `SHUTDOWN`, and has the lock that keeps other threads out.
        self.guard = guard
        self._policy = policy

    @property
    def cause(self) -> str | None:
        """Why this process must save at its next safe point: a signal's name, or `FAILED_SINK`."""
        if SHUTDOWN.requested and not SHUTDOWN.is_ready(self.guard):
            return SHUTDOWN.cause
        return None if self._policy.held is None else FAILED_SINK

    def hold_for_adapter(self, *numbers: Any) -> None:
        """Hold these signals back until a safe point, because a trainer's handlers need one."""
        self.guard.adapter_signals = numbers

    def pass_on_unsaved(self, signal: str) -> None:
        """Let a signal take effect without a save, for a trainer whose handler saves by itself."""
        SHUTDOWN.release(self.guard, signal)

    # The core's `Protection`

    @uninterrupted
    def run(self, function: Callable[..., None], *arguments: Any) -> None:
        with self.guard.lock:
            function(*arguments)

    def wait_for_other_thread(self) -> None:
        with self.guard.lock:
            pass

    # Hooks. Other libraries may replace our handlers at any time, so these put them back.

    def phase_entered(self, tracker: Any, phase: Phase, opener: Opener) -> None:
        if not phase.trains:
            return
        self.guard.trains = True
        unheard = SHUTDOWN.unheard_signals(self.guard)
        if unheard:
            logger.warning(
                "%s will not save this run, because Python handles signals only in the main "
                "thread; open the tracker there, or pass handle_signals=False",
                " and ".join(unheard),
            )

    def first_step(self, tracker: Any) -> None:
        SHUTDOWN.listen()

    def window_was_due(self) -> None:
        SHUTDOWN.listen_again()

    def training_ended(self, succeeded: bool) -> None:
        self.guard.trains = False
