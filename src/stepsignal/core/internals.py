"""`Tracker.internals`: what built-in callbacks and adapters use besides the public API."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from stepsignal.core.health import WeightCheck
from stepsignal.core.interruptions import Interruptions
from stepsignal.core.saved import Config
from stepsignal.core.state import RunState
from stepsignal.groups.team import Alone
from stepsignal.replay.replay import Replay
from stepsignal.rows.queue import Report
from stepsignal.rows.timing import Stopwatch


class Internals:
    """Built-in code reads the state, and changes it only through the state's own methods."""

    def __init__(
        self,
        state: RunState,
        last_values: Callable[[], dict[str, Any] | None],
        follow_weights: Callable[[Any], None],
        for_branch: Callable[[Any, str], dict[str, Any]],
        report_late: Callable[[Any, dict[str, Any]], None],
        deliver_report: Callable[[Any, Report], None],
        stopwatch: Stopwatch | None,
        config: Config,
        interruptions: Interruptions,
    ) -> None:
        self.state, self.stopwatch, self.config = state, stopwatch, config
        self.interruptions = interruptions
        #: Given the tracker, a report that not all ranks need make. It waits for an exchange.
        self.report_late = report_late
        #: Given the tracker, it delivers a report whose names and role are already settled.
        self.deliver_report = deliver_report
        #: Those of the newest row, unless its window has closed.
        self.last_values = last_values
        #: Given a snapshot's tracker state, tells the triggers that the model is that one again.
        self.follow_weights = follow_weights
        #: Given another run's tracker state and this run's id, returns the state to begin with.
        self.for_branch = for_branch
        #: A rollback that waits for its safe point, and must not come after another action.
        self.before_action: Callable[[Any], None] | None = None
        #: The tracker's, for an adapter that must know what it runs beside.
        self.callbacks: Sequence[object] = ()
        self.team = Alone()
        self.replay = Replay()
        self.weight_check = WeightCheck()
        #: For built-in callbacks that work together, each kind under its own class.
        self.shared: dict[type, Any] = {}
        #: An adapter's, if its framework's object must be brought up to date before it is shown.
        self.before_native: Callable[[], object] | None = None
        #: An adapter's: true while the user's step code runs for something that is no step.
        self.ignores_additions: Callable[[], object] | None = None
        #: An adapter's: given the tracker and a report, it returns the one to deliver.
        self.before_report: Callable[[Any, Report], Report] | None = None

    def leave_group(self) -> None:
        team, self.team = self.team, Alone(self.team.rank)
        team.leave()
