"""What the callbacks that need `Controls` have in common."""

from __future__ import annotations

import warnings

from stepsignal.core.callback import Callback
from stepsignal.core.controls import Controls
from stepsignal.core.tracker import Tracker


class Action(Callback):
    """Checks the controls as soon as training has them, which is at its first step at the latest.

    An adapter that is entered inside ``with tracker:`` brings them only after `on_begin`.
    """

    _operation: str
    _awaits_controls = False
    _is_prepared = False
    _owed = 0

    def _prepare(self, tracker: Tracker, controls: Controls) -> None:
        """Fail now, if `_act` would fail later."""

    def _act(self, tracker: Tracker, controls: Controls) -> None:
        raise NotImplementedError

    def on_begin(self, tracker: Tracker) -> None:
        if tracker.phase == "train":
            self._awaits_controls = True
            self._on_controls(tracker)

    def _on_controls(self, tracker: Tracker) -> None:
        controls = tracker.controls
        if controls is None:
            return
        self._awaits_controls = False
        lack = controls._lack_of(self._operation)
        if lack is not None:
            raise ValueError(f"{self._label()} cannot work: {lack}")
        self._prepare(tracker, controls)
        self._is_prepared = True
        if tracker._position.is_just_resumed:
            self._owed = 0  # they were for the model that the snapshot has replaced
        while self._owed:
            self._owed -= 1
            self._act(tracker, controls)

    def on_step_begin(self, tracker: Tracker) -> None:
        if self._awaits_controls and tracker.phase == "train":
            self._awaits_controls = False
            raise ValueError(
                f"{self._label()} needs Controls to reach the model; "
                "train through an adapter, or pass Tracker(controls=...)"
            )

    on_step_end = on_end = on_step_begin

    def on_trigger(self, tracker: Tracker) -> None:
        controls = tracker.controls
        # Before training has begun, a `Resume` may still be about to replace the model.
        if (
            self._is_prepared
            and controls is not None
            and controls._lack_of(self._operation) is None
        ):
            self._act(tracker, controls)
        elif not self._awaits_controls:
            self._owed += 1
            warnings.warn(
                f"{self._label()} fired while no model is in training; "
                "it will act when training next begins",
                stacklevel=2,
            )
