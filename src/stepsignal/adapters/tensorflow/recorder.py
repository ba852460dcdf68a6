"""Turns the runs of one monitored session into a tracker's phase, epochs and steps."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from stepsignal.adapters.base import coming_step, record_steps
from stepsignal.adapters.tensorflow.plan import BUFFERS, STEP, WRITTEN, Plan, Planner
from stepsignal.adapters.tensorflow.session_controls import SessionControls
from stepsignal.core.tracker import Tracker
from stepsignal.support.errors import attempt, raise_first


class Recorder:
    def __init__(
        self, tracker: Tracker, planner: Planner, phase: str, steps_per_epoch: int | None = None
    ) -> None:
        self.tracker = tracker
        self.planner = planner
        self.training = phase == "train"
        self.session: Any = None
        self.outfeed_prefix = ""
        self._text_names = [
            name for name, one in planner.sources.items() if one.dtype.name == "string"
        ]
        self._phase = phase
        self._steps_per_epoch = steps_per_epoch if self.training else None
        self._epoch_is_open = False
        self._running: Plan | None = None
        self._losses: list[Any] = []  # of an evaluation
        self._runs = self._records = self._records_finished = 0
        self._unseen_names_warned = False

    def open(self, session: Any) -> None:
        tracker = self.tracker
        # train_and_evaluate evaluates a step before the training hook has heard of it.
        self._step_outside = tracker.step if tracker.phase and not self.training else None
        self._native_outside = tracker.native if tracker.phase else None
        self._controls = SessionControls(session)
        controls = self._controls if self.training else None
        tracker.begin(self._phase, controls=controls, **self._position_of(session))
        if self.training:
            tracker.internals.state.declare_safe_points()

    def suspend(self) -> None:
        """The session is lost, and with it the run that was under way."""
        self._running, self._epoch_is_open = None, False
        self._losses.clear()
        if self.training:
            coming_step(self.tracker).clear()
        self.tracker.flush()

    def reopen(self, session: Any) -> None:
        """Go on in the new session of a recovery, whose step may be an earlier one."""
        self._controls.session = session
        self._move_to(**self._position_of(session))

    def _position_of(self, session: Any) -> dict[str, int]:
        self.session = self.tracker.native = session
        reads = self.planner.reads
        now = session.run({key: reads[key] for key in (STEP, WRITTEN) if key in reads})
        self._written = int(now.get(WRITTEN, 0))
        if STEP not in now or (self.training and not self.planner.follows_global_step):
            return {}
        return self._position_at(int(now[STEP]))

    def _position_at(self, step: int) -> dict[str, int]:
        per_epoch = self._steps_per_epoch
        return {"step": step} if per_epoch is None else {"step": step, "epoch": step // per_epoch}

    def _move_to(self, **position: Any) -> None:
        self.tracker.begin(str(self.tracker.phase), **position)
        self.tracker.end()

    def before_run(self, fetches: Any, feed_dict: Any) -> Any:
        self._settle_failed_run()
        if self.tracker.phase != self._phase:
            return None  # the user evaluates in this session, and records that themselves
        plan = self.planner.plan(fetches, feed_dict, self.training)
        self._runs += 1
        if plan.request is not None:
            self.finish_step()
            if self._steps_per_epoch and not self._epoch_is_open:
                self._epoch_is_open = True
                self.tracker.begin_epoch()
            self.tracker.begin_step()
        self._running = plan
        return plan.request

    def after_run(self, results: Any) -> None:
        plan, self._running = self._running, None
        if plan is None or (plan.request is None and not plan.sets_step):
            return
        values = dict(zip(plan.fetched, results or ()))
        if plan.read_after:
            values.update(self._read_variables())
        for name in self._text_names:
            if name in values:  # a scalar string is fetched as bare bytes
                values[name] = np.asarray(values[name], object)
        if plan.sets_step:
            self._move_to(**self._position_at(int(values[STEP])))
        elif self.planner.ring is not None:
            self._record_outfeed(values, cut_short=False)
        elif self.training:
            self._record_step(plan, values)
        else:
            values.pop(STEP, None)
            self._record(1, values)
            if self._phase == "eval" and "loss" in values:
                self._losses.append(np.mean(values["loss"], dtype=np.float64))

    def _read_variables(self) -> dict[Any, Any]:
        reads = self.planner.reads
        return dict(zip(reads, self.session.run(list(reads.values()))))

    def _steps_done(self, values: dict[Any, Any], otherwise: int) -> int:
        step = values.pop(STEP, None)
        if not (self.training and self.planner.follows_global_step):
            return otherwise
        if step < self.tracker.step:  # restored behind our back
            self._move_to(**self._position_at(max(0, int(step) - otherwise)))
        return int(step) - self.tracker.step

    def _record_step(self, plan: Plan, values: dict[Any, Any]) -> None:
        count = self._steps_done(values, otherwise=1) if plan.is_step else 0
        step = coming_step(self.tracker)
        if "loss" in values and (step.has_loss or not count):
            step.offer_loss(values.pop("loss"))
        if not count:
            return
        unseen = self.planner.sources.keys() - values.keys() - {"loss" if step.has_loss else ""}
        if unseen and not self._unseen_names_warned:
            self._unseen_names_warned = True
            warnings.warn(
                f"{sorted(unseen)} are not recorded: they need "
                "a feed, an input batch or a train op that the step's own run does not have",
                stacklevel=2,
            )
        self._record(count, values)

    def _record(self, count: int, values: dict[str, Any]) -> None:
        self._records += 1
        record_steps(self.tracker, count, values)

    def _record_outfeed(self, values: dict[Any, Any], cut_short: bool) -> None:
        ring = self.planner.ring
        assert ring is not None
        first, self._written = self._written, int(values[WRITTEN])
        written = self._written - first
        steps = self._steps_done(values, otherwise=written)
        # In a loop that was cut short, the last step may have done only one of the two.
        if abs(steps - written) > cut_short:
            if steps:
                self._record(steps, {})
            raise ValueError(
                f"the outfeed was written {written} times while the global step rose by {steps}; "
                "run its write once in each step, as a dependency of the loop"
            )
        if min(steps, written):
            self._records += 1
            buffers = {self.outfeed_prefix + name: values[BUFFERS, name] for name in ring.buffers}
            ring.record(self.tracker, buffers, first, min(steps, written))
        if steps > written:
            self._record(1, {})
        ring.check_fit(written)

    def _settle_failed_run(self) -> None:
        """Record the steps that a loop completed before its run raised."""
        plan, self._running = self._running, None
        if plan is None or plan.request is None:
            return
        if self.planner.ring is not None:
            self._record_outfeed(self._read_variables(), cut_short=True)
        elif self.training and plan.is_step and self.planner.follows_global_step:
            count = self._steps_done(self._read_variables(), otherwise=0)
            if count:
                self._record(count, {})

    def finish_step(self) -> None:
        """Called as late as possible, so that other hooks and the loop's validation come first."""
        if not self.training:
            return
        self._end_epochs()
        if self._records_finished != self._records:
            self._records_finished = self._records
            self.tracker.safe_point()

    def _end_epochs(self) -> None:
        tracker, per_epoch = self.tracker, self._steps_per_epoch
        while per_epoch and tracker.phase == "train" and tracker.step // per_epoch > tracker.epoch:
            if not self._epoch_is_open:  # one loop has run through several
                tracker.begin_epoch()
            self._epoch_is_open = False
            tracker.end_epoch()

    def close(self, error: BaseException | None) -> None:
        errors: list[BaseException] = []
        attempt(errors, self._settle_failed_run)
        if error is None and not errors:
            attempt(errors, self._finish)
        attempt(errors, self.tracker.end, error or next(iter(errors), None))
        self.tracker.native, self._controls.session = self._native_outside, None
        if self._step_outside is not None and self.tracker.phase is not None:
            attempt(errors, lambda: self._move_to(step=self._step_outside or 0))
        raise_first(errors, unless=error)

    def _finish(self) -> None:
        self.finish_step()
        if self._phase == "eval" and self._losses:
            self.tracker.report({"eval/loss": np.mean(self._losses)})
        if self.training and self._runs > 1 and not self._records:
            warnings.warn(
                f"none of {self._runs} runs was a training step; if they were not meant to be, "
                "pass phase='eval' or phase='predict'",
                stacklevel=2,
            )
