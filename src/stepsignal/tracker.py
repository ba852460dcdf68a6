"""The object that training talks to: the core's `Recorder`, with all the layers on it.

This file has only the public methods that need a layer. core/recorder.py has the others.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Iterable, Iterator, Mapping, TypeVar

from stepsignal.controls import Controls, as_controls
from stepsignal.core.callback import Callback
from stepsignal.core.layer import Opener
from stepsignal.core.recorder import Recorder
from stepsignal.core.windows import report_in
from stepsignal.groups.group import Group
from stepsignal.layers.assembly import add_layers
from stepsignal.layers.attached import Attached
from stepsignal.layers.config import Config
from stepsignal.layers.data import DataPosition
from stepsignal.layers.drivers import Drivers, SafePointCalls
from stepsignal.layers.emergency import EmergencySaves
from stepsignal.layers.epochs import EpochPlan
from stepsignal.layers.identity import RunIdentity
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.loops import Loops
from stepsignal.layers.reuse import Reuse
from stepsignal.layers.safe_points import SafePoints
from stepsignal.layers.saved import SavedState
from stepsignal.layers.startup import Startup
from stepsignal.layers.stopping import StopRequests
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.replay.counting import StepCount
from stepsignal.replay.replay import Skipping
from stepsignal.rows.rules import Rule
from stepsignal.rows.values import ABSENT, hold_row
from stepsignal.rows.window import PHASES
from stepsignal.support import checks
from stepsignal.support.attention import ATTENTION
from stepsignal.support.errors import attempt, raise_first
from stepsignal.support.stops import StopKind

Item = TypeVar("Item")

_NO_DATA: Any = ABSENT


class Tracker(Recorder):
    """Counts steps and epochs, and delivers each step's values to callbacks, a window at a time.

    ``with tracker:`` is a training run. A closed tracker can run again, and counts on. Use it from
    one thread at a time. A tracker that has not run yet can be copied with ``copy.deepcopy``. Once
    a tracker has saved a snapshot or seen a score, it refuses to train a second model. Make a new
    tracker for each fold or trial.

    The host waits for each device once when a window closes. That happens at each multiple of
    ``flush_every``, at the end of an epoch or a phase, at `flush`, `report` and `state_dict`, when
    an `Output` is due, and before the pending values pass 64 MiB. A window that the timer closes
    does not wait, unless more than four of them are pending. There is no timer while a group
    trains.

    If a callback raises, the others still get that call, and the error is raised afterwards. An
    error from training is never hidden by a later one. With ``on_sink_error="warn"``, a sink's 1st,
    2nd, 4th, 8th error and so on are logged, and a sink that cannot open is left out of that run.

    A signal waits for a safe point only if some callback has the trigger `AtEnd`, as in `defaults`.
    Otherwise the rows are delivered, and the signal takes effect within about 3 seconds. A second
    Ctrl-C ends the wait at once. So does a second SIGTERM, unless it comes within two seconds of
    the first, as it does when a launcher passes the signal on.

    If the script's own handler returns, training continues, and `AtEnd` fires again at the real
    end. A handler that is installed during training gets the signal without a save, until the next
    window closes.

    In ``reduce``, a name's own rule comes before the first pattern that matches. Without a rule,
    "loss" is averaged within a step, a count is summed, and any other name keeps its last value.
    Across ranks, counts are summed, floats are averaged, and any other scalar is taken from the
    lowest rank that has it.

    The config is copied as JSON-safe data, and anything that JSON cannot hold becomes text. Text is
    masked under a name that has one of the words key, token, secret, password, passwd, auth,
    authorization or credential. So are the user and the query of a URL, and values inside text such
    as ``--api-key abc``. Pass ``config={}`` to keep a trainer's adapter from storing the trainer's
    arguments.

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

    Attributes:
        latest: The last delivered value of each name in the training rows and the reports.
        state: A dict for the loop's own JSON-safe values. It is saved, and a resume refills it.
        data: A dict that callbacks may share. It is not saved.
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
        super().__init__(
            callbacks,
            total_steps=total_steps,
            start_step=start_step,
            flush_every=flush_every,
            overlap=overlap,
            on_sink_error=on_sink_error,
            reduce=reduce,
        )
        self.target_loss = (
            None if target_loss is None else checks.finite_number("target_loss", target_loss)
        )
        #: Free for users, to share things between the loop and callbacks.
        self.data: dict[Any, Any] = {}
        #: The loop's own JSON-safe values. Unlike ``data``, they are saved and resumed.
        self.state: dict[str, Any] = {}
        self.group = Group() if group is None else group
        checks.instance("group", self.group, Group)
        add_layers(self, as_controls(controls), handle_signals, grace_seconds)
        self.config = config
        # A loop or an adapter may use these at every step, so they are kept within one look-up.
        self._attached = Attached.of(self)
        self._interruptions = Interruptions.of(self)
        self._safe_points = SafePoints.of(self)
        self._phases.move(self, None, None)  # this shows the position to callbacks that publish it

    # What can be read

    @property
    def run_id(self) -> str:
        """The same after a resume. In a group it is rank 0's, from the first exchange on."""
        return RunIdentity.of(self).run_id

    @property
    def config(self) -> dict[str, Any]:
        """A JSON-safe copy of the run's settings, with secrets masked."""
        return Config.of(self).values

    @config.setter
    def config(self, config: Any) -> None:
        Config.of(self).set(config)

    @property
    def expected_steps(self) -> int | None:
        """The total, or else an estimate from ``epochs(n)`` and the length of the data."""
        return EpochPlan.of(self).expected_steps

    @property
    def batch(self) -> int:
        """Items done in this pass over the data."""
        return DataPosition.of(self).batch

    @property
    def controls(self) -> Controls | None:
        """The controls given to the tracker, or else the adapter's while their model is alive."""
        return self._attached.controls

    @property
    def native(self) -> Any:
        """The framework's own trainer, run context, session or optimizer, while that is alive."""
        return self._attached.native

    @native.setter
    def native(self, native: Any) -> None:
        self._attached.set_native(native)

    # The stop

    @property
    def stop_reason(self) -> str | None:
        """The first reason for a stop; or else the signal that the run is being saved for."""
        reason = self._progress.stop_reason
        return self._interruptions.signal if reason is None else reason

    @stop_reason.setter
    def stop_reason(self, stop_reason: str | None) -> None:
        self._progress.replace_stop(stop_reason)

    def request_stop(self, reason: str = "stop requested", *, final: bool = False) -> None:
        """End training at the next boundary that the loop offers. The first reason stays.

        Only a ``final`` stop outlasts a restart under `defaults` or ``Resume(keep_stop=True)``.
        If a callback asks for it, it lasts while that callback is in the list.
        """
        checks.instance("final", final, bool)
        StopRequests.of(self).request(str(reason), StopKind.FINAL if final else StopKind.TEMPORARY)

    # Phases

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
        own_controls = self._attached.own_controls
        if phase == "train" and controls is not None:
            Reuse.of(self).check_same_experiment(
                controls if own_controls is None else own_controls,
                starts_again=step == 0 and self.step > 0,
            )
        if total_steps is not None:
            self.total_steps = checks.whole_number("total_steps", total_steps, 0)
        self._phases.move(self, step, epoch)
        if controls is not None:
            self._attached.set_controls(as_controls(controls))
            SHUTDOWN.listen()  # a trainer may have installed handlers since the run opened
            if self.phase == "train" and own_controls is None:
                Startup.of(self).take_late_controls(self)
        self._phases.begin(self, phase, Opener.CALL if controls is None else Opener.TRAINER)

    def end(self, error: BaseException | None = None) -> None:
        """End the innermost phase. With ``error`` given, no other error is raised over it."""
        # The error may be a loader's, whose workers a signal has killed. That signal is obeyed
        # first, and what its handler raises, if anything, takes the error's place.
        raised: list[BaseException] = []
        if isinstance(error, Exception) and self.phase == "train":
            attempt(raised, EmergencySaves.of(self).after_error_between_steps, self)
        super().end(raised[0] if raised else error)
        raise_first(raised)

    # Loops

    def epochs(self, n: int) -> Iterator[int]:
        """Yield epoch numbers until ``n`` are complete in all, or training stops.

        The end of the loop's body is a safe point. If the body has no loop over `steps`, a long
        epoch would go without a save. So after 100 steps of such an epoch, each `record` is taken
        as a safe point too. A run that resumes from one of those starts the epoch again.
        """
        phase, loops = self._phases.require("epochs"), Loops.of(self)
        n = checks.whole_number("n", n, 0)
        return loops.training_epochs(self, n) if phase.trains else loops.evaluation_epochs(self, n)

    def end_epoch(self) -> None:
        """Count a whole epoch. Leave this out for one that a stop cut short."""
        super().end_epoch()
        if not Drivers.of(self).has(SafePointCalls):
            self._safe_points.reach(self)

    def steps(
        self, iterable: Iterable[Item] = _NO_DATA, skip_done: bool | str | None = None
    ) -> Iterator[Item]:
        """Yield the items, or without any `step`; in training, until a stop or ``total_steps``.

        After a `Resume`, it passes over the items that the run has already trained on. Pass
        ``skip_done=False`` for data that goes to the right place by itself, True to pass over them
        after `load_state_dict` too, or "fast" to keep a ``DataLoader`` from loading them.

        A resumed ``enumerate`` or ``islice`` counts from 0 again, so use `batch`. With "fast", the
        order is the same, but the random augmentations of a loader's workers may differ. A resume
        also restores the epoch of a sampler that has ``set_epoch``.

        The end of the loop's body is a safe point. Code before the loop runs again after a resume.
        If it draws random numbers, give the order of the data a generator of its own.
        """
        phase, loops = self._phases.require("steps"), Loops.of(self)
        skipping = None if skip_done is None else Skipping.from_argument(skip_done)
        if iterable is _NO_DATA:
            if not phase.trains:
                raise TypeError(f"steps() needs the data in the phase {self.phase!r}")
            iterable = StepCount(
                lambda: self.step, partial(loops.warn_if_nothing_is_recorded, self)
            )
        if phase.trains:
            return loops.training_steps(self, iterable, skipping)
        return loops.evaluation_steps(self, phase, iterable)

    def report(self, __mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Deliver, at once, results that belong to the current step without being one."""
        report = report_in(self._phases.require("report"), hold_row(__mapping, ABSENT, values)[0])
        self._windows.flush(self, True, report)
        self._safe_points.warn_if_report_is_unsaved(self)

    # Safe points

    def safe_point(self) -> None:
        """Say that a script restarted from here would do what this one is about to do.

        Snapshots and signals wait for it. Inside an evaluation or a callback it does nothing.
        """
        phase = self._progress.current
        if phase is None or ATTENTION.is_requested:
            phase = self._phases.require("safe_point")
        if phase.trains:
            self._safe_points.declare(self)

    def at_safe_point(self, function: Callable[..., object]) -> None:
        """Call ``function`` once at the next safe point, with the tracker if it takes an argument.

        Outside training it is called at once. If training fails first, it is never called.
        """
        work = checks.with_optional_argument("function", function, self)
        self._safe_points.wait_for_next(self, work)

    # Saved state

    def state_dict(self) -> dict[str, Any]:
        """Flush, and return the counters and the callbacks' state as JSON-safe data.

        In a group, this does not exchange the pending rows, so call `flush` on every rank first.
        """
        return SavedState.of(self).save(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. If the callbacks have changed, load those that match."""
        SavedState.of(self).load(self, state)
