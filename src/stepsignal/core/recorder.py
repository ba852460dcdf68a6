"""The core of a tracker: it counts steps, holds their values, and delivers them in windows.

On the *fast path*, `Recorder.record` holds the values without reading them, appends a row, and
returns. The `Schedule` says when a step must take the *slow path* too, on which the callbacks hear
of the step and the window may close. Both take microseconds unless a window closes, so the fast
path matters only where steps are very quick.
"""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterable, Iterator, Mapping, TypeVar

from stepsignal.arrays.holders import HOLDERS
from stepsignal.arrays.pending import Pending, UnsupportedValueError
from stepsignal.core.callback import Callback, checked_callbacks
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.failures import ErrorPolicy
from stepsignal.core.filters import AdditionFilter
from stepsignal.core.layer import Layers, Opener
from stepsignal.core.monitor import summed_names_of
from stepsignal.core.phases import Phases
from stepsignal.core.progress import Phase, Progress, Warner
from stepsignal.core.windows import Windows, report_in
from stepsignal.rows.rules import Rule, Rules
from stepsignal.rows.schedule import Due
from stepsignal.rows.values import ABSENT, hold_loop, hold_packed, hold_row
from stepsignal.rows.window import PHASES
from stepsignal.support import checks
from stepsignal.support.attention import ATTENTION
from stepsignal.support.clock import time
from stepsignal.support.errors import attempt, raise_first
from stepsignal.support.part import Part
from stepsignal.support.stops import Stop

_Self = TypeVar("_Self", bound="Recorder")


class Recorder:
    """A tracker without its layers. `Tracker` adds those, and explains the arguments."""

    def __init__(
        self,
        callbacks: Iterable[Callback] = (),
        *,
        total_steps: int | None = None,
        start_step: int = 0,
        flush_every: int | None = None,
        overlap: bool = False,
        on_sink_error: str = "raise",
        reduce: Mapping[str, Rule] | None = None,
    ) -> None:
        #: The last delivered value of each train or report name.
        self.latest: dict[str, Any] = {}
        self._parts: dict[type, Part] = {}
        ordered = checked_callbacks(callbacks)
        self._dispatcher = dispatcher = Dispatcher(ordered, ErrorPolicy(on_sink_error)).add_to(self)
        self._progress = progress = Progress(
            checks.whole_number("start_step", start_step, 0),
            checks.optional_whole_number("total_steps", total_steps, 0),
            Rules(reduce, summed_names_of(ordered)),
            Warner().add_to(self),
        ).add_to(self)
        self._layers = layers = Layers().add_to(self)
        self._windows = Windows(progress, dispatcher, layers, flush_every, overlap).add_to(self)
        self._phases = Phases(progress, dispatcher, layers, self._windows).add_to(self)
        self._filter = AdditionFilter().add_to(self)
        if self._windows.stopwatch is not None:
            self._windows.stopwatch.add_to(self)
        self._windows.queue.add_to(self)
        #: For each open ``with tracker:``, how many phases were open before it.
        self._block_depths: list[int] = []
        # Every step uses these, so they are kept within one look-up.
        self._rows = self._windows.queue.rows
        self._schedule = self._windows.schedule
        self._step_cells = self._phases.step_cells

    # What can be read

    @property
    def step(self) -> int:
        """The training steps that are complete."""
        return self._progress.step

    @step.setter
    def step(self, step: int) -> None:
        self._progress.step = step
        self._schedule.slow_path_at_next_step()

    @property
    def epoch(self) -> int:
        """The training epochs that are complete. One that a stop has cut short does not count."""
        return self._progress.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._progress.epoch = epoch

    @property
    def total_steps(self) -> int | None:
        return self._progress.total_steps

    @total_steps.setter
    def total_steps(self, total_steps: int | None) -> None:
        self._progress.total_steps = total_steps
        self._schedule.slow_path_at_next_step()

    @property
    def phase(self) -> str | None:
        """The innermost open phase, or None outside a run."""
        current = self._progress.current
        return None if current is None else current.name

    @property
    def trigger_row(self) -> dict[str, Any] | None:
        """In ``on_trigger``, the row that fired a value trigger; otherwise None."""
        return self._dispatcher.trigger_row

    def rule_for(self, name: str) -> Rule | None:
        """Return the rule that ``reduce`` gives a name; for a count without one, "sum"."""
        return self._progress.rules.get(name)

    # The stop

    @property
    def stop_reason(self) -> str | None:
        return self._progress.stop_reason

    @stop_reason.setter
    def stop_reason(self, stop_reason: str | None) -> None:
        self._progress.replace_stop(stop_reason)

    @property
    def stop_requested(self) -> bool:
        return self.stop_reason is not None

    def request_stop(self, reason: str = "stop requested") -> None:
        """Ask the loop to end training. The first reason stays."""
        self._progress.stop(Stop(str(reason)))

    # Runs, phases and epochs

    def __enter__(self: _Self) -> _Self:
        depth = self._progress.depth
        self._phases.begin(self, "train", Opener.BLOCK)
        self._block_depths.append(depth)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end_block(self._block_depths.pop(), error)

    @contextmanager
    def run(self: _Self, phase: str = "train") -> Iterator[_Self]:
        """Begin and end a phase: "train", "eval", "test" or "predict". Phases nest.

        What is reported in a test is named ``test/<name>``, and no trigger reads it.
        """
        # The depth is a local, because a Ctrl-C can cut a block off before its exit is called.
        depth = self._progress.depth
        try:
            self._phases.begin(self, checks.one_of("phase", phase, PHASES), Opener.BLOCK)
            yield self
        except BaseException as error:
            self._end_block(depth, error)
            raise
        self._end_block(depth, None)

    def _end_block(self, depth: int, error: BaseException | None) -> None:
        """End a ``with`` block's phase, and any that has been left open inside it."""
        errors: list[BaseException] = []
        for _ in range(self._progress.depth - depth):
            attempt(errors, self.end, error)
        raise_first(errors)

    def begin(self, phase: str) -> None:
        """Begin a phase, to be ended by `end`."""
        self._phases.begin(self, checks.one_of("phase", phase, PHASES), Opener.CALL)

    def end(self, error: BaseException | None = None) -> None:
        """End the innermost phase. With ``error`` given, no other error is raised over it."""
        self._phases.end(self, error)

    def begin_epoch(self) -> None:
        """Begin a training epoch. The other phases have their one epoch by themselves."""
        self._phases.begin_epoch(self, self._phases.require("begin_epoch"))

    def end_epoch(self) -> None:
        """Count a whole epoch. Leave this out for one that a stop cut short."""
        self._phases.end_epoch(self, self._phases.require("end_epoch"))

    # Steps

    def begin_step(self) -> None:
        """Fire ``on_step_begin``, unless this step has begun, as it has for a later micro-batch."""
        phase = self._progress.current
        if phase is None or ATTENTION.is_requested:
            phase = self._phases.require("begin_step")
        phase.batches_begun += 1
        if phase.step_began_at == phase.recorded:
            return
        phase.step_began_at = phase.recorded
        if phase.awaits_first_step:
            self._phases.note_first_step(self)
        elif not self._dispatcher.listeners.hears_step_begin:
            return
        self._dispatcher.stage("on_step_begin", self)

    def add(self, __mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Give values to the coming `record`, or in ``on_step_end`` to the step just recorded.

        Several values of one name combine by ``reduce``. By default a ``loss`` is averaged, and
        of any other name the last value stays. If no step follows in this phase, they are dropped.
        """
        is_ignored = self._filter.condition  # an adapter's, for user code that runs in no step
        if is_ignored is not None and is_ignored():
            if self._filter.receiver is not None:
                self._filter.receiver(hold_row(__mapping, ABSENT, values)[0])
            return
        phase = self._phases.require("add")
        held, nbytes = hold_row(__mapping, ABSENT, values)
        if not self._dispatcher.is_in_step_end(phase.name):
            phase.added.add(held, nbytes)
            return
        row = self._windows.queue.last_values()
        if row is not None:
            phase.added.merge_into(row, held)
            self._schedule.add_bytes(nbytes)
        elif held:
            self._windows.report_late(self, phase, held)

    def discard(self) -> None:
        """Drop what has been added to the coming step, for a batch that is abandoned."""
        is_ignored = self._filter.condition
        if is_ignored is None or not is_ignored():
            self._phases.require("discard").added.clear()
            self._filter.discards += 1

    def record(
        self, __mapping: Mapping[str, Any] | None = None, *, loss: Any = ABSENT, **values: Any
    ) -> None:
        """Count one step, or outside training one batch, and keep its values.

        A value is a number, a string, an array or variable of a supported framework, or a list of
        numbers or of equal arrays. A mapping, a named tuple or a dataclass gives a value for each
        part, named ``a/b``. None is left out. The names "step", "epoch", "phase" and "time" are
        reserved. If a value is refused, the step is not counted.

        bfloat16 and float8 become float32. A ``DTensor`` is gathered, so every rank must record it.
        An array of an unknown library is read at once, unless `register_array_type` knows it.
        """
        progress = self._progress
        phase = progress.current
        if phase is None or ATTENTION.is_requested:
            phase = self._phases.require("record")
            self._schedule.slow_path_at_next_step()
        if loss is ABSENT and type(__mapping) is dict and len(__mapping) == 1 and not values:
            loss = __mapping.get("loss", ABSENT)  # so that it takes the shortcut for a loss alone
            if loss is not ABSENT:
                __mapping = None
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
        progress.step = step = progress.step + phase.trains
        phase.recorded = recorded = phase.recorded + 1
        self._rows.extend((step, now, row))
        if self._step_cells:
            for cell in self._step_cells:
                cell[0] = step
        schedule = self._schedule
        if nbytes or recorded >= schedule.slow_path_at or now >= schedule.slow_path_time:
            self._take_slow_path(phase, 1, nbytes, now)

    def record_loop(
        self, n: int, each: Mapping[str, Any] | None = None, last: Mapping[str, Any] | None = None
    ) -> None:
        """Count ``n`` steps that ran in one device call.

        Values in ``each`` have a leading axis of ``n``; those in ``last`` are the final step's.
        """
        phase = self._phases.require("record_loop")
        n = checks.whole_number("n", n, 1)
        rows, nbytes = hold_loop(n, each, last)
        if phase.added.is_used:
            rows[-1], nbytes = phase.added.finish(rows[-1], nbytes)
        now = time()
        last_step = self.step + n * phase.trains
        numbered: list[Any] = []
        for number, row in enumerate(rows, 1):
            numbered += last_step - (len(rows) - number) * phase.trains, now, row
        self._progress.step = last_step
        phase.recorded += n
        self._rows.extend(numbered)
        for cell in self._step_cells:
            cell[0] = last_step
        self._take_slow_path(phase, n, nbytes, now)

    def _take_slow_path(self, phase: Phase, steps: int, nbytes: int, now: float) -> None:
        """Tell the callbacks of the steps just recorded, and close the window if it is due."""
        schedule, hooks = self._schedule, self._layers.hooks
        last_row = self._rows[-1] if self._rows else None
        if phase.awaits_first_step:
            self._phases.note_first_step(self)
        for hook in hooks["before_step_end"]:
            hook(phase)
        # This is decided first, since a callback that evaluates in one process of a group restarts
        # the schedule there, and must not put off a flush that the other processes make.
        is_collective = phase.trains and schedule.is_at_multiple(phase.recorded)
        listeners = self._dispatcher.listeners
        if listeners.hears_step_end or listeners.scheduled or listeners.needs_timer:
            # In training this checks the step triggers too, and calls `on_trigger` if one fires.
            previous_step = self._progress.step - steps
            self._dispatcher.stage("on_step_end", self, phase.trains > 0, (previous_step,))
        if schedule.copying_rows:
            self._windows.deliver_arrived(self)
        due = is_collective or schedule.why_due(phase.recorded, self._rows, nbytes, now)
        if due:
            if due is Due.CLOCK and not self._windows.queue.overlap:
                self._windows.deliver_arrived(self, closes_window=True)
            else:
                self._windows.flush(self, bool(is_collective), on_schedule=True)
            schedule.plan_slow_path(phase.recorded, 0, last_row)
            self._layers.call("window_was_due")
        # What is left is to say when the slow path is needed again.
        if listeners.hears_step_end:
            schedule.slow_path_at_next_step()
        elif listeners.needs_timer:
            schedule.slow_path_after_timer(now)
        if phase.trains:
            for trigger in listeners.scheduled:
                steps_left = trigger.next_step(self) - self._progress.step
                schedule.slow_path_by(phase.recorded + steps_left)
        for hook in hooks["after_step_end"]:
            hook(self, phase, steps)

    # Windows

    def report(self, __mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Deliver, at once, results that belong to the current step without being one."""
        phase = self._phases.require("report")
        self._windows.flush(self, True, report_in(phase, hold_row(__mapping, ABSENT, values)[0]))

    def flush(self) -> None:
        """Deliver everything pending, now."""
        self._windows.flush(self, True)
