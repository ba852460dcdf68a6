"""`Tracker.internals`: what built-in callbacks and adapters use besides the public API."""

from __future__ import annotations

from typing import Any

from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.windows import Windows
from stepsignal.groups.process_group import SingleProcess
from stepsignal.layers.config import Config
from stepsignal.layers.emergency import EmergencySaves
from stepsignal.layers.health import WeightCheck
from stepsignal.layers.ranks import Ranks
from stepsignal.replay.replay import Replay


class Internals:
    def __init__(self, tracker: Any) -> None:
        self._ranks = Ranks.of(tracker)
        self.callbacks = Dispatcher.of(tracker).callbacks
        self.stopwatch = Windows.of(tracker).stopwatch
        self.config = Config.of(tracker)
        self.replay = Replay.of(tracker)
        self.weight_check = WeightCheck.of(tracker)
        self.interruptions = EmergencySaves.of(tracker)
        #: For built-in callbacks that work together, each kind under its own class.
        self.shared: dict[type, Any] = {}

    @property
    def team(self) -> SingleProcess:
        return self._ranks.processes
