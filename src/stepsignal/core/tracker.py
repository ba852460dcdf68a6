"""The object that training talks to. The order of all events is decided here.

A step is `record`, `on_step_end` with its triggers, the window's close if that is due, and later
a safe point. At a safe point the work that has waited runs first, and then a signal is obeyed.
"""

from __future__ import annotations

import warnings
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterable, Iterator, Mapping, TypeVar

from stepsignal.arrays.holders import HOLDERS
from stepsignal.arrays.pending import Pending, UnsupportedValueError
from stepsignal.core import saved
from stepsignal.core.attached import Attached
from stepsignal.core.callback import Callback, checked_callbacks
from stepsignal.core.controls import Controls, as_controls
from stepsignal.core.dispatch import Dispatcher, identity_of
from stepsignal.core.failures import ErrorPolicy, attributed
from stepsignal.core.internals import Internals
from stepsignal.core.interruptions import Interruptions
from stepsignal.core.monitor import Monitor, Monitors, listed
from stepsignal.core.protocols import FollowsPosition, UsesControls, WatchesName
from stepsignal.core.reuse import Reuse
from stepsignal.core.state import Phase, RunState
from stepsignal.core.validations import Scores, as_test_results
from stepsignal.core.watched import UnusedRules
from stepsignal.groups.group import Group
from stepsignal.groups.pace import Pace
from stepsignal.groups.team import CHECK_IN, Alone
from stepsignal.process.interrupts import uninterrupted
from stepsignal.process.shutdown import SHUTDOWN, Guard, Run, Terminated
from stepsignal.replay.loaders import StepCount, after, starts_at
from stepsignal.rows.closed import ClosedWindow
from stepsignal.rows.names import Values
from stepsignal.rows.queue import Report, RowQueue
from stepsignal.rows.rules import Rule, Rules
from stepsignal.rows.schedule import Schedule
from stepsignal.rows.timing import Stopwatch
from stepsignal.rows.values import ABSENT, forget_layouts, hold_loop, hold_packed, hold_row
from stepsignal.rows.window import PHASES, STEERING_PHASES, Window
from stepsignal.support import checks
from stepsignal.support.clock import time
from stepsignal.support.errors import attempt, logger, raise_first
from stepsignal.support.lines import tell_of_resume
from stepsignal.support.stops import Stop

Item = TypeVar("Item")

_COUNT: Any = ABSENT


class Tracker:
    """Counts steps and epochs, and delivers each step's values to callbacks, a window at a time.

    Args:
        callbacks: Run by falling priority, then in list order.
        total_steps: Where `steps` and `epochs` end training.
        target_loss: The loss that training aims for; callbacks may read it.
        start_step: Steps completed before this tracker's first.
        flush_every: Steps per window. None means 100, or about a second if that comes first.
        overlap: A closing window only starts its copy, and is delivered when the next one closes.
        controls: How actions reach the model, in place of the adapter's own.
        group: The processes that train together, such as a ``DistributedGroup``.
        on_sink_error: "raise", or "warn" to log a sink's error and go on.
        handle_signals: The signals that wait until the run has been saved. True means SIGTERM
            and Ctrl-C.
        grace_seconds: How long such a signal waits for a safe point. None sets no limit.
        reduce: By name or pattern, how a value combines within a step and across ranks: "mean",
            "sum", "max", "min", "last" or a `Weighted`.
        config: The run's settings: a mapping, an ``argparse.Namespace`` or a dataclass.
    """

    def __init__(
        self,
        callbacks: Iterable[Callback] = (),
        *,
        total_steps: int | None = None,
        target_loss: float | None = None,
        start_step: int = 0,
        flush_every: int | None = None,
        overlap: bool = False,
        controls: Controls | None = None,
        group: Group | None = None,
        on_sink_error: str = "raise",
        handle_signals: bool | Iterable[int] = True,
        grace_seconds: float | None = None,
        reduce: Mapping[str, Rule] | None = None,
        config: Any = None,
    ) -> None:
        ordered, policy = checked_callbacks(callbacks), ErrorPolicy(on_sink_error)
        counts = [
            name for one in ordered if isinstance(one, Monitor) for name in listed(one.summed_names)
        ]
        self._state = RunState(
            checks.whole_number("start_step", start_step, 0),
            checks.optional_whole_number("total_steps", total_steps, 0),
            Rules(reduce, counts),
        )
        self.target_loss = (
            None if target_loss is None else checks.finite_number("target_loss", target_loss)
        )
        #: The last delivered value of each train or report name.
        self.latest: dict[str, Any] = {}
        #: Free for users, to share things between the loop and callbacks.
        self.data: dict[Any, Any] = {}
        #: The loop's own JSON-safe values. Unlike ``data``, they are saved and resumed.
        self.state: dict[str, Any] = {}
        self._loop_state = saved.LoopState()
        self._config = saved.Config()
        self.config = config
        self.group = Group() if group is None else group
        checks.instance("group", self.group, Group)
        self._attached = Attached()
        self._own_controls = as_controls(controls)
        self._schedule = Schedule(flush_every)
        self._dispatcher = Dispatcher(ordered, policy)
        self._policy = policy
        self._guard = Guard(handle_signals, grace_seconds, self._dispatcher.acts_at_end)
        self._interruptions = Interruptions(self._guard, self._state, self._dispatcher)
        self._reuse = Reuse(ordered, self._dispatcher.triggers)
        self._monitors = Monitors(ordered, policy)
        self._scores = Scores(self._dispatcher.triggers, self._state.validations)
        self._unused_rules = UnusedRules(self._state.rules.keys)
        clock = self._monitors.clock
        self._stopwatch = None if clock is None else Stopwatch(clock)
        self._queue = RowQueue(overlap, self._stopwatch, self._state.rules)
        self._rows = self._queue.rows
        self.internals = Internals(
            self._state,
            self._queue.last_values,
            partial(saved.follow_weights, self._dispatcher),
            partial(saved.for_branch, self._dispatcher),
            Tracker._report_late,  # unbound, or the model would outlive `del tracker`
            Tracker._deliver_report,
            self._stopwatch,
            self._config,
            self._interruptions,
        )
        self.internals.callbacks = ordered
        self._followers = [one for one in ordered if isinstance(one, FollowsPosition)]
        self._step_cells: list[memoryview] = []
        self._entered_at: list[int] = []
        self._move(None, None)

    # What can be read

    @property
    def step(self) -> int:
        return self._state.step

    @step.setter
    def step(self, step: int) -> None:
        self._state.assign(step=step)
        self._schedule.look_at_next_step()

    @property
    def epoch(self) -> int:
        return self._state.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._state.assign(epoch=epoch)

    @property
    def total_steps(self) -> int | None:
        return self._state.total_steps

    @total_steps.setter
    def total_steps(self, total_steps: int | None) -> None:
        self._state.assign(total_steps=total_steps)
        self._schedule.look_at_next_step()

    @property
    def stop_reason(self) -> str | None:
        state = self._state
        return state.interrupted_by if state.stop_reason is None else state.stop_reason

    @stop_reason.setter
    def stop_reason(self, stop_reason: str | None) -> None:
        self._state.assign(stop_reason=stop_reason, final_stop=None)

    @property
    def run_id(self) -> str:
        """The same after a resume. In a group it is rank 0's, from the first exchange on."""
        return self._state.run_id

    @property
    def config(self) -> dict[str, Any]:
        """A JSON-safe copy of the run's settings, with secrets masked."""
        return self._config.values

    @config.setter
    def config(self, config: Any) -> None:
        self._config.set(config)

    @property
    def stop_requested(self) -> bool:
        return self.stop_reason is not None

    @property
    def expected_steps(self) -> int | None:
        """The total, or else an estimate from ``epochs(n)`` and the length of the data."""
        return self._state.expected_steps

    @property
    def phase(self) -> str | None:
        """The innermost open phase, or None outside a run."""
        current = self._state.current
        return None if current is None else current.name

    @property
    def batch(self) -> int:
        """Items done in this pass over the data."""
        return (self._state.current or self._state.training).batch

    @property
    def trigger_row(self) -> dict[str, Any] | None:
        """In ``on_trigger``, the row that fired a value trigger; otherwise None."""
        return self._dispatcher.trigger_row

    @property
    def controls(self) -> Controls | None:
        """Those given to the tracker, or else the adapter's while their model is alive."""
        return self._attached.controls() if self._own_controls is None else self._own_controls

    @property
    def native(self) -> Any:
        """The framework's own trainer, run context, session or optimizer."""
        if self.internals.before_native is not None:
            self.internals.before_native()
        return self._attached.native()

    @native.setter
    def native(self, native: Any) -> None:
        self._attached.set_native(native)

    def rule_for(self, name: str) -> Rule | None:
        """Return the rule that ``reduce`` gives a name; for a count without one, "sum"."""
        return self._state.rules.get(name)

    # Runs and phases: whatever began also ends

    def __enter__(self) -> Tracker:
        depth = self._state.depth
        self._begin_block("train")
        self._entered_at.append(depth)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._unwind(self._entered_at.pop(), error)

    @contextmanager
    def run(self, phase: str = "train") -> Iterator[Tracker]:
        """Begin and end a phase: "train", "eval", "test" or "predict". Phases nest.

        What is reported in a test is named ``test/<name>``, and no trigger reads it.
        """
        depth = self._state.depth  # its own: a Ctrl-C can cut a block off before its exit
        try:
            self._begin_block(checks.one_of("phase", phase, PHASES))
            yield self
        except BaseException as error:
            self._unwind(depth, error)
            raise
        self._unwind(depth, None)

    def begin(
        self,
        phase: str,
        *,
        step: int | None = None,
        epoch: int | None = None,
        total_steps: int | None = None,
        controls: Controls | None = None,
    ) -> None:
        """Begin a phase, to be ended by `end`. What is given replaces the tracker's own count."""
        checks.one_of("phase", phase, PHASES)
        step = checks.optional_whole_number("step", step, 0)
        epoch = checks.optional_whole_number("epoch", epoch, 0)
        if phase == "train" and controls is not None:
            given = controls if self._own_controls is None else self._own_controls
            self._check_same_experiment(given, starts_again=step == 0 and self.step > 0)
        if total_steps is not None:
            self.total_steps = checks.whole_number("total_steps", total_steps, 0)
        self._move(step, epoch)
        if controls is not None:
            self._attached.set_controls(as_controls(controls))
            SHUTDOWN.listen()  # a trainer may have installed handlers since the run opened
            if self.phase == "train" and self._own_controls is None:
                self._dispatcher.stage("on_controls", self)
                self._take_up_training()
        self._begin_phase(phase, has_controls=controls is not None)

    def _check_same_experiment(self, controls: Any, starts_again: bool) -> None:
        self._reuse.take_parts()
        self._reuse.check_same_experiment(controls, starts_again)

    def end(self, error: BaseException | None = None) -> None:
        """End the innermost phase. With ``error`` given, no other error is raised over it."""
        state = self._state
        outcomes: list[BaseException] = []
        if SHUTDOWN.requested and isinstance(error, Exception) and self.phase == "train":
            attempt(outcomes, self._interruptions.after_failed_fetch, self)
        error = next(iter(outcomes), error)  # what the signal's handler has raised, if anything
        with self._guard.lock:
            if state.is_reentered:
                errors: list[BaseException] = []
                if error is None and self.phase == "train":
                    attempt(errors, self._release_controls)
                state.leave()
                attempt(errors, self._flush, False)
                raise_first(errors, unless=error)
            elif state.current is not None:
                self._end_phase(error, whole=error is None)
        raise_first(outcomes)

    def _release_controls(self) -> None:
        if self.controls is not None and self._state.steps_of_this_training:
            self._reuse.note_trained(self.controls)
        self._dispatcher.stage("on_release", self)

    def _begin_block(self, phase: str) -> None:
        if phase == "train" and self.phase is None:
            self._attached.set_controls(None)  # an adapter in this run brings its own
        self._begin_phase(phase)

    def _unwind(self, depth: int, error: BaseException | None) -> None:
        """End a ``with`` block's phase, and any that has been left open inside it."""
        errors: list[BaseException] = []
        for _ in range(self._state.depth - depth):
            attempt(errors, self.end, error)
        raise_first(errors)

    def _begin_phase(self, name: str, has_controls: bool = False) -> None:
        state = self._state
        if self.phase == name:
            if state.enter(name).trains and has_controls:
                state.note_own_training(has_controls)
            return
        if name == "train" and state.is_training:
            raise RuntimeError(f"cannot begin 'train' inside its own {self.phase!r}")
        if state.current is None:
            self._open_run()
        else:
            self._flush(False)
        phase = state.enter(name)
        try:
            if phase.trains:
                state.note_own_training(has_controls)
                self._interruptions.begin_training()
                state.join(self.group.size)
                pace = Pace(self._schedule.every)
                self.internals.team = self.internals.team.join(
                    self.group, state.rules, state.warn_once, pace
                )
            self._reschedule(phase)
            self._dispatcher.stage("on_begin", self, () if phase.trains else None)
            if phase.trains:
                self._take_up_training()
            else:
                self.begin_epoch()
        except BaseException as error:
            self._end_phase(error, whole=False)
            raise

    def _take_up_training(self) -> None:
        """The callbacks know the controls, and a resume has happened if there is one."""
        dispatcher = self._dispatcher
        dispatcher.catch_up(self)
        needs_controls = any(isinstance(one, UsesControls) for one in dispatcher.callbacks)
        if (self.controls is not None or not needs_controls) and self._state.take_start():
            dispatcher.fire_at_start(self)
            if dispatcher.waiting:
                self._run_waiting()
        if self._state.training.resume_at or not self._state.is_just_resumed:
            self._before_epoch()
        self._skip_rest()

    def _skip_rest(self) -> None:
        if self._stopwatch is not None:
            self._stopwatch.skip_rest(self._state.training.recorded)

    def _before_epoch(self) -> None:
        skipping = self._state.training.resume_at > 0
        self.internals.replay.tell(self.controls, "before_epoch", skipping)

    @uninterrupted
    def _end_phase(self, error: BaseException | None, whole: bool) -> None:
        """``whole`` is false when the loop did not get to finish what it was doing."""
        state, dispatcher, phase = self._state, self._dispatcher, self._require("end")
        errors: list[BaseException] = []
        if phase.trains:
            state.begin_closing(error)
        if phase.trains and error is not None:
            attempt(errors, self.internals.leave_group)
        attempt(errors, self._flush, phase.trains)
        if whole and not errors and phase.in_epoch and (phase.last_item_drawn or not phase.trains):
            attempt(errors, self._end_epoch, phase)
        is_clean = phase.trains and error is None and not errors
        if is_clean:
            state.begin_ending()
            attempt(errors, self._run_waiting)
            attempt(errors, state.warn_if_nothing_is_recorded)
        if phase.trains and state.is_fresh:
            attempt(errors, self._first_step)
        fires_at_end = is_clean and not errors and not state.repeats_its_end
        attempt(errors, dispatcher.stage, "on_end", self, () if fires_at_end else None)
        if is_clean and not errors:
            state.note_end()
            attempt(errors, self._release_controls)
        elif phase.trains:
            self._reuse.forget_model()  # a script may well build its model anew to try again
        if phase.trains:
            attempt(errors, self.internals.leave_group)
            errors += self._interruptions.end_training()
            dispatcher.waiting = []
        attempt(errors, self._flush, False)
        if self._scores.is_due and error is None and (phase.trains or not state.is_training):
            attempt(errors, self._scores.warn_of_missing)
        if is_clean and not errors:
            attempt(errors, self._check_names_have_come)
        if error is not None and SHUTDOWN.requested and state.depth == 1 and SHUTDOWN.cause:
            self._note_error_under_signal(error, SHUTDOWN.cause)
        state.leave()
        if state.current is None:
            self._close_run(errors, error or next(iter(errors), None))
        else:
            self._reschedule(state.current)
        raise_first(errors, unless=error)

    def _check_names_have_come(self) -> None:
        self._monitors.warn_of_absent_names(self)
        for trigger in self._dispatcher.triggers:
            if isinstance(trigger, WatchesName):
                trigger.warn_if_absent(self)
        if self._state.has_finished_its_work:
            self._unused_rules.warn_at_end()
            self._scores.check_at_end(was_stopped=self.stop_requested)

    def _note_error_under_signal(self, error: BaseException, cause: str) -> None:
        """The signal takes effect as the run closes, and may leave no time for a traceback."""
        self._state.interrupt(cause)
        if isinstance(error, Exception):
            logger.error("the run failed while %s waited for a safe point", cause, exc_info=error)

    def _open_run(self) -> None:
        self._reuse.take_parts()
        self._reuse.set_open(True)
        self._attached.open_run()
        self._state.open_run()
        self.internals.before_action = None
        self._loop_state.note_start(self.state)
        forget_layouts()  # an earlier run's values may have been on another device
        self.internals.team = Alone(self.group.rank)
        self._step_cells = [follower.step_cell() for follower in self._followers]
        run = Run(self._close_from_outside, self._deliver_from_outside, self._dispatcher.sink_call)
        SHUTDOWN.add(self._guard, run)
        try:
            self._dispatcher.enter(with_sinks=self.internals.team.rank == 0)
        except BaseException as error:
            errors: list[BaseException] = []
            self._close_run(errors, error)
            raise_first(errors, unless=error)
            raise
        for trigger in self._dispatcher.foreseen:
            trigger.on_change = self._schedule.look_at_next_step

    def _close_run(self, errors: list[BaseException], error: BaseException | None) -> None:
        attempt(errors, self._dispatcher.exit, error)
        self._step_cells = []
        self._reuse.set_open(False)
        self._attached.close_run()
        if SHUTDOWN.requested:  # the signal takes effect next, and may leave no time to raise them
            raise_first(errors, unless=error or Terminated(SHUTDOWN.cause))
        SHUTDOWN.remove(self._guard)

    def _require(self, call: str) -> Phase:
        if SHUTDOWN.requested:
            self._guard.wait()
        if self._state.current is None:
            raise RuntimeError(f"{call}() was called outside a run; put it inside `with tracker:`")
        return self._state.current

    # Epochs, and passes over the data

    def epochs(self, n: int) -> Iterator[int]:
        """Yield epoch numbers until ``n`` are complete in all, or training stops."""
        loop = self._training_epochs if self._require("epochs").trains else self._other_epochs
        return loop(checks.whole_number("n", n, 0))

    def _other_epochs(self, n: int) -> Iterator[int]:
        for number in range(n):
            self.begin_epoch()
            yield number
            self.end_epoch()

    def _training_epochs(self, n: int) -> Iterator[int]:
        state = self._state
        if state.training.in_epoch and state.training.last_item_drawn:
            self.end_epoch()  # an earlier loop was left by `break`
        unfinished = state.plan_epochs(n)
        has_none_left = state.epoch >= n or (state.reached_total and not unfinished)
        if has_none_left and not state.has_resumed:  # a `Resume` says so itself
            warnings.warn(
                f"no epochs are left: epochs({n}) counts in all, and the tracker is at epoch "
                f"{state.epoch}, step {state.step}, with total_steps={state.total_steps}",
                stacklevel=2,
            )
        try:
            while state.epoch < n and (unfinished or not state.must_end):
                unfinished = False
                state.enter_epochs_body()
                self._before_epoch()
                self.begin_epoch()
                yield state.epoch
                if state.epoch_is_cut_short:
                    state.abandon_epoch()
                    return
                state.warn_if_nothing_is_recorded()
                self._end_epoch(self._require("end_epoch"))
                self._reach_safe_point()
        finally:
            state.leave_epochs()

    def begin_epoch(self) -> None:
        phase = self._require("begin_epoch")
        if phase.trains or not phase.in_epoch:  # other phases begin theirs by themselves
            self._state.begin_epoch(phase)
            self._dispatcher.stage("on_epoch_begin", self)
            self._skip_rest()

    def end_epoch(self) -> None:
        """Count a whole epoch. Leave this out for one that a stop cut short."""
        self._end_epoch(self._require("end_epoch"))
        if not self._state.safe_points_are_declared:
            self._reach_safe_point()

    def _end_epoch(self, phase: Phase) -> None:
        self._flush(phase.trains)
        self._state.end_epoch(phase)
        self._reschedule(phase)
        self._dispatcher.stage("on_epoch_end", self, () if phase.trains else None)
        self._flush(phase.trains)  # in a group, a stop from this stage comes before the next epoch

    def steps(
        self, iterable: Iterable[Item] = _COUNT, skip_done: bool | str | None = None
    ) -> Iterator[Item]:
        """Yield the items, or without any `step`; in training, until a stop or ``total_steps``.

        After a `Resume`, it passes over the items that the run has already trained on. Pass
        ``skip_done=False`` for data that goes to the right place by itself, True to pass over them
        after `load_state_dict` too, or "fast" to keep a ``DataLoader`` from loading them.
        """
        if iterable is _COUNT:
            if not self._require("steps").trains:
                raise TypeError(f"steps() needs the data in the phase {self.phase!r}")
            iterable = StepCount(lambda: self.step, self._state.warn_if_nothing_is_recorded)
        if isinstance(skip_done, str) and skip_done != "fast":
            raise ValueError(f"skip_done must be False, True or 'fast', got {skip_done!r}")
        return self._steps(self._require("steps"), iterable, skip_done)

    def _open_training_pass(self, data: Iterable[Item], how: object) -> Iterator[Item] | None:
        state, phase, size = self._state, self._state.training, checks.length_or_none(data)
        how = state.has_resumed if how is None else how
        is_rest = phase.resume_at > 0 and starts_at(data, state.step, state.loaded_pass_size)
        if is_rest or (self.controls is not None and self.controls.keeps_position(data)):
            how, size = "placed", size and size + is_rest * phase.resume_at
        if state.leaves_pass_out(bool(how)):
            return None
        only_counts = type(data) is range and not phase.in_epoch  # a longer one means training on
        is_checked = how and not (state.must_end or is_rest or only_counts)
        if is_checked and not state.check_pass(size, phase.in_epoch) and how == "placed":
            how = "stale"
        is_resumed = state.has_resumed and state.is_first_pass
        done = state.begin_pass(phase, size, bool(how))
        if state.must_end:
            state.warn_if_no_step_is_left()
            return None
        if is_resumed and self.internals.team.rank == 0:
            self._tell_where_pass_begins(0 if how in ("placed", "stale") else done)
        return self.internals.replay.open_pass(
            data, self.controls, done=done, how=how, epoch=state.epoch, is_resumed=is_resumed
        )

    def _tell_where_pass_begins(self, skipped: int) -> None:
        state = self._state
        if skipped and not state.repeats_its_end:
            tell_of_resume(f"passing over the {skipped} items that this run has already trained on")
        if state.bare_passes and not state.training.in_epoch and state.total_steps is None:
            logger.warning(
                "this run had finished %d passes over its data, and a loop such as `for epoch in "
                "range(n)` now repeats them; loop over tracker.epochs(n), or give total_steps",
                state.bare_passes,
            )

    def _steps(self, phase: Phase, iterable: Iterable[Item], skip_done: object) -> Iterator[Item]:
        state = self._state
        if phase.trains:
            items = self._open_training_pass(iterable, skip_done)
            if items is not None and self._stopwatch is not None:
                self._skip_rest()
                items = self._stopwatch.drawing(items)
        else:
            size = checks.length_or_none(iterable)
            items = after(iterable, state.begin_pass(phase, size, bool(skip_done)))
        if items is None:
            return
        SHUTDOWN.listen()  # a loader may have installed a handler of its own
        done = phase.batch
        if phase.trains:
            state.rest()
        try:
            for number, item in enumerate(items, done + 1):
                if SHUTDOWN.requested:
                    self._guard.wait()
                state.take_item(phase, number)
                self.begin_step()
                yield item
                if state.finish_item(phase, number):
                    self._reach_safe_point()
                if phase.trains and state.must_end:
                    return
            state.finish_pass(phase)
            if phase.trains and not phase.in_epoch:
                self._before_epoch()
        except Exception:  # not of the loop's body, whose errors never come in here
            if SHUTDOWN.requested and phase.trains:
                self._interruptions.after_failed_fetch(self)
            raise
        finally:
            state.leave_pass(phase)

    def _warn_of_replay(self, phase: Phase) -> None:
        """At the first step after a resume. Only `steps` can pass over what is finished."""
        state = self._state
        if phase.iterated or not state.has_resumed:
            return
        if phase.resume_at and phase.planned_epochs:
            warnings.warn(
                f"this epoch had trained on {phase.resume_at} items before the resume, and now "
                "starts again; loop over tracker.steps(data)",
                stacklevel=3,
            )
        is_plain_loop = phase.planned_epochs is None and state.records_are_safe
        if is_plain_loop and state.loaded_step and self.internals.team.rank == 0:
            tell_of_resume(
                f"this run has already taken {state.loaded_step} steps, and its loop repeats them "
                "unless it goes on from tracker.step, or loops over tracker.steps(data)"
            )

    # Steps

    def begin_step(self) -> None:
        """Fire ``on_step_begin``, unless this step has begun, as it has for a later micro-batch."""
        state = self._state
        phase = state.current if not SHUTDOWN.requested else None
        phase = phase or self._require("begin_step")
        if state.begin_step(phase):
            is_first = state.is_fresh and phase.trains
            if is_first:
                if not state.safe_points_are_declared:  # a trainer is moved by its adapter
                    self._warn_of_replay(phase)
                self._first_step()
                if not phase.iterated:
                    self._skip_rest()
            if is_first or self._dispatcher.hears_step_begin:
                self._dispatcher.stage("on_step_begin", self)

    def _first_step(self) -> None:
        self._state.note_first_step()
        self._dispatcher.stage("on_first_step", self)
        self._interruptions.note_first_step()

    def add(self, __mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Give values to the coming `record`, or in ``on_step_end`` to the step just recorded.

        Several values of one name combine by ``reduce``. By default a ``loss`` is averaged, and
        of any other name the last value stays.
        """
        ignores = self.internals.ignores_additions
        if ignores is not None and ignores():
            return
        phase = self._require("add")
        held, nbytes = hold_row(__mapping, ABSENT, values)
        if not self._dispatcher.is_in_step_end(phase.name):
            phase.added.add(held, nbytes)
            return
        row = self._queue.last_values()
        if row is not None:
            phase.added.merge_into(row, held)
            self._schedule.add_bytes(nbytes)
        elif held:
            self._report_late(held)

    def _report_late(self, held: Values) -> None:
        phase = self._require("report")
        self._queue.close(phase.name, self.epoch, phase.recorded)
        report = _report_in(phase, held)
        self._queue.add_report(self.step, self.epoch, time(), report, phase.trains > 0)
        self._flush(False)

    def discard(self) -> None:
        """Drop what has been added to the coming step, for a batch that is abandoned."""
        ignores = self.internals.ignores_additions
        if ignores is None or not ignores():
            self._require("discard").added.clear()

    def record(
        self, __mapping: Mapping[str, Any] | None = None, *, loss: Any = ABSENT, **values: Any
    ) -> None:
        """Count one step, or outside training one batch, and keep its values."""
        state = self._state
        phase = state.current
        if phase is None or SHUTDOWN.requested:
            phase = self._require("record")
            self._schedule.look_at_next_step()
        if phase.added.is_used:
            row: Any
            row, nbytes = phase.added.finish(*hold_row(__mapping, loss, values))
        elif values or __mapping is not None or loss is ABSENT:
            row, nbytes = hold_packed(__mapping, loss, values)
        else:  # a loss alone is so common that it is kept without a dict
            try:
                row = HOLDERS[type(loss)](loss)
            except (KeyError, UnsupportedValueError):
                row = loss  # `hold_packed` finds its holder, or names the problem
            nbytes = 0
            if type(row) is not float and (type(row) is not Pending or row.shape):
                row, nbytes = hold_packed(None, row, values)
        now = time()
        state.step = step = state.step + phase.trains  # `RunState.count`, inlined
        phase.recorded = recorded = phase.recorded + 1
        self._rows.extend((step, now, row))
        if self._step_cells:
            for cell in self._step_cells:
                cell[0] = step
        schedule = self._schedule
        if nbytes or recorded >= schedule.next_look or now >= schedule.look_time:
            self._after_steps(phase, 1, nbytes, now)

    def record_loop(
        self, n: int, each: Mapping[str, Any] | None = None, last: Mapping[str, Any] | None = None
    ) -> None:
        """Count ``n`` steps that ran in one device call.

        Values in ``each`` have a leading axis of ``n``; those in ``last`` are the final step's.
        """
        phase = self._require("record_loop")
        n = checks.whole_number("n", n, 1)
        rows, nbytes = hold_loop(n, each, last)
        if phase.added.is_used:
            rows[-1], nbytes = phase.added.finish(rows[-1], nbytes)
        now = time()
        final = self.step + n * phase.trains
        numbered: list[Any] = []
        for number, row in enumerate(rows, 1):
            numbered += final - (len(rows) - number) * phase.trains, now, row
        self._state.count(phase, n)
        self._rows.extend(numbered)
        for cell in self._step_cells:
            cell[0] = final
        self._after_steps(phase, n, nbytes, now)

    def _after_steps(self, phase: Phase, n: int, nbytes: int, now: float) -> None:
        state, dispatcher, schedule = self._state, self._dispatcher, self._schedule
        last_row = self._rows[-1] if self._rows else None
        if state.is_fresh and phase.trains:
            self._warn_of_replay(phase)
            self._first_step()
        if self._scores.is_due and phase.trains:
            self._scores.warn_of_missing()
        # Decided first: a callback that evaluates on one rank must not put off the exchange.
        at_multiple = phase.trains and schedule.is_at_multiple(phase.recorded)
        if dispatcher.hears_step_end or dispatcher.foreseen or dispatcher.ticks:
            dispatcher.stage("on_step_end", self, (state.step - n,) if phase.trains else None)
        if at_multiple or schedule.is_due(phase.recorded, self._rows, nbytes, now):
            self._flush(at_multiple, on_schedule=True)
            schedule.plan(phase.recorded, 0, last_row)
            SHUTDOWN.listen_again()
        if phase.trains:
            if self._steps_to_check_in() <= 0:
                self._check_in()
            schedule.look_by(phase.recorded + self._steps_to_check_in())
        if dispatcher.hears_step_end:
            schedule.look_at_next_step()
        elif dispatcher.ticks:
            schedule.look_in_a_tick(now)
        for trigger in dispatcher.foreseen if phase.trains else ():
            schedule.look_by(phase.recorded + trigger.next_step(self) - state.step)
        if not (dispatcher.waiting or SHUTDOWN.requested or self._policy.held):
            return
        if not state.is_training:
            self._interruptions.at_safe_point(self)
        elif state.records_are_safe:
            # A loop that calls safe_point() after its record has not had the chance to say so yet.
            # A save can be made again there, but a signal cannot be taken back.
            self._reach_safe_point(is_certain=not state.is_first_record(n))
        if dispatcher.waiting or self._policy.held:
            schedule.look_at_next_step()

    def request_stop(self, reason: str = "stop requested", *, final: bool = False) -> None:
        """End training at the next boundary that the loop offers. The first reason stays.

        Only a ``final`` stop outlasts a restart under `defaults` or ``Resume(keep_stop=True)``.
        If a callback asks for it, it lasts while that callback is in the list.
        """
        checks.instance("final", final, bool)
        owner = self._dispatcher.running_callback() if final else None
        stop = Stop(str(reason), final, None if owner is None else identity_of(owner))
        if not self.internals.team.takes_stop(stop):
            self._state.stop(stop)

    # Windows

    def report(self, __mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Deliver, at once, results that belong to the current step without being one."""
        phase = self._require("report")
        self._deliver_report(_report_in(phase, hold_row(__mapping, ABSENT, values)[0]))

    def _deliver_report(self, report: Report) -> None:
        self._require("report")
        screen = self.internals.before_report
        self._flush(True, report=report if screen is None else screen(self, report))
        is_saved_for_good = self._state.step_is_saved_early and not self._state.is_first_record(1)
        if is_saved_for_good and not self._dispatcher.running:
            self._state.warn_once(
                "saved early",
                f"step {self.step} was saved before this report, which a resumed run would lose; "
                "call tracker.safe_point() once in each pass of the loop, or use tracker.steps",
                stacklevel=3,
            )

    def flush(self) -> None:
        """Deliver everything pending, now."""
        self._flush(True)

    @uninterrupted
    def _flush(
        self, every_rank_calls: int, report: Report | None = None, on_schedule: bool = False
    ) -> None:
        """Close the window, and deliver it and then ``report``, as far as they may go now."""
        with self._guard.lock:
            state, queue, team = self._state, self._queue, self.internals.team
            phase = state.current
            if phase is None:
                return
            self._monitors.refuse_flush_in_measure()
            queue.close(phase.name, state.epoch, phase.recorded)
            if report is not None:
                queue.add_report(state.step, state.epoch, time(), report)
            all_ranks = team.all_take_part(bool(every_rank_calls))
            closed = queue.take(all_ranks, on_schedule)
            errors: list[BaseException] = queue.fetch(closed, on_schedule)
            if self._stopwatch is not None and not on_schedule:
                self._stopwatch.rest(state.training.recorded)
            if all_ranks:
                attempt(errors, self._share, "flush" if report is None else "report", closed)
            errors = [attributed(error) for error in errors]
            closed = [] if state.repeats_finished_work else closed
            windows = [self._admit(one, errors) for one in closed if not one.is_empty_report]
            errors += self._dispatcher.deliver(self, windows, postpone=state.delivers_early)
            self._reschedule(phase)
            self._skip_rest()
        raise_first(errors)

    def _steps_to_check_in(self) -> float:
        return self.internals.team.check_in_at - self._state.steps_of_this_training

    @uninterrupted
    def _check_in(self) -> None:
        with self._guard.lock:
            self._share(CHECK_IN, [])

    def _share(self, call: str, closed: list[ClosedWindow]) -> None:
        state, team = self._state, self.internals.team
        try:
            stop, run_id = team.share(
                (call, state.step),
                state.steps_of_this_training,
                closed,
                state.run_id,
                self._interruptions.cause,
            )
        except BaseException:
            self.internals.leave_group()
            raise
        state.take_run_id(run_id)
        self._interruptions.take_on(team.agreed_interruption)
        if stop is not None:
            state.stop(stop)

    def _admit(self, closed: ClosedWindow, errors: list[BaseException]) -> tuple[Window, bool]:
        """Return the window with the monitors' values, and whether triggers are to read it."""
        state, table = self._state, closed.table
        steers, is_repeat = closed.steers and closed.phase in STEERING_PHASES, False
        if closed.phase == "train":
            state.note_training_rows()
        elif state.is_training and self._dispatcher.loop_is_in_charge:
            is_repeat = state.note_loose_rows(table.times[0], [*table.columns] if steers else None)
        if steers and closed.phase == "report":
            self._scores.note_report(table.columns, closed.is_of_evaluation)
        window = Window(closed.phase, table, closed.timing, is_repeat, steers=steers)
        if self._monitors.all:
            errors += self._monitors.measure(self, window)
        if self._unused_rules.keys:
            attempt(errors, self._unused_rules.note_names, table.columns)
        if closed.phase in STEERING_PHASES:
            for name, column in table.columns.items():
                self.latest[name] = column.values[-1]
        return window, steers and not is_repeat

    def _reschedule(self, phase: Phase) -> None:
        limits = self._dispatcher.rows_wanted(phase.name), time()
        if phase.trains:
            position, limits = self._state.step, self.internals.team.window_limits(*limits)
        else:
            position = phase.recorded - phase.pass_start[1]
        self._schedule.restart(phase.recorded, position, *limits)

    # Safe points and signals

    def safe_point(self) -> None:
        """Say that a script restarted from here would do what this one is about to do.

        Snapshots and signals wait for it. Inside an evaluation or a callback it does nothing.
        """
        if self._require("safe_point").trains and not self._dispatcher.running:
            is_saved_early = self._state.step_is_saved_early
            self._state.declare_safe_points()
            if is_saved_early:
                self._dispatcher.stage("on_late_safe_point", self)
            self._reach_safe_point()

    def at_safe_point(self, function: Callable[..., object]) -> None:
        """Call ``function`` once at the next safe point, with the tracker if it takes an argument.

        Outside training it is called at once. If training fails first, it is never called.
        """
        work = checks.with_optional_argument("function", function, self)
        if not self._state.is_training:
            work()
            return
        self._dispatcher.wait(work)
        self._schedule.look_at_next_step()
        if self._state.is_ending:
            self._run_waiting()

    def _reach_safe_point(self, is_certain: bool = True) -> None:
        state, dispatcher = self._state, self._dispatcher
        if dispatcher.running or state.current is not state.training:
            return
        state.pass_safe_point()
        if dispatcher.waiting or SHUTDOWN.requested or self._policy.held:
            self._run_waiting()
            if is_certain:
                self._interruptions.at_safe_point(self)
            else:
                self._interruptions.look_again()
        if self._stopwatch is not None:  # `_skip_rest`, inlined
            self._stopwatch.skip_rest(state.training.recorded)

    def _run_waiting(self) -> None:
        with self._guard.lock:
            self._dispatcher.run_waiting(self)

    def _deliver_from_outside(self) -> None:
        """For a signal that goes on to a handler. This may run in another thread."""
        with self._guard.lock, self._state.in_mid_step(str(SHUTDOWN.cause)):
            self._flush(False)
            self._interruptions.wait_for_background()

    def _close_from_outside(self, cause: str) -> None:
        """For a signal that kills, or the interpreter's exit. This may run in another thread."""
        state = self._state
        with self._guard.lock, state.in_mid_step(cause):
            errors: list[BaseException] = []
            attempt(errors, self.internals.leave_group)
            while state.current is not None:
                if state.is_reentered:
                    state.leave()
                else:
                    attempt(errors, self._end_phase, Terminated(cause), False)
            raise_first(errors)

    # Saved state

    def state_dict(self) -> dict[str, Any]:
        """Flush, and return the counters and the callbacks' state as JSON-safe data."""
        self._reuse.take_parts()
        self._flush(False)
        position = self._state.position(is_for_score=self.trigger_row is not None)
        own = {**self._loop_state.save(self.state), "config": self._config.save()}
        return saved.save(self._dispatcher, position, own)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. If the callbacks have changed, load those that match."""
        position = saved.read_position(state)
        self._reuse.take_parts()
        self._reuse.forget_model()
        self._move(position.pop("step"), position.pop("epoch"))
        if position["added"] and self.group.rank:
            position["added"] = {}  # they are rank 0's
        self._state.load(position)
        self._loop_state.load(self.state, state)
        self._config.load(state.get("config", {}))
        saved.load(self._dispatcher, state)
        if self.phase == "train" and not self._dispatcher.running:
            self._dispatcher.catch_up(self)

    def _move(self, step: int | None, epoch: int | None) -> None:
        state = self._state
        target = (state.step if step is None else step, state.epoch if epoch is None else epoch)
        if target != (state.step, state.epoch):
            self._flush(False)
            state.move(*target)
            if state.current is not None:
                self._reschedule(state.current)
        for follower in self._followers:
            follower.on_position(self)


def _report_in(phase: Phase, held: Values) -> Report:
    values = as_test_results(held) if phase.is_test else held
    return Report(values, phase.steers, is_of_evaluation=phase.name == "eval")
