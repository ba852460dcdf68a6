"""Takes the actions through the start of training, and tells them when its model is given up.

Actions need controls. A loop has them from the beginning, but an adapter inside ``with tracker:``
brings them only after ``on_begin``. Either way the actions prepare once they have them, which is
when a `Resume` loads its snapshot, and `Startup.start_training` follows.
"""

from __future__ import annotations

from typing import Any

from stepsignal.core.calls import Call
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layer
from stepsignal.core.trigger import Every
from stepsignal.core.windows import Windows
from stepsignal.layers.data import DataPosition
from stepsignal.layers.passes import PassOpener
from stepsignal.layers.protocols import UsesControls, call_controls_users
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.unfinished import UnfinishedCalls
from stepsignal.layers.waiting import WaitingWork


class Startup(Layer):
    def __init__(
        self,
        dispatcher: Dispatcher,
        resumes: Resumes,
        data: DataPosition,
        unfinished: UnfinishedCalls,
        waiting: WaitingWork,
        passes: PassOpener,
    ) -> None:
        self._dispatcher = dispatcher
        self._resumes = resumes
        self._data = data
        self._unfinished = unfinished
        self._waiting = waiting
        self._passes = passes

    def take_late_controls(self, tracker: Any) -> None:
        """Let the actions prepare, now that an adapter has brought controls to an open training."""
        call_controls_users(tracker, "on_controls")
        self.start_training(tracker)

    def start_training(self, tracker: Any) -> None:
        """Do what must come between the actions' preparing and the first step."""
        self._unfinished.catch_up(tracker)
        has_actions = any(isinstance(one, UsesControls) for one in self._dispatcher.callbacks)
        awaits_controls = has_actions and tracker.controls is None  # and perhaps a resume
        if not awaits_controls and self._resumes.claim_first_start():
            self._fire_start_triggers(tracker)
            self._waiting.run(tracker)
        # Note the random state at this epoch's start, or after a resume in mid-epoch go back to it.
        # A run that has resumed between two epochs just keeps the state that it has loaded.
        if self._data.resume_point.items or not self._resumes.is_just_resumed:
            self._passes.before_epoch(tracker)
        Windows.of(tracker).skip_idle_time()

    def _fire_start_triggers(self, tracker: Any) -> None:
        fired: set[int] = set()
        for trigger, owners in self._dispatcher.owned_triggers:
            if isinstance(trigger, Every) and trigger.at_start:
                fired.update(owners)
        calls = [Call(owner, "on_trigger") for owner in self._dispatcher.entered if owner in fired]
        self._dispatcher.run_calls("at_start", calls, tracker)

    # Hooks

    def training_begun(self, tracker: Any) -> None:
        self.start_training(tracker)

    def first_step(self, tracker: Any) -> None:
        call_controls_users(tracker, "on_first_step")

    def training_succeeded(self, tracker: Any) -> None:
        call_controls_users(tracker, "on_training_succeeded")
