"""The generators behind `Tracker.steps` and `Tracker.epochs`."""

from __future__ import annotations

import warnings
from typing import Any, Iterable, Iterator, TypeVar

from stepsignal.core.layer import Layer
from stepsignal.core.phases import Phases
from stepsignal.core.progress import Phase, Progress, Warner
from stepsignal.layers.data import DataPosition
from stepsignal.layers.drivers import Drivers, SafePointCalls, Steps
from stepsignal.layers.emergency import EmergencySaves
from stepsignal.layers.epochs import EpochPlan
from stepsignal.layers.passes import PassOpener
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.repeats import Repeats
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.safe_points import SafePoints
from stepsignal.layers.signals import Signals
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.replay.replay import Skipping
from stepsignal.rows.timing import Stopwatch
from stepsignal.support import checks
from stepsignal.support.attention import ATTENTION
from stepsignal.support.lines import log_resume

Item = TypeVar("Item")

#: The kind of the warnings that a loop trains without steps, of which one is enough.
NO_STEPS = "no steps"


class Loops(Layer):
    def __init__(
        self,
        progress: Progress,
        stopwatch: Stopwatch | None,
        resumes: Resumes,
        drivers: Drivers,
        data: DataPosition,
        epochs: EpochPlan,
        repeats: Repeats,
        signals: Signals,
        ranks: Ranks,
        emergency: EmergencySaves,
        safe_points: SafePoints,
        passes: PassOpener,
    ) -> None:
        self._progress = progress
        self._stopwatch = stopwatch
        self._resumes = resumes
        self._drivers = drivers
        self._data = data
        self._epochs = epochs
        self._repeats = repeats
        self._signals = signals
        self._ranks = ranks
        self._emergency = emergency
        self._safe_points = safe_points
        self._passes = passes

    def training_steps(
        self, tracker: Any, data: Iterable[Item], skipping: Skipping | None
    ) -> Iterator[Item]:
        items = self._passes.open(tracker, data, skipping)
        if items is None:
            return
        progress, cursor, drivers = self._progress, self._data.cursor, self._drivers
        safe_points = self._safe_points
        if self._stopwatch is not None:
            self._stopwatch.skip_idle_time(progress.training.recorded)
            items = self._stopwatch.timing_data(items)
        SHUTDOWN.listen()  # a loader may have installed a handler of its own
        drivers.note_idle()
        try:
            for number, item in enumerate(items, cursor.batch + 1):
                if ATTENTION.is_requested:
                    self._signals.wait_for_other_thread()
                cursor.take_item(number)
                if Steps not in drivers.stack:  # a loop inside the body may have taken it off
                    drivers.enter_steps()
                tracker.begin_step()
                yield item  # the loop's body runs here
                drivers.note_idle()
                if cursor.finish_item(number):  # the body has recorded a step
                    try:
                        safe_points.reach(tracker)
                    except Exception as error:
                        self._emergency.log_if_signal_kills(error)
                        raise
                if progress.must_end:
                    return
            cursor.finish_pass()
            if not progress.training.in_epoch:
                self._passes.before_epoch(tracker)  # without epochs, each pass stands for one
        except Exception:  # of the data or of a safe point, and never of the loop's body
            self._emergency.after_error_between_steps(tracker)
            raise
        finally:
            drivers.leave_steps()

    def evaluation_steps(self, tracker: Any, phase: Phase, data: Iterable[Item]) -> Iterator[Item]:
        cursor = self._data.cursor_of(phase)
        cursor.begin_pass(0, checks.length_or_none(data))
        items = iter(data)
        SHUTDOWN.listen()
        for number, item in enumerate(items, 1):
            if ATTENTION.is_requested:
                self._signals.wait_for_other_thread()
            cursor.take_item(number)
            tracker.begin_step()
            yield item
            cursor.finish_item(number)
            phase.step_began_at = None  # only training has micro-batches
        cursor.finish_pass()

    def training_epochs(self, tracker: Any, n: int) -> Iterator[int]:
        progress, plan, training = self._progress, self._epochs, self._progress.training
        if training.in_epoch and self._data.cursor.last_item_drawn:
            tracker.end_epoch()  # an earlier loop was left by `break`
        plan.plan(n)
        # A resumed epoch runs the rest of its body, even if no step is left to take.
        resumes_body = plan.body_is_unfinished and not training.in_epoch
        has_none_left = progress.epoch >= n or (progress.reached_total and not resumes_body)
        if has_none_left and not self._resumes.has_resumed:  # a `Resume` says so itself
            warnings.warn(
                f"no epochs are left: epochs({n}) counts in all, and the tracker is at epoch "
                f"{progress.epoch}, step {progress.step}, with total_steps={progress.total_steps}",
                stacklevel=2,
            )
        phases = Phases.of(tracker)
        try:
            while progress.epoch < n and (resumes_body or not progress.must_end):
                resumes_body = False
                plan.enter_body()
                self._passes.before_epoch(tracker)
                tracker.begin_epoch()
                yield progress.epoch  # the loop's body runs here
                if plan.is_cut_short:
                    plan.abandon_body()
                    self._repeats.forget_replayable()
                    return
                self.warn_if_nothing_is_recorded(tracker)
                phases.end_epoch(tracker, phases.require("end_epoch"))
                self._safe_points.reach(tracker)
        finally:
            self._drivers.leave_epochs()

    def evaluation_epochs(self, tracker: Any, n: int) -> Iterator[int]:
        for number in range(n):
            tracker.begin_epoch()
            yield number
            tracker.end_epoch()

    # Mistakes of a loop

    def warn_if_nothing_is_recorded(self, tracker: Any) -> None:
        """Warn if `Tracker.steps` has yielded items, and the loop has never called `record`."""
        training = self._progress.training
        has_had_items = self._data.passes_begun > 0 and not training.awaits_first_step
        # A resumed run may have had only micro-batches left.
        has_excuse = self._resumes.loaded_step is not None or self._progress.stop_reason is not None
        if has_had_items and not training.recorded and not has_excuse:
            Warner.of(tracker).warn_once(
                NO_STEPS,
                "the loop has gone through tracker.steps, but no step is recorded; call "
                "tracker.record(...) in it, or give TrackerHook the optimizer that the loop steps",
            )

    def _warn_if_work_is_repeated(self) -> None:
        """Warn a resumed loop that does not use `Tracker.steps`, which alone can skip items."""
        items, loaded_step = self._data.resume_point.items, self._resumes.loaded_step
        if items and self._epochs.planned:
            warnings.warn(
                f"this epoch had trained on {items} items before the resume, and now "
                "starts again; loop over tracker.steps(data)",
                stacklevel=6,
            )
        is_plain_loop = self._epochs.planned is None and self._drivers.records_are_safe
        if is_plain_loop and loaded_step and self._ranks.rank == 0:
            log_resume(
                f"this run has already taken {loaded_step} steps, and its loop repeats them "
                "unless it goes on from tracker.step, or loops over tracker.steps(data)"
            )

    # Hooks

    def first_step(self, tracker: Any) -> None:
        training = self._progress.training
        if self._data.cursor.is_iterated or self._progress.is_closing:
            return
        is_moved_by_adapter = training.is_in_step and self._drivers.has(SafePointCalls)
        if self._resumes.has_resumed and not is_moved_by_adapter:
            self._warn_if_work_is_repeated()
        if self._stopwatch is not None:
            self._stopwatch.skip_idle_time(training.recorded)

    def training_finishing(self, tracker: Any) -> None:
        self.warn_if_nothing_is_recorded(tracker)
