"""The object that training talks to. It counts, and hands all else to its parts."""

from __future__ import annotations

from contextlib import contextmanager
from time import time
from typing import Any, Iterable, Iterator, Mapping

from stepsignal.arrays.holders import HOLDERS
from stepsignal.arrays.pending import UnsupportedValueError
from stepsignal.core import checks, loops
from stepsignal.core import state as saved_state
from stepsignal.core.callback import Callback, checked_callbacks
from stepsignal.core.controls import Controls, as_controls
from stepsignal.core.delivery import Delivery
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.failures import ErrorPolicy
from stepsignal.core.group import Group, Team
from stepsignal.core.lifecycle import Lifecycle
from stepsignal.core.phase import Phase
from stepsignal.core.position import Position
from stepsignal.core.schedule import Schedule
from stepsignal.core.shutdown import SHUTDOWN
from stepsignal.core.values import ABSENT, flatten, hold_loop, hold_row, hold_values
from stepsignal.core.window import PHASES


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
        handle_signals: Close the run before the process dies of a SIGTERM.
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
        handle_signals: bool = True,
    ) -> None:
        self.step = checks.whole_number("start_step", start_step, 0)
        self.epoch = 0
        self.total_steps = checks.optional_whole_number("total_steps", total_steps, 0)
        self.target_loss = (
            None if target_loss is None else checks.finite_number("target_loss", target_loss)
        )
        self.stop_reason: str | None = None
        #: The last delivered value of each train or report name.
        self.latest: dict[str, Any] = {}
        #: Free for users, to share things between the loop and callbacks.
        self.data: dict[Any, Any] = {}
        self._native: Any = None
        self._entered_at: list[int] = []

        self._own_controls = as_controls(controls)
        self._adapter_controls: Controls | None = None
        self._diverged = False  # whether a value that is not finite has stopped this run
        self._schedule = Schedule(flush_every)
        self._dispatcher = Dispatcher(checked_callbacks(callbacks), ErrorPolicy(on_sink_error))
        self._team = Team(Group() if group is None else group)
        self._delivery = Delivery(self, self._dispatcher, self._schedule, self._team, overlap)
        self._rows = self._delivery.rows
        self._lifecycle = Lifecycle(self, self._dispatcher, self._delivery, handle_signals)
        cells = (callback._step_cell() for callback in self._dispatcher.callbacks)
        self._step_cells = [cell for cell in cells if cell is not None]
        self._position = Position(self, self._lifecycle, self._delivery, self._dispatcher.callbacks)
        self._position.move(None, None)

    @property
    def phase(self) -> str | None:
        """The innermost open phase, or None outside a run."""
        current = self._lifecycle.current
        return None if current is None else current.name

    @property
    def batch(self) -> int:
        """Items done in this pass over the data."""
        return (self._lifecycle.current or self._lifecycle.training).batch

    @property
    def stop_requested(self) -> bool:
        return self.stop_reason is not None

    @property
    def native(self) -> Any:
        """The framework's own trainer, run context, session or optimizer."""
        self._before_native()
        return self._native

    @native.setter
    def native(self, native: Any) -> None:
        self._native = native

    def _before_native(self) -> None:
        """An adapter replaces this, if its framework's object must first be brought up to date."""

    @property
    def controls(self) -> Controls | None:
        """Those given to the tracker, or else the adapter's."""
        return self._adapter_controls if self._own_controls is None else self._own_controls

    def __enter__(self) -> Tracker:
        depth = self._lifecycle.depth
        self._begin_block("train")
        self._entered_at.append(depth)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._lifecycle.unwind(self._entered_at.pop(), error)

    @contextmanager
    def run(self, phase: str = "train") -> Iterator[Tracker]:
        """Begin and end a phase: "train", "eval" or "predict". Phases nest."""
        depth = self._lifecycle.depth  # its own: a Ctrl-C can cut a block off before its exit
        try:
            self._begin_block(checks.one_of("phase", phase, PHASES))
            yield self
        except BaseException as error:
            self._lifecycle.unwind(depth, error)
            raise
        self._lifecycle.unwind(depth, None)

    def _begin_block(self, phase: str) -> None:
        if phase == "train" and self.phase is None:
            self._adapter_controls = None  # an earlier run's; an adapter in this one brings its own
        self._lifecycle.begin(phase)

    def epochs(self, n: int) -> Iterator[int]:
        """Yield epoch numbers until ``n`` are complete in all, or training stops."""
        return loops.epochs(self, self._lifecycle.require("epochs"), checks.whole_number("n", n, 0))

    def steps(
        self, iterable: Iterable[loops.Item], skip_done: bool = False
    ) -> Iterator[loops.Item]:
        """Yield the items; in training, until a stop or ``total_steps``.

        ``skip_done`` passes over the items that a run resumed in mid-epoch has trained on.
        """
        return loops.steps(self, self._lifecycle.require("steps"), iterable, skip_done)

    def record(
        self, __mapping: Mapping[str, Any] | None = None, *, loss: Any = ABSENT, **values: Any
    ) -> None:
        """Count one step, or outside training one batch, and keep its values."""
        phase = self._lifecycle.current or self._lifecycle.require("record")
        if values or __mapping is not None or loss is ABSENT:
            row, nbytes = hold_row(__mapping, loss, values)
        else:  # a loss alone is so common that its float is kept without a dict
            try:
                row = HOLDERS[type(loss)](loss)
            except (KeyError, UnsupportedValueError):
                row = loss  # `hold_row` finds its holder, or names the problem
            nbytes = 0
            if type(row) is not float:
                row, nbytes = hold_row(None, row, values)
        now = time()
        self.step = step = self.step + phase.trains
        phase.recorded += 1
        self._rows.extend((step, now, row))
        if self._step_cells:
            for cell in self._step_cells:
                cell[0] = step
        if (
            nbytes
            or phase.recorded >= self._schedule.next_look
            or now >= self._schedule.due_time
            or self._dispatcher.hears_step_end
            or SHUTDOWN.requested
        ):
            self._after_steps(phase, 1, nbytes, now)

    def record_loop(
        self, n: int, each: Mapping[str, Any] | None = None, last: Mapping[str, Any] | None = None
    ) -> None:
        """Count ``n`` steps that ran in one device call.

        Values in ``each`` have a leading axis of ``n``; those in ``last`` are the final step's.
        """
        phase = self._lifecycle.require("record_loop")
        n = checks.whole_number("n", n, 1)
        rows, nbytes = hold_loop(n, each, last)
        now = time()
        final = self.step + n * phase.trains
        numbered: list[Any] = []
        for number, row in enumerate(rows, 1):
            numbered += final - (len(rows) - number) * phase.trains, now, row
        self.step = final
        phase.recorded += n
        self._rows.extend(numbered)
        for cell in self._step_cells:
            cell[0] = final
        self._after_steps(phase, n, nbytes, now)

    def _after_steps(self, phase: Phase, n: int, nbytes: int, now: float) -> None:
        # Decided first: a callback that evaluates on one rank must not put off the exchange.
        shared = (
            self._team.together and phase.trains and self._schedule.is_at_multiple(phase.recorded)
        )
        if self._dispatcher.hears_step_end:
            self._dispatcher.stage("on_step_end", self, (self.step - n,) if phase.trains else None)
        if shared or self._schedule.is_due(phase.recorded, self._rows, nbytes, now):
            self._delivery.close_window(phase, bool(shared))
        if SHUTDOWN.requested:
            self._lifecycle.boundary.then(self._lifecycle.obey_sigterm)

    def report(self, __mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Deliver, at once, results that belong to the current step without being one."""
        phase = self._lifecycle.require("report")
        values = flatten({} if __mapping is None else __mapping, values)
        hold_values(values)
        self._delivery.flush(phase, report=values)

    def flush(self) -> None:
        """Deliver everything pending, now."""
        if self._lifecycle.current is not None:
            self._delivery.flush(self._lifecycle.current)

    def request_stop(self, reason: str = "stop requested") -> None:
        """End training at the next boundary that the loop offers. The first reason stays."""
        holder = self._team if self._team.together else self  # until the next exchange
        if holder.stop_reason is None:
            holder.stop_reason = str(reason)

    def state_dict(self) -> dict[str, Any]:
        """Flush, and return the counters and the callbacks' state as JSON-safe data."""
        training = self._lifecycle.training
        if self._lifecycle.current is not None:
            self._delivery.flush(self._lifecycle.current, shared=False)
        return saved_state.save(
            self._dispatcher, step=self.step, epoch=self.epoch, batch=training.unfinished_batch
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. If the callbacks have changed, load those that match."""
        self._position.load(*saved_state.read_counters(state))
        saved_state.load(self._dispatcher, state)

    # The calls below are for adapters, whose framework owns the loop.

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
        if total_steps is not None:
            self.total_steps = checks.whole_number("total_steps", total_steps, 0)
        self._position.move(step, epoch)
        if controls is not None:
            self._adapter_controls = as_controls(controls)
            if self.phase == "train" and self._own_controls is None:
                self._dispatcher.stage("_on_controls", self)
        self._lifecycle.begin(phase)

    def begin_epoch(self) -> None:
        self._lifecycle.begin_epoch(self._lifecycle.require("begin_epoch"))

    def begin_step(self) -> None:
        """Fire ``on_step_begin``, unless this step has begun, as it has for a later micro-batch."""
        phase = self._lifecycle.current or self._lifecycle.require("begin_step")
        if phase.step_begun_at != phase.recorded:
            phase.step_begun_at = phase.recorded
            if self._dispatcher.hears_step_begin:
                self._dispatcher.stage("on_step_begin", self)

    def end_epoch(self) -> None:
        """Count a whole epoch. Leave this out for one that a stop cut short."""
        self._lifecycle.end_epoch(self._lifecycle.require("end_epoch"))

    def end(self, error: BaseException | None = None) -> None:
        """End the innermost phase. With ``error`` given, no other error is raised over it."""
        self._lifecycle.end(error)
