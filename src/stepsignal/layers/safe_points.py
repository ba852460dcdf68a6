"""Safe points: the moments at which a run may be saved.

The idea
--------

A snapshot cannot hold the line of the script that is running. A restarted script begins at its top,
loads the snapshot, and enters its loop again, which the tracker moves on to the saved step, epoch
and item. So a resume always lands at the *top of the loop's body*. Take this loop::

    for batch in tracker.steps(loader):
        loss = train_on(batch)
        tracker.record(loss=loss)     # (1) the step is counted, and step triggers fire
        scheduler.step()
        if tracker.step % 100 == 0:
            validate()
                                      # (2) the end of the body

A snapshot of step 100 that was taken at (1) would resume with step 101, so the scheduler would miss
a step and the validation would never run. At (2) nothing is left in hand, and a restarted script
would do exactly what this one is about to do. Such a moment is a *safe point*.

Triggers and signals come when they like. So whatever needs a safe point does not act at once: it
asks to be called at the next one, as a `Snapshot` does through `Tracker.at_safe_point`.

Where they are
--------------

That depends on what drives the loop, which drivers.py keeps track of:

- `Tracker.steps` has one at the end of its body, each time that has recorded a step.
- `Tracker.epochs` has one at the end of its body, after ``on_epoch_end``.
- A ``while`` loop, or the adapter of a trainer, has one at each call of `Tracker.safe_point`.
- A loop with none of these has nothing better than the end of `record`, so that is used.

All of a clean end of training is a safe point too. Nothing inside a callback or an evaluation is.

What happens at one
-------------------

Every driver calls `SafePoints.reach`. Nearly always there is nothing to do. Otherwise:

1. The work that has waited is done, by the priority of the callbacks that asked (waiting.py).
2. If a signal waits or a sink has failed, the run is saved as at its end. Then the signal takes
   effect, or the sink's error is raised (emergency.py).

Two exceptions
--------------

A snapshot that a report fires, as for a validation's *score*, cannot wait: it must hold the weights
that were scored. It is taken at once, and notes what a resume has to make up for. Those are the
calls that were still due (unfinished.py), and the reports that will come again (repeats.py).

And in the first step of a ``while`` loop, a `record` cannot know whether `Tracker.safe_point` will
follow it. So it is taken as an *uncertain* safe point. A save is made there, and is made again if
the call does follow. A signal cannot be taken back, so it waits for the next one.
"""

from __future__ import annotations

from typing import Any, Callable

from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layer, Opener
from stepsignal.core.progress import Phase, Progress, Warner
from stepsignal.layers.cursor import Cursor
from stepsignal.layers.drivers import Drivers, SafePointCalls, Steps
from stepsignal.layers.emergency import EmergencySaves
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.protocols import call_controls_users
from stepsignal.layers.repeats import Repeats
from stepsignal.layers.waiting import WaitingWork
from stepsignal.rows.schedule import Schedule
from stepsignal.rows.timing import Stopwatch
from stepsignal.support.attention import ATTENTION


class SafePoints(Layer):
    def __init__(
        self,
        progress: Progress,
        dispatcher: Dispatcher,
        schedule: Schedule,
        stopwatch: Stopwatch | None,
        interruptions: Interruptions,
        drivers: Drivers,
        cursor: Cursor,
        repeats: Repeats,
        waiting: WaitingWork,
        emergency: EmergencySaves,
    ) -> None:
        self._progress = progress
        self._dispatcher = dispatcher
        self._schedule = schedule
        self._stopwatch = stopwatch
        self._interruptions = interruptions
        self._drivers = drivers
        self._cursor = cursor
        self._repeats = repeats
        self._waiting = waiting
        self._emergency = emergency
        #: ``training.recorded`` at the last save that was made at the end of a `record`.
        self._saved_in_record_at: int | None = None

    def reach(self, tracker: Any, is_certain: bool = True) -> None:
        """Do what has waited for a safe point, unless this is in a callback or an evaluation."""
        progress, dispatcher = self._progress, self._dispatcher
        if dispatcher.running or progress.current is not progress.training:
            return
        self._repeats.note_safe_point()
        if self._waiting.calls or ATTENTION.is_requested or dispatcher.policy.held:
            self._waiting.run(tracker)
            if is_certain:
                self._emergency.save_if_needed(tracker)
            else:
                self._emergency.put_off()
        if self._stopwatch is not None:
            self._stopwatch.skip_idle_time(progress.training.recorded)

    def declare(self, tracker: Any) -> None:
        """Carry out a call of `Tracker.safe_point` in training."""
        if not (SafePointCalls in self._drivers.stack or self._dispatcher.running):
            is_saved_too_early = self._is_saved_in_record
            self._drivers.declare_safe_points()
            if is_saved_too_early:
                call_controls_users(tracker, "on_late_safe_point")
        self.reach(tracker)

    def wait_for_next(self, tracker: Any, work: Callable[[], object]) -> None:
        """Call a function at the next safe point, or at once outside training."""
        if not self._progress.is_training:
            work()
            return
        self._waiting.add(work)
        self._schedule.slow_path_at_next_step()
        if self._progress.is_ending_cleanly:
            self._waiting.run(tracker)

    @property
    def is_one_coming(self) -> bool:
        """Whether a safe point will come before the next step, or a signal is ending training."""
        is_between_passes = self._cursor.phase.in_epoch and self._cursor.is_iterated
        if self._drivers.expects_safe_point_calls or self._drivers.has(Steps) or is_between_passes:
            return True
        return self._interruptions.signal is not None

    # A save at the end of `record` may prove too early

    def note_save(self) -> None:
        """Note that a snapshot is being saved at this safe point."""
        if self._drivers.records_are_safe and not self._progress.is_ending_cleanly:
            self._saved_in_record_at = self._progress.training.recorded

    @property
    def _is_saved_in_record(self) -> bool:
        is_this_step = self._saved_in_record_at == self._progress.training.recorded
        return is_this_step and self._drivers.records_are_safe

    def warn_if_report_is_unsaved(self, tracker: Any) -> None:
        """Warn if the loop has just reported for a step whose snapshot will not be made again."""
        is_first_step = self._progress.steps_of_this_training == 1
        if self._is_saved_in_record and not (is_first_step or self._dispatcher.running):
            Warner.of(tracker).warn_once(
                "saved early",
                f"step {tracker.step} was saved before this report, which a resumed run would lose"
                "; call tracker.safe_point() once in each pass of the loop, or use tracker.steps",
                stacklevel=3,
            )

    # Hooks

    def phase_entered(self, tracker: Any, phase: Phase, opener: Opener) -> None:
        if phase.trains:
            self._saved_in_record_at = None

    def after_step_end(self, tracker: Any, phase: Phase, steps: int) -> None:
        """Take the end of this `record` as a safe point, if the loop has no better one."""
        waiting, policy = self._waiting, self._dispatcher.policy
        if not (waiting.calls or ATTENTION.is_requested or policy.held):
            return
        if not self._progress.is_training:
            self._emergency.save_if_needed(tracker)  # without training, any moment will do
        elif self._drivers.records_are_safe:
            is_first_record = self._progress.steps_of_this_training == steps
            self.reach(tracker, is_certain=not is_first_record)
        if waiting.calls or policy.held:
            self._schedule.slow_path_at_next_step()
