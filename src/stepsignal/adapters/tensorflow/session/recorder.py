"""Turns the runs of one monitored session into a tracker's phase and its rows."""

from __future__ import annotations

from typing import Any, Collection

import numpy as np

from stepsignal.adapters.base import record_steps
from stepsignal.adapters.tensorflow.session.neighbours import Neighbours
from stepsignal.adapters.tensorflow.session.plan import Plan, Planner
from stepsignal.adapters.tensorflow.session.reads import BUFFERS, STEP, WRITTEN, WRITTEN_AT
from stepsignal.core.progress import Warner
from stepsignal.support.errors import attempt, raise_first
from stepsignal.tracker import Tracker


class Recorder:
    """Records one session. This class records predictions, and subclasses the other phases."""

    def __init__(
        self, tracker: Tracker, planner: Planner, neighbours: Neighbours, phase: str
    ) -> None:
        self.neighbours = neighbours
        self.tracker = tracker
        self.planner = planner
        self.training = phase == "train"
        self.session: Any = None
        self.outfeed_prefix = ""
        self._text_names = [
            name for name, source in planner.sources.items() if source.dtype.name == "string"
        ]
        self._phase = phase
        self._running: Plan | None = None  # the plan of the run that is under way
        self._results: Any = None  # that run's results, once it has returned
        self._runs = 0

    def open(self, session: Any) -> None:
        tracker = self.tracker
        # An evaluation may be of another step than training's, so `close` puts these back.
        self._step_outside = tracker.step if tracker.phase and not self.training else None
        self._native_outside = tracker.native if tracker.phase else None
        self._begin(self._attach_session(session))

    def _begin(self, position: dict[str, Any]) -> None:
        self.tracker.begin(self._phase, **position)

    def suspend(self) -> None:
        """Drop the run that was under way when the session was lost, and deliver the rows."""
        self._running = self._results = None
        self.tracker.flush()

    def reopen(self, session: Any) -> None:
        """Continue in the new session after a recovery, which may be at an earlier step."""
        self._move_to(**self._attach_session(session))

    def _attach_session(self, session: Any) -> dict[str, int]:
        """Adopt the session, and return the position of its global step, if that is followed."""
        self.session = self.tracker.native = session
        reads = self.planner.reads.variables
        now = session.run({key: reads[key] for key in (STEP, WRITTEN) if key in reads})
        self._written = int(now.get(WRITTEN, 0))
        if STEP not in now or (self.training and not self.planner.ops.follows_global_step):
            return {}
        return self._position_at(int(now[STEP]))

    def _position_at(self, step: int) -> dict[str, int]:
        return {"step": step}

    def _move_to(self, **position: Any) -> None:
        """Set the tracker's position. Entering the current phase again begins nothing new."""
        self.tracker.begin(str(self.tracker.phase), **position)
        self.tracker.end()

    def before_run(self, caller: Any) -> Any:
        self._record_failed_run()
        if self.tracker.phase != self._phase:
            return None  # the user evaluates in this session, and records that themselves
        plan = self.planner.plan(caller.fetches, caller.feed_dict, self.training)
        self._runs += 1
        if plan.missing and not self.training:
            self._on_missing(plan)
        if plan.request is not None:
            self._begin_step()
        self._running = plan
        return plan.request

    def _begin_step(self) -> None:
        self.tracker.begin_step()

    def _on_missing(self, plan: Plan) -> None:
        self._note_missing(plan.missing)

    def _note_missing(self, names: Collection[str]) -> None:
        if names:
            Warner.of(self.tracker).warn_once(
                f"unseen {sorted(names)}",
                f"{sorted(names)} are not recorded: they need "
                "a feed, an input batch or a train op that the step's own run does not have; "
                "fetch or feed that in the same run, or leave them out",
            )

    def hold(self, results: Any) -> None:
        """Keep the results of a run until `after_run`, which may come only after other hooks."""
        self._results = results or ()

    def after_run(self) -> None:
        plan, results = self._running, self._results
        if results is None:
            return
        self._running = self._results = None
        if plan is None or (plan.request is None and not plan.sets_step):
            return
        values = dict(zip(plan.fetched, results))
        if plan.read_after:
            values.update(self._read_variables())
        for name in self._text_names:
            if name in values:  # a scalar string is fetched as bare bytes
                values[name] = np.array(values[name], object)
        if plan.sets_step:
            self._move_to(**self._position_at(int(values[STEP])))
            return
        planner = self.planner
        if planner.settings:
            planner.take_settings(plan, values)
        if planner.ring is not None:
            self._record_outfeed(values, cut_short=False)
        else:
            self._record_run(plan, values)
        planner.used = None

    def _record_run(self, plan: Plan, values: dict[Any, Any]) -> None:
        values.pop(STEP, None)
        self._record(1, values)

    def _read_variables(self) -> dict[Any, Any]:
        reads = self.planner.reads.variables
        return dict(zip(reads, self.session.run(list(reads.values()))))

    def _steps_done(self, values: dict[Any, Any], otherwise: int) -> int:
        """Take the global step out of ``values``, and return how many steps the run completed.

        Return ``otherwise`` if the global step is not followed.
        """
        step = values.pop(STEP, None)
        if not (self.training and self.planner.ops.follows_global_step):
            return otherwise
        if step < self.tracker.step:  # a checkpoint was restored without the hook seeing it
            self._move_to(**self._position_at(max(0, int(step) - otherwise)))
        return int(step) - self.tracker.step

    def _record(self, count: int, values: dict[str, Any]) -> None:
        record_steps(self.tracker, count, values)

    def _note_record(self) -> None:
        """Note that an outfeed's steps are about to be recorded."""

    def _record_outfeed(self, values: dict[Any, Any], cut_short: bool) -> None:
        ring = self.planner.ring
        assert ring is not None
        first, self._written = self._written, int(values[WRITTEN])
        count = written = self._written - first
        slots = ring.slots(first, count)
        steps = self._steps_done(values, otherwise=written)
        if steps < written and WRITTEN_AT in values:  # leave out the writes of skipped updates
            ring.check_fit(count)
            slots = slots[np.diff([self.tracker.step, *values[WRITTEN_AT][slots]]) > 0]
            written = len(slots)
        # If the loop was cut short, its last step may have done only the write or the increment.
        if abs(steps - written) > cut_short:
            if steps:
                self._record(steps, {})
            raise ValueError(
                f"the outfeed was written {written} times while the global step rose by {steps}; "
                "run its write once in each step, as a dependency of the loop, and after the update"
            )
        if min(steps, written):
            self._note_record()
            buffers = {self.outfeed_prefix + name: values[BUFFERS, name] for name in ring.buffers}
            whole = slots[:-1] if written > steps else slots
            ring.record(self.tracker, buffers, whole, min(steps, written))
        if steps > written:
            self._record(1, {})
        ring.check_fit(count)

    def _record_failed_run(self) -> None:
        """Record the steps that a loop completed before its run raised."""
        if self._results is not None:  # the run returned, but an earlier hook raised
            self.after_run()
        plan, self._running = self._running, None
        if plan is None or plan.request is None:
            return
        self.planner.take_settings(plan, {})  # a later value would be another step's
        if self.planner.ring is not None:
            self._record_outfeed(self._read_variables(), cut_short=True)
        elif self.training and plan.is_step and self.planner.ops.follows_global_step:
            count = self._steps_done(self._read_variables(), otherwise=0)
            if count:
                self._record(count, {})
        self.planner.used = None

    def must_stop(self) -> bool:
        return False

    def close(self, error: BaseException | None) -> None:
        errors: list[BaseException] = []
        attempt(errors, self._record_failed_run)
        if error is None and not errors:
            attempt(errors, self._finish)
        attempt(errors, self.tracker.end, error or next(iter(errors), None))
        self.tracker.native = self._native_outside
        if self._step_outside is not None and self.tracker.phase is not None:
            attempt(errors, lambda: self._move_to(step=self._step_outside or 0))
        raise_first(errors, unless=error)

    def _finish(self) -> None:
        """Do any last work when the session has come to a clean end."""
