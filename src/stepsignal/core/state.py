"""Where a run stands. Every change to that is a method of `RunState`, bar the count in `record`.

Phases nest. Training goes through epochs, an epoch through passes over the data, and a pass through
items, of which one or more make a step. A restarted script finds its way back from three numbers:
the step, the epoch, and the items done in this pass. At a *safe point* they tell the whole story.
Between two, the loop has work in hand that a restart would skip or repeat, so nothing is saved
there, except for a score.

This file decides and remembers. It calls nobody: tracker.py does that.
"""

from __future__ import annotations

import math
import warnings
from contextlib import contextmanager
from typing import Any, Iterator

from stepsignal.core.validations import Validations
from stepsignal.process.identity import new_run_id
from stepsignal.rows.additions import Additions
from stepsignal.rows.rules import Rules
from stepsignal.support.stops import DIVERGED, FAILED, FINISHED, INTERRUPTED, Outcome, Stop

#: In an epoch that offers no safe point for so many steps, each further `record` is taken as one.
LONG_EPOCH_STEPS = 100
#: The kind of the warnings that a loop trains without steps, of which one is enough.
NO_STEPS = "no steps"


class Phase:
    """One open phase. A step changes ``recorded`` alone; whatever moves with it is derived."""

    def __init__(self, name: str, added: Additions) -> None:
        self.name = name
        self.added = added
        self.trains = int(name == "train")  # what a record adds to the step
        #: Whether its reports are named as a test's, and whether triggers may read them.
        self.is_test, self.steers = name == "test", name != "test"
        self.recorded = 0  # steps or batches; it only grows
        self.step_begun_at: int | None = None
        self.in_epoch = False
        self.planned_epochs: int | None = None
        self.pass_size: int | None = None
        self.pass_start = (0, 0)  # `batch` and `recorded` when this pass began
        self.resume_at = 0  # what `skip_done` passes over; only one pass may use it
        self.iterated = False  # whether `Tracker.steps` drives this pass
        self.last_item_drawn = False
        self.mark = (0, 0, False)  # items done, `recorded` then, and whether one is in hand

    @property
    def batch(self) -> int:
        done, recorded_then, holding_item = self.mark
        since = self.recorded - recorded_then
        return done + (min(since, 1) if holding_item else since)


class RunState:
    def __init__(self, step: int, total_steps: int | None, rules: Rules) -> None:
        self.rules = rules
        self._run_id: str | None = None
        #: Whether it has resumed from a state without an id, so that such snapshots are its own.
        self.inherits = False
        #: The snapshot of another run that this one began from, in this process.
        self.parent: dict[str, Any] | None = None
        self.ranks = 1
        self.validations = Validations()
        self._loaded_shape: tuple[int | None, int] | None = None  # the pass's size, and the ranks
        self._earlier_passes = 0  # in this epoch, before the one that `batch` counts in
        self._passes_to_skip = 0
        #: The passes over the data that were finished outside any epoch, before the current one.
        self.bare_passes = 0
        self.step = self.start_step = step
        self.epoch = 0
        #: How many times this tracker has begun to train. A script in stages does so for each.
        self.stage = 0
        #: What a restart needs to know of earlier stages, as JSON-safe values. It is saved.
        self.stages: dict[str, Any] = {}
        self.total_steps = total_steps
        self.current: Phase | None = None
        # It outlives a run, because a closed tracker counts on.
        self.training = self._new_phase("train")
        #: For each `begin` still to be ended: its phase, and `_declared` as it was before.
        self._begun: list[tuple[Phase, bool]] = []
        #: The step of the last state that was loaded.
        self.loaded_step: int | None = None
        self._resumed_at: int | None = None
        self._loaded_declares = False  # whether the loop that saved it had declared safe points
        self._epoch_is_unfinished = False  # the loop had yet to reach the end of its body
        self._expected_repeats: list[list[str]] = []
        self._loose_since: float | None = None
        self._loose_reports: list[list[str]] = []
        self._warned: set[str] = set()
        #: Whether the triggers that fire before a new run's first step have had their turn.
        self._has_started = False
        self.open_run()
        self._reset_training()

    # Runs and phases

    @property
    def run_id(self) -> str:
        self._run_id = self._run_id or new_run_id()  # not earlier: a copy is another run
        return self._run_id

    def join(self, ranks: int) -> None:
        self.ranks = ranks

    def take_run_id(self, run_id: str) -> None:
        self._run_id = run_id

    def open_run(self) -> None:
        self.stop_reason: str | None = None
        self.final_stop: Stop | None = None
        #: The signal that the run is being saved or closed for, just now.
        self.interrupted_by: str | None = None
        #: Whether that signal goes on to a handler, after which the script may train on.
        self.may_train_on = False
        self.is_mid_step = self._is_saving_unscheduled = False
        #: The last signal that went on to a handler, and ``training.recorded`` at that time.
        self._last_signal: tuple[str, int] | None = None
        #: Whether an action has refused to begin, so that the run must leave nothing on disk.
        self.is_refused = False
        #: Whether a value that is not finite has stopped this run.
        self.diverged = False
        #: Whether a row has fired a `Rollback`, which has not put the model back since.
        self.has_spiked = False
        self.rolled_back_at: int | None = None
        #: The snapshot templates that a restarted script will read.
        self.resume_paths: set[str] = set()

    def _reset_training(self) -> None:
        #: True until training takes its first step.
        self.is_fresh = True
        #: True during training's clean end, all of which is a safe point.
        self.is_ending = False
        #: True during any end of training, clean or not.
        self.is_closing = False
        self._began_at = self._safe_at = self.training.recorded
        self._passes = 0
        self._declared = self._in_steps = False
        self._bare_epoch_from = -math.inf
        self._resting_at: int | None = None
        self._batch_of_last_step = 0
        self._saved_at_record: int | None = None
        #: Whether the state that was resumed is of a training whose end has been carried out.
        self._had_ended = False
        #: Whether the script passes through a stage that comes before the resumed snapshot's.
        self._is_earlier_stage = False
        #: Whether this training has come to a clean end, and its `AtEnd` callbacks have all run.
        self.has_ended = False
        self._forget_loose_rows()

    @property
    def depth(self) -> int:
        return len(self._begun)

    @property
    def is_training(self) -> bool:
        """Also during an evaluation inside it."""
        return any(phase.trains for phase, _ in self._begun)

    @property
    def is_reentered(self) -> bool:
        """Whether the current phase was begun inside itself, so that an `end` ends nothing."""
        return self.depth > 1 and self._begun[-2][0] is self.current

    def _new_phase(self, name: str) -> Phase:
        return Phase(name, Additions(self.rules, self.warn_once))

    def enter(self, name: str) -> Phase:
        phase = self.current
        if phase is None or phase.name != name:
            phase = self.training if name == "train" else self._new_phase(name)
            self._start_pass(phase, self._next_batch(phase))
            phase.in_epoch, phase.step_begun_at, phase.planned_epochs = False, None, None
            if self.current is not None and self.current.is_test and not phase.trains:
                phase.is_test, phase.steers = True, False
            if not (phase.trains or self.is_training):
                phase.steers &= not self.follows_validated_training
            self._resting_at = None
            if phase.trains:
                self._passes_to_skip = self._earlier_passes
                self.stage += 1
                self._reset_training()
        self._begun.append((phase, self._declared))
        self.current = phase
        return phase

    def note_own_training(self, is_of_trainer: bool) -> None:
        """Note that the phase just entered begins a training, and does not only set its step."""
        self.validations.begin_training(self.depth, self.training.recorded, is_of_trainer)

    @property
    def follows_validated_training(self) -> bool:
        """Whether a training that had a validation of its own has ended, with no step since."""
        return self.validations.follows_validated_training(self.training.recorded)

    def mute_phase(self, is_test: bool) -> None:
        """Keep the reports of this evaluation from the triggers, and perhaps name them a test's."""
        if self.current is not None and not self.current.trains:
            self.current.steers = False
            self.current.is_test |= is_test

    @property
    def is_passing_through(self) -> bool:
        """Whether a resumed script is on its way to the stage that saved the snapshot."""
        return self._is_earlier_stage and self.repeats_its_end

    def begin_ending(self) -> None:
        self.is_ending = True
        if self.interrupted_by is None:
            self._epoch_is_unfinished = False

    @property
    def repeats_its_end(self) -> bool:
        """Whether a training that had ended was resumed, and has taken no step since."""
        return self._had_ended and not self.steps_of_this_training

    def note_end(self) -> None:
        self.has_ended = self.interrupted_by is None
        if self.has_ended and self.final_stop is not None:
            self.stages[f"stop {self.stage}"] = list(self.final_stop)

    def note_refusal(self) -> None:
        self.is_refused = self.steps_of_this_training == 0

    def note_parent(self, parent: dict[str, Any]) -> None:
        self.parent = parent

    def begin_closing(self, error: BaseException | None) -> None:
        """Training ends. An error right after a signal's handler ran is that signal's doing."""
        signal, recorded_then = self._last_signal or (None, 0)
        self.is_closing = True
        if error is not None and signal is not None and recorded_then == self.training.recorded:
            self.interrupt(signal)

    def leave(self) -> None:
        self.validations.leave_phase(self.depth, self.training.recorded)
        phase, declared = self._begun.pop()
        self.current = self._begun[-1][0] if self._begun else None
        if phase.trains:
            self._declared, self.is_ending = declared, False  # an adapter's word goes with it
            if not self.is_training:
                phase.added.clear()

    # The position and the stop

    def move(self, step: int, epoch: int) -> None:
        if epoch != self.epoch:
            self._start_epoch(self.training)
        self.step, self.epoch, self._resumed_at = step, epoch, None
        self._epoch_is_unfinished, self._expected_repeats = False, []

    def load(self, saved: dict[str, Any]) -> None:
        """After the `move` to a saved step and epoch."""
        self._run_id = saved["run_id"] or self._run_id
        self.inherits = bool(saved["inherits"] or not saved["run_id"])
        self._loaded_shape = (saved["pass_size"], saved["ranks"] or 0) if saved["batch"] else None
        self._start_pass(self.training, saved["batch"])
        self._earlier_passes = self._passes_to_skip = saved["earlier_passes"] or 0
        self.loaded_step, self.bare_passes = self.step, saved["bare_passes"] or 0
        self.stages = dict(saved["stages"] or {})
        self._loaded_declares = bool(saved["declares_safe_points"])
        self.training.added.load(saved["added"])
        self.validations.load(saved["validated_in"])
        self._epoch_is_unfinished, self._expected_repeats = saved["in_epoch"], [*saved["repeats"]]
        self._forget_loose_rows()

    def position(self, is_for_score: bool) -> dict[str, Any]:
        """What `move` and `load` take back."""
        training, repeats = self.training, self._loose_reports if self.replays_from else []
        # After a script's only pass, a restart has nothing left to do; between passes it has.
        may_be_last = (self.is_ending or is_for_score) and self._passes == 1
        batch = training.batch if may_be_last else self._next_batch(training)
        shape = self._loaded_shape or (training.pass_size, self.ranks)
        return {
            "step": self.step,
            "epoch": self.epoch,
            "batch": batch,
            "earlier_passes": self._earlier_passes,
            "run_id": self.run_id,
            "inherits": self.inherits,
            **dict(zip(("pass_size", "ranks"), shape if batch else (None, None))),
            "bare_passes": self.bare_passes + self._finished_bare_pass(batch),
            "stages": dict(self.stages) or None,
            "declares_safe_points": self._calls_safe_point,
            "validated_in": self.validations.save(training.recorded),
            "in_epoch": self._epoch_is_unfinished,
            "repeats": [*repeats, *self._expected_repeats],
            # A step that has begun is trained again from its start.
            "added": {} if training.step_begun_at == training.recorded else training.added.save(),
        }

    def note_resume(
        self, stop: Stop | None = None, had_ended: bool = False, is_earlier_stage: bool = False
    ) -> None:
        self._resumed_at, self._had_ended = self.training.recorded, had_ended or is_earlier_stage
        self._is_earlier_stage = is_earlier_stage
        if stop is not None:
            self.stop(stop)

    def note_resume_path(self, template: str) -> None:
        self.resume_paths.add(template)

    @property
    def is_just_resumed(self) -> bool:
        """From a `Resume` until the next step: the framework has yet to follow."""
        return self._resumed_at == self.training.recorded

    @property
    def has_resumed(self) -> bool:
        """Whether a `Resume` has placed this training."""
        return self._resumed_at == self._began_at

    def count(self, phase: Phase, n: int) -> None:
        self.step += n * phase.trains
        phase.recorded += n

    def assign(self, **fields: Any) -> None:
        """For a user who sets one of the tracker's attributes."""
        for name, value in fields.items():
            setattr(self, name, value)

    def stop(self, stop: Stop) -> None:
        """The first reason stays, and so does the first final stop."""
        if self.stop_reason is None:
            self.stop_reason = stop.reason
        if stop.is_final and self.final_stop is None:
            self.final_stop = stop

    def note_divergence(self) -> None:
        self.diverged = True

    def note_spike(self) -> None:
        self.has_spiked = True

    def note_rollback(self) -> None:
        self.has_spiked, self.rolled_back_at = False, self.step

    def is_undone(self, phase: str, step: int) -> bool:
        """Whether a row is of training that a rollback has taken back, or is about to."""
        is_before = self.rolled_back_at is not None and step <= self.rolled_back_at
        return self.has_spiked or (is_before and phase == "train")

    def take_start(self) -> bool:
        """True once, for a run that neither goes on from a saved state nor has taken a step."""
        is_start = not (self._has_started or self.step) and self.loaded_step is None
        self._has_started = True
        return is_start

    def interrupt(self, cause: str, may_train_on: bool = False) -> None:
        self.interrupted_by, self.may_train_on = cause, may_train_on

    def end_interruption(self) -> None:
        """The signal now goes on to its handler, and the run stays open."""
        if self.interrupted_by is not None:
            self._last_signal = self.interrupted_by, self.training.recorded
        self.interrupted_by, self.may_train_on = None, False

    @contextmanager
    def in_mid_step(self, cause: str) -> Iterator[None]:
        """Rows are delivered from outside the loop, so nothing may be saved or steered."""
        self.interrupt(cause)
        self.is_mid_step = True
        try:
            yield
        finally:
            self.is_mid_step = False
            if self.current is not None:
                self.end_interruption()

    @contextmanager
    def unscheduled_save(self) -> Iterator[None]:
        """Mark a save that no trigger asked for, as after a sink's failure."""
        self._is_saving_unscheduled = True
        try:
            yield
        finally:
            self._is_saving_unscheduled = False

    @property
    def delivers_early(self) -> bool:
        """Whether rows arrive before their time, so that what they fire must wait until then."""
        return self.is_paused or self.is_mid_step or self._is_saving_unscheduled

    @property
    def is_paused(self) -> bool:
        """Whether a signal interrupts a training that goes on, here or after a restart."""
        return self.interrupted_by is not None and (self.may_train_on or bool(self.resume_paths))

    def outcome(self, error: BaseException | None) -> Outcome:
        """Return how the run has ended, given the error that closes it."""
        if self.diverged:
            return Outcome(DIVERGED, self.stop_reason or "")
        if self.interrupted_by is not None:
            return Outcome(INTERRUPTED, self.interrupted_by)
        if error is None:
            if self._last_signal is None or self._has_run_out():
                return Outcome(FINISHED, self.stop_reason or "")
            return Outcome(INTERRUPTED, self._last_signal[0])  # its handler ended the loop early
        return Outcome(
            FAILED if isinstance(error, Exception) else INTERRUPTED, type(error).__name__
        )

    def _has_run_out(self) -> bool:
        """Whether training has gone as far as it was ever meant to."""
        phase = self.training
        if self.reached_total or self.final_stop is not None:
            return True
        if phase.planned_epochs is not None:
            return self.epoch >= phase.planned_epochs
        return self.total_steps is None and phase.last_item_drawn

    @property
    def has_finished_its_work(self) -> bool:
        """Whether this training took steps and ended by itself, not by a signal or a time limit."""
        is_cut_short = self.stop_reason is not None and self.final_stop is None
        has_finished = self.outcome(None).state == FINISHED and not is_cut_short
        return has_finished and self.steps_of_this_training > 0

    @property
    def must_end(self) -> bool:
        return self.stop_reason is not None or self.reached_total

    @property
    def reached_total(self) -> bool:
        return self.total_steps is not None and self.step >= self.total_steps

    @property
    def expected_steps(self) -> int | None:
        phase = self.training
        items, steps = phase.batch - phase.pass_start[0], phase.recorded - phase.pass_start[1]
        epochs, size = phase.planned_epochs, phase.pass_size
        if self.total_steps is not None or epochs is None or size is None or not (items and steps):
            return self.total_steps
        items_left = (epochs - self.epoch) * size - phase.batch
        return self.step + max(0, round(items_left * steps / items))

    # Epochs

    def plan_epochs(self, n: int) -> bool:
        """Return whether a resumed epoch must run the rest of its body, even if it has no steps."""
        self.training.planned_epochs = n
        return self._epoch_is_unfinished and not self.training.in_epoch

    def begin_epoch(self, phase: Phase) -> None:
        if phase.in_epoch:  # the previous one was cut short
            self._start_epoch(phase)
        phase.in_epoch = True

    def enter_epochs_body(self) -> None:
        self._epoch_is_unfinished, self._in_steps = True, False
        self._bare_epoch_from = self.training.recorded

    def leave_epochs(self) -> None:
        self._bare_epoch_from = -math.inf

    @property
    def has_no_epoch_left(self) -> bool:
        """In the body of `Tracker.epochs`: a state loaded there has them all behind it."""
        planned = self.training.planned_epochs
        return self._bare_epoch_from >= 0 and planned is not None and self.epoch >= planned

    @property
    def is_in_spare_epoch(self) -> bool:
        """Whether the loop is in an epoch's body of a run that had already finished.

        A session brings its controls only inside that body, so `Resume` could not act before.
        """
        is_in_body = self._bare_epoch_from >= 0
        return is_in_body and self.repeats_its_end and (self.must_end or self.has_no_epoch_left)

    @property
    def repeats_finished_work(self) -> bool:
        """Whether a resumed script now makes rows that the run has had already."""
        return self.is_in_spare_epoch if self.is_training else self.is_passing_through

    @property
    def epoch_is_cut_short(self) -> bool:
        if self.has_no_epoch_left or self.is_in_spare_epoch:
            return True
        return self.training.iterated and not self.training.last_item_drawn and self.must_end

    def abandon_epoch(self) -> None:
        self._epoch_is_unfinished = False
        self._forget_loose_rows()

    def end_epoch(self, phase: Phase) -> None:
        phase.in_epoch = False
        self._start_epoch(phase)
        if phase.trains:
            self.epoch += 1
            self._resting_at = None
            self._epoch_is_unfinished, self._expected_repeats = False, []
            self._forget_loose_rows()

    def _start_epoch(self, phase: Phase) -> None:
        self._start_pass(phase, 0)
        if phase.trains:
            self._earlier_passes = self._passes_to_skip = 0

    # Passes over the data, and their items

    def leaves_pass_out(self, skip_done: bool) -> bool:
        """Of an epoch's several: one that was done before a resume, or that follows a stop."""
        phase = self.training
        if not phase.in_epoch:
            return False
        if self._passes_to_skip and (skip_done or self.must_end):
            self._passes_to_skip -= 1
            return True
        return self.epoch_is_cut_short

    @property
    def loaded_pass_size(self) -> int | None:
        return self._loaded_shape[0] if self._loaded_shape else None

    def note_pass_size(self, size: int | None) -> None:
        self._loaded_shape, self.training.pass_size = None, size

    def check_pass(self, size: int | None, in_epoch: bool) -> bool:
        """Before a pass goes on. Return False, and start it again, if its items have changed."""
        phase, (saved_size, saved_ranks) = self.training, self._loaded_shape or (None, 0)
        self.note_pass_size(size)
        changes = []
        if size and saved_size and size != saved_size:
            changes.append(f"the data had {saved_size} batches, and now has {size}")
        if saved_ranks and saved_ranks != self.ranks:
            changes.append(f"there were {saved_ranks} ranks, and now there are {self.ranks}")
        if not (changes and phase.resume_at):
            return True
        if phase.resume_at == saved_size and not in_epoch:
            return True  # a finished pass, over data that has grown
        if phase.resume_at == saved_size and size:
            self._start_pass(phase, size)  # only the rest of its epoch's body is left
            return True
        self._start_pass(phase, 0)
        message = "so this epoch starts again; change those only after an epoch's snapshot"
        warnings.warn(f"{'; '.join(changes)}, {message}", stacklevel=3)
        return False

    def begin_pass(self, phase: Phase, size: int | None, skip_done: bool) -> int:
        """Return how many items are done already."""
        done = phase.resume_at if skip_done or (phase.trains and self.must_end) else 0
        if phase.trains:
            self.bare_passes += self._finished_bare_pass(self._next_batch(phase))
            self._earlier_passes += (phase.in_epoch and phase.iterated) - self._passes_to_skip
            self._passes_to_skip = 0
        self._start_pass(phase, done)
        phase.resume_at, phase.pass_size, phase.iterated = 0, size, True
        phase.last_item_drawn = size is not None and done >= size
        if phase.trains:
            self._passes += 1
            self._loaded_shape = None
            self._batch_of_last_step = done
        return done

    def _finished_bare_pass(self, next_batch: int) -> bool:
        """Whether a pass outside any epoch is over, and a restart would begin another."""
        phase = self.training
        return phase.last_item_drawn and not (phase.in_epoch or next_batch)

    @property
    def is_first_pass(self) -> bool:
        return not self._passes

    def take_item(self, phase: Phase, number: int) -> None:
        phase.last_item_drawn = number == phase.pass_size
        phase.mark = (number - 1, phase.recorded, True)
        if phase.trains:
            self._in_steps = True

    def finish_item(self, phase: Phase, number: int) -> bool:
        """Return whether the loop's body has taken a training step."""
        stepped = phase.recorded != phase.mark[1]
        phase.mark = (number, phase.recorded, False)
        if not phase.trains:
            phase.step_begun_at = None  # only training has micro-batches
            return False
        self._resting_at = phase.recorded
        if stepped:
            self._batch_of_last_step = number
        return stepped

    def finish_pass(self, phase: Phase) -> None:
        phase.last_item_drawn, phase.pass_size = True, phase.batch
        if phase.trains:
            self._batch_of_last_step = phase.batch

    def leave_pass(self, phase: Phase) -> None:
        """Note that a pass is over, even if the loop was left by ``break`` or an error."""
        if phase.trains:
            self._in_steps, self._resting_at = False, None
            if self._bare_epoch_from >= 0:
                self._bare_epoch_from = phase.recorded

    def set_batch(self, done: int, with_next_record: bool) -> None:
        self.training.mark = (done - with_next_record, self.training.recorded, with_next_record)

    def begin_step(self, phase: Phase) -> bool:
        """Return False for a later micro-batch of a step that has begun."""
        if phase.trains:
            self._resting_at = None
        begun, phase.step_begun_at = phase.step_begun_at, phase.recorded
        return begun != phase.recorded

    def warn_if_nothing_is_recorded(self) -> None:
        """After an epoch, or all of training. A resumed one may have only micro-batches left."""
        is_idle = self._passes and not self.is_fresh and not self.training.recorded
        if is_idle and self.loaded_step is None and self.stop_reason is None:
            self.warn_once(
                NO_STEPS,
                "the loop has gone through tracker.steps, but no step is recorded; call "
                "tracker.record(...) in it, or give TrackerHook the optimizer that the loop steps",
            )

    def warn_if_no_step_is_left(self) -> None:
        """As when a notebook's cell is run again. `Tracker.epochs` has a warning of its own."""
        is_rerun = self.is_fresh and self.training.recorded and not self.has_resumed
        if is_rerun and self.reached_total and self.training.planned_epochs is None:
            self.warn_once(
                f"none left at {self.step}",
                f"no steps are left: this tracker has reached total_steps={self.total_steps}; "
                "set tracker.total_steps higher to train on, or make a new Tracker to start again",
                stacklevel=4,
            )

    def note_first_step(self) -> None:
        self.is_fresh = False

    def _start_pass(self, phase: Phase, done: int) -> None:
        phase.resume_at, phase.iterated, phase.last_item_drawn = done, False, False
        phase.pass_start, phase.mark = (done, phase.recorded), (done, phase.recorded, False)

    def _next_batch(self, phase: Phase) -> int:
        """The items that a loop which began now would not train on again."""
        in_pass = self._in_steps and self.current is not None
        finished = phase.last_item_drawn and phase.batch >= (phase.pass_size or 0)
        return 0 if finished and not (in_pass or phase.in_epoch) else phase.batch

    # Safe points

    def declare_safe_points(self) -> None:
        self._declared = True

    @property
    def safe_points_are_declared(self) -> bool:
        return self._declared

    @property
    def _calls_safe_point(self) -> bool:
        """Whether the loop, or its adapter, is known to call `Tracker.safe_point`.

        The call may come after `record`. In the first step after a resume, the saved state tells.
        """
        if self._declared:
            return True
        return self._loaded_declares and self.has_resumed and self.steps_of_this_training <= 1

    @property
    def records_are_safe(self) -> bool:
        """True in a loop that offers nothing better than the end of `record`."""
        bare_steps = self.training.recorded - self._bare_epoch_from
        return not (self._calls_safe_point or self._in_steps) and bare_steps > LONG_EPOCH_STEPS

    @property
    def expects_safe_point(self) -> bool:
        """Whether one will come before the next step, or training is ending."""
        is_between_passes = self.training.in_epoch and self.training.iterated
        loop_offers_one = self._calls_safe_point or self._in_steps or is_between_passes
        return bool(loop_offers_one or self.interrupted_by)

    @property
    def steps_of_this_training(self) -> int:
        return self.training.recorded - self._began_at

    def is_first_record(self, n: int) -> bool:
        return self.training.recorded == self._began_at + n

    def pass_safe_point(self) -> None:
        self._safe_at = self.training.recorded
        if self._loose_since is not None:
            self._forget_loose_rows()

    def rest(self) -> None:
        self._resting_at = self.training.recorded

    @property
    def is_at_rest(self) -> bool:
        """Whether the loop has only drawn data, or micro-batches, since its last safe point."""
        return self._began_at < self.training.recorded == self._resting_at

    def drop_micro_batches(self) -> None:
        """Their gradients are in no snapshot, so a restart must train on them again."""
        if self.training.iterated:
            self.set_batch(self._batch_of_last_step, with_next_record=False)

    def note_save(self) -> None:
        if self.records_are_safe and not self.is_ending:
            self._saved_at_record = self.training.recorded

    @property
    def step_is_saved_early(self) -> bool:
        return self._saved_at_record == self.training.recorded and self.records_are_safe

    # Loose rows: those of the loop's own evaluations and reports since the last safe point.
    # A run that is saved after them makes them again, unless a step has moved it past them.

    def note_loose_rows(self, time: float, report: list[str] | None) -> bool:
        """Return whether the report repeats one that the saved triggers have counted."""
        self._loose_since = self._loose_since or time
        if report is None:
            return False
        self._loose_reports.append(report)
        is_repeat = report in self._expected_repeats
        if is_repeat:
            self._expected_repeats.remove(report)
        return is_repeat

    def expect_repeat(self, report: list[str]) -> None:
        """Triggers pass over the next report of these names, here or after a resume from here."""
        self._expected_repeats.append(report)

    def note_training_rows(self) -> None:
        self._expected_repeats = []
        self._forget_loose_rows()

    @property
    def replays_from(self) -> float | None:
        """The time of the first row that a run resumed from here would make again."""
        unmoved = self._safe_at == self.training.recorded
        return self._loose_since if unmoved or self.records_are_safe or self.is_ending else None

    def _forget_loose_rows(self) -> None:
        self._loose_since, self._loose_reports = None, []

    def warn_once(self, kind: str, message: str, stacklevel: int = 2) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=stacklevel + 1)
