"""Knows when the model's weights have been replaced, or are about to be.

`Rollback` and `RestoreWeights` put older weights back in the middle of a run. Rows arrive late, so
a row may be about weights that the model no longer has, and must then not steer or be saved for.

A rollback has three moments. A row fires it, which is a *spike*, and from then on the value
triggers are shown nothing. It then waits for a safe point. At last it replaces the weights.
"""

from __future__ import annotations

from enum import Enum
from typing import Any, Callable, NamedTuple

from stepsignal.core.callback import Sink
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layer, Opener
from stepsignal.core.windows import Windows
from stepsignal.layers.protocols import rolls_back_training


class Replacement(Enum):
    ROLLBACK = "`Rollback` has undone some training"
    RESTORE = "`RestoreWeights` has loaded a snapshot's weights"


class _Moment(NamedTuple):
    step: int
    #: The serial number of the last window before it.
    window: int


class WeightHistory(Layer):
    def __init__(self) -> None:
        #: When the weights were last replaced in each way.
        self._last: dict[Replacement, _Moment] = {}
        #: Whether a row has fired a rollback, which has not replaced the weights since.
        self.has_spiked = False
        self._waiting_rollback: Callable[[Any], None] | None = None

    # A rollback that is on its way

    def expect_rollback(self, roll_back: Callable[[Any], None]) -> None:
        """Note a spike, and the function that carries its rollback out when given the tracker."""
        self.has_spiked, self._waiting_rollback = True, roll_back

    @property
    def is_rollback_waiting(self) -> bool:
        return self._waiting_rollback is not None

    def hasten_rollback(self, tracker: Any) -> None:
        """Carry a waiting rollback out now. Call this before anything reads the weights."""
        if self._waiting_rollback is not None:
            self._waiting_rollback(tracker)

    def begin_rollback(self) -> None:
        self._waiting_rollback = None

    # Replacements

    def note(self, tracker: Any, kind: Replacement) -> None:
        """Note that the weights have just been replaced."""
        self._last[kind] = _Moment(tracker.step, Windows.of(tracker).serial)
        if kind is Replacement.ROLLBACK:
            self.has_spiked = False

    @property
    def rolled_back_at(self) -> int | None:
        """The step of this run's last rollback, if it has had one."""
        moment = self._last.get(Replacement.ROLLBACK)
        return None if moment is None else moment.step

    def were_replaced_at(self, step: int) -> bool:
        return any(moment.step == step for moment in self._last.values())

    def were_replaced_since_firing(self, tracker: Any, kind: Replacement) -> bool:
        """In ``on_trigger``, return whether the row that has fired is older than a replacement."""
        moment = self._last.get(kind)
        return moment is not None and moment.window >= Dispatcher.of(tracker).firing_serial

    def is_undone(self, phase: str, step: int) -> bool:
        """Return whether a row is of training that a rollback has taken back, or is about to."""
        rolled_back_at = self.rolled_back_at
        is_before = rolled_back_at is not None and step <= rolled_back_at
        return self.has_spiked or (is_before and phase == "train")

    # Hooks

    def run_opening(self, tracker: Any, phase_name: str, opener: Opener) -> None:
        self.has_spiked, self._waiting_rollback = False, None
        self._last.pop(Replacement.ROLLBACK, None)
        # Restored weights are still in the model, but no row of this run is older than they are.
        self._last = {kind: moment._replace(window=-1) for kind, moment in self._last.items()}

    def mutes_triggers(self) -> bool:
        return self.has_spiked

    def screen_firings(self, tracker: Any, fired: dict[int, set[int]]) -> None:
        """Once a row has fired a rollback, the later rows fire only sinks."""
        callbacks = Dispatcher.of(tracker).callbacks
        for row in sorted(fired):
            if self.has_spiked:
                fired[row] = {owner for owner in fired[row] if isinstance(callbacks[owner], Sink)}
            elif any(rolls_back_training(callbacks[owner]) for owner in fired[row]):
                self.has_spiked = True
