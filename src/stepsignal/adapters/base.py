"""What the adapters for trainers have in common."""

from __future__ import annotations

import re
import warnings
from contextlib import ExitStack
from typing import Any, Callable, Iterable, Mapping, Sequence, TypeVar

from stepsignal.actions.decay import Decay
from stepsignal.actions.reshaping import suggesting_before_load
from stepsignal.actions.stored import SnapshotManager
from stepsignal.adapters import validation_data
from stepsignal.adapters.hooking import wrap
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.phases import Phases
from stepsignal.core.progress import Progress
from stepsignal.core.windows import Windows
from stepsignal.groups.group import Group
from stepsignal.layers.attached import Attached
from stepsignal.layers.config import Config
from stepsignal.layers.data import DataPosition
from stepsignal.layers.drivers import Drivers
from stepsignal.layers.protocols import TrainerState
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.validations import Validations
from stepsignal.replay.replay import Replay
from stepsignal.rows.additions import Accumulator, Additions
from stepsignal.rows.names import RESERVED, Values, flatten
from stepsignal.rows.queue import Report
from stepsignal.rows.rules import why_uncombinable
from stepsignal.rows.timing import Stopwatch
from stepsignal.rows.values import hold_row
from stepsignal.support import checks
from stepsignal.support.errors import attempt, raise_first
from stepsignal.tracker import Tracker

_Self = TypeVar("_Self", bound="Adapter")


def coming_step(tracker: Tracker) -> Additions:
    """Return the values added so far to the next training step, even during an evaluation."""
    return Progress.of(tracker).training.added


def record_steps(tracker: Tracker, count: int, last: Mapping[str, Any]) -> None:
    """Record ``count`` steps of which the framework shows only the last one's values.

    A loss that the user has added replaces the framework's.
    """
    phase = Progress.of(tracker).current
    if phase is not None and "loss" in phase.added.row:
        last = {name: value for name, value in last.items() if name != "loss"}
    # All three calls do the same, and each is cheaper than the one before it.
    if count != 1:
        tracker.record_loop(count, last=last)
    elif len(last) != 1 or "loss" not in last:
        tracker.record(last)
    else:
        tracker.record(loss=last["loss"])


def add_micro_batch(tracker: Tracker, held: Values) -> None:
    """Add a trainer's values for one micro-batch to the next training step.

    A number that has no rule in ``reduce`` is averaged over the micro-batches. A loss that the user
    adds replaces the trainer's losses.
    """
    added = coming_step(tracker)
    rules = Progress.of(tracker).rules
    values = dict(held)
    if "loss" in values:
        added.add_fallback_loss(values.pop("loss"))
    for name, value in values.items():
        if not (rules.get(name) or name in rules.weights or why_uncombinable(value, 1)):
            earlier = added.row.get(name)
            so_far = [*earlier.values, value] if type(earlier) is Accumulator else [value]
            values[name] = Accumulator("mean", so_far, [])
    added.add(values, 0)


def report_late(tracker: Tracker, held: Values) -> None:
    """Report values that some ranks may lack. In a group, they wait for the next exchange."""
    Windows.of(tracker).report_late(tracker, Phases.of(tracker).require("report"), held)


def leave_untimed(adapter: Adapter, owner: Any, method: str) -> None:
    """Keep the time spent in ``owner.method`` out of the training speed, if that is measured.

    It is meant for the methods with which a trainer saves checkpoints or evaluates.
    """
    stopwatch = Stopwatch.find(adapter.tracker)
    if stopwatch is not None:
        wrap(adapter.undo, owner, method, stopwatch.call_untimed)


def saves_best(tracker: Tracker) -> bool:
    """Return whether this is rank 0, and has a `Snapshot` that an `Improved` fires."""
    return Ranks.of(tracker).rank == 0 and validation_data.has_best_snapshot(tracker)


def without_prefix(pattern: str, metrics: Mapping[str, Any]) -> Values:
    """Strip a first word that matches ``pattern`` from the names, unless two would then collide."""
    short = {re.sub(f"^({pattern})[_/](?=.)", "", name): metrics[name] for name in metrics}
    return short if len(short) == len(metrics) else dict(metrics)


class Adapter:
    """The base of a trainer's callback. As a context manager, it ends the phases that it began.

    Call `begin_training` when the trainer starts, and move the trainer to the tracker's position if
    that returns True. A `TrainerLoop` then turns its batches into steps and epochs. Put an
    evaluation between `begin_phase` and `end_phase`, and give its metrics to `report_evaluation`.

    Attributes:
        undo: An ``ExitStack`` that closes with the outermost phase, for changes to the trainer.
    """

    def __init__(self, tracker: Tracker) -> None:
        checks.instance("tracker", tracker, Tracker)
        self.tracker = tracker
        # Every step uses these, so they are kept within one look-up.
        self._progress, self._drivers = Progress.of(tracker), Drivers.of(tracker)
        #: Undoes the adapter's changes to the trainer. It closes when the outermost phase ends.
        self.undo = ExitStack()
        #: The values of the reports that wait for the trainer to come to rest. If it fails first,
        #: they are still written, but no trigger reads them.
        self.waiting_reports: list[Mapping[str, Any]] = []
        #: For each open phase, what ``tracker.native`` was before it began.
        self._outer_natives: list[Any] = []
        #: For each open ``with`` block, how many phases were open when it was entered.
        self._open_on_entry: list[int] = []
        #: The logged names whose values could not be held, and that have had their warning.
        self._left_out: set[str] = set()
        #: The step at which training was first known to have to end.
        self._stopping_at: int | None = None

    def __enter__(self: _Self) -> _Self:
        self._open_on_entry.append(len(self._outer_natives))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end_phases(error, keep=self._open_on_entry.pop())

    @property
    def is_running(self) -> bool:
        return bool(self._outer_natives)

    def join(self, group: Group) -> None:
        """Use the trainer's processes, unless the tracker has been given a group."""
        if type(self.tracker.group) is Group and group.size > 1:
            if self.tracker.phase is not None:
                raise RuntimeError(
                    "this run was opened before the trainer's processes; let the adapter open "
                    "it, or pass Tracker(group=DistributedGroup())"
                )
            self.tracker.group = group

    def offer_config(self, settings: Mapping[str, Any], may_have_drifted: bool = False) -> None:
        """Make the trainer's arguments the run's config, if the user gave none.

        Call it before `begin_training`. Pass ``may_have_drifted`` if training may have changed the
        settings, as it does a learning rate. An earlier config is then kept in their place.
        """
        Config.of(self.tracker).offer(settings, may_have_drifted)

    def begin_training(
        self, native: Any, *, trainer_states: Sequence[TrainerState] = (), **position: Any
    ) -> bool:
        """Begin training, and return whether `Resume` has set a position for the trainer to follow.

        It takes the keywords of `Tracker.begin`. From here on, saving waits for `safe_point`.
        ``trainer_states`` are saved and loaded along with the model, by whichever controls.
        """
        self._stopping_at = None
        attached = Attached.of(self.tracker)
        attached.trainer_states = trainer_states
        try:
            if trainer_states and self._catch_up_with_actions(trainer_states):
                position.update(step=None, epoch=None)
            self.begin_phase("train", native, **position)
        except BaseException:
            attached.trainer_states = ()
            raise
        self._drivers.declare_safe_points()
        return Resumes.of(self.tracker).is_just_resumed

    def _catch_up_with_actions(self, trainer_states: Sequence[TrainerState]) -> bool:
        """Do for the trainer what the actions did before it came, inside ``with tracker:``.

        They prepare that early if the tracker has controls of its own. Return whether a `Resume`
        has loaded a snapshot then.
        """
        tracker = self.tracker
        if tracker.phase != "train" or Attached.of(tracker).own_controls is None:
            return False
        for callback in Dispatcher.of(tracker).callbacks:
            if isinstance(callback, Decay):
                for state in trainer_states:
                    state.check_decay(callback.name)
        manager = SnapshotManager.find(tracker)
        if not (manager and manager.resumed_from and Resumes.of(tracker).is_just_resumed):
            return False
        (operation, path), manager.resumed_from = manager.resumed_from, None
        with suggesting_before_load():
            for state in trainer_states:
                state.restore(operation, path)
        return True

    def count_epochs_with(self, epochs_done: Callable[[], float]) -> None:
        """Take the epochs done, with their fraction, from a trainer whose batches cross epochs.

        Otherwise the fraction is ``tracker.batch`` over the size that `batches_done` was given.
        """
        DataPosition.of(self.tracker).count_epochs_with(epochs_done, self.undo)

    def batches_done(self, size: int | None) -> int:
        """Return how many of an epoch's ``size`` batches a resumed trainer must skip.

        Call it after `begin_training`. If the snapshot was made with other data or another number
        of ranks, it warns and returns 0.
        """
        resumes = Resumes.of(self.tracker)
        position = DataPosition.of(self.tracker)
        if resumes.is_just_resumed and not self.tracker.stop_requested:
            position.check_pass(size, in_epoch=True)
        position.set_pass_size(size)
        return self.tracker.batch if resumes.is_just_resumed else 0

    def before_pass(self, skipping: bool) -> None:
        """Note that the data is about to draw its order.

        Pass ``skipping`` if this is a resumed epoch whose finished batches will be skipped.
        """
        Replay.of(self.tracker).before_pass(self.tracker.controls, skipping)

    def after_skipping(self) -> None:
        """Restore the snapshot's random state, once the finished batches have been skipped."""
        Replay.of(self.tracker).after_skipping(self.tracker.controls)

    def begin_phase(self, phase: str, native: Any, **position: Any) -> None:
        """Begin the phase, with ``native`` as ``tracker.native``."""
        outer, self.tracker.native = self.tracker.native, native
        # This comes before `begin`, because a callback may run an evaluation as the phase begins.
        self._outer_natives.append(outer)
        try:
            self.tracker.begin(phase, **position)
        except BaseException:
            self._outer_natives.pop()
            raise

    def begin_evaluation(
        self, native: Any, data: Sequence[Any] = (), weights: Iterable[Any] = ()
    ) -> None:
        """Begin the phase "eval" or "test", for an evaluation that may come outside training.

        After a training that had validations, no trigger reads the evaluation's results. It is then
        a test, unless ``data`` lists the very objects that the validations were given. It is also a
        test if its ``weights`` are not the ones that a snapshot for its score would hold.
        """
        is_muted = Validations.of(self.tracker).follows_validated_training
        if data and not is_muted:
            validation_data.remember(self.tracker, data)
        phase = validation_data.phase_of_evaluation(self.tracker, data)
        is_other_model = validation_data.is_other_model(self.tracker, weights)
        self.begin_phase("test" if is_other_model else phase, native)
        if is_muted:
            self._progress.mute_evaluation(is_test=False)

    def set_batch(self, batches: int, with_next_record: bool = True) -> None:
        """Set ``tracker.batch``, for a trainer whose batches are not its steps.

        With ``with_next_record``, the count reaches ``batches`` only when the next step is
        recorded.
        """
        DataPosition.of(self.tracker).set_batch(batches, with_next_record)

    def safe_point(self) -> None:
        """Note that the trainer has finished a step or an epoch, so the run may be saved.

        The trainer must leave the model alone until its next step. At the step where training must
        end, saving waits for the end itself: a resumed trainer that has nothing left to train would
        not run the last validation.
        """
        progress = self._progress
        if self._stopping_at is None and progress.must_end:
            self._stopping_at = progress.step
        if self._stopping_at != progress.step:
            self.tracker.safe_point()
        self._drivers.note_idle()

    def end_phase(self, error: BaseException | None = None) -> None:
        outer = self._outer_natives.pop()
        try:
            if error is not None and not self._outer_natives:
                attempt([], self._write_waiting_reports)  # the trainer's error is the one to raise
            self.tracker.end(error)
        finally:
            if self._outer_natives:
                self.tracker.native = outer
            else:
                self.undo.close()

    def _write_waiting_reports(self) -> None:
        waiting = [*self.waiting_reports]
        self.waiting_reports.clear()
        if self.tracker.group.size > 1:
            return  # the other ranks would not join this exchange
        for values in waiting:
            report = Report(self.recordable(flatten(values)), steers=False, is_of_evaluation=False)
            Windows.of(self.tracker).flush(self.tracker, is_collective=True, report=report)

    def end_phases(self, error: BaseException | None = None, keep: int = 0) -> None:
        """End the phases that this adapter has begun, except for the ``keep`` outermost."""
        errors: list[BaseException] = []
        while len(self._outer_natives) > keep:
            attempt(errors, self.end_phase, error)
        raise_first(errors)

    def end_stale_phases(self) -> None:
        """End the phases of an earlier training that failed without telling its callbacks."""
        self.end_phases(RuntimeError("the training before this one did not end"))

    def report_evaluation(self, metrics: Mapping[str, Any]) -> None:
        """Report each metric as ``eval/<name>``, or during a test as `report_test` does."""
        phase = self._progress.current
        if phase is not None and phase.is_test:
            self.report_test(metrics)
        else:
            self.tracker.report(self.recordable(flatten({"eval": metrics})))

    def report_test(self, metrics: Mapping[str, Any]) -> None:
        """Report each metric as ``test/<name>``, without a leading ``test_``.

        No trigger reads these values.
        """
        values = self.recordable(flatten({"test": without_prefix("test", flatten(metrics))}))
        # This also keeps what `Averages` reports from the triggers.
        self._progress.mute_evaluation(is_test=True)
        report = Report(values, steers=False, is_of_evaluation=False)
        Phases.of(self.tracker).require("report")
        Windows.of(self.tracker).flush(self.tracker, is_collective=True, report=report)

    def recordable(self, logged: Mapping[str, Any]) -> Values:
        """Return a framework's logged values, held and ready to be recorded.

        A reserved name gets the prefix ``logged/``. A value of a type that the tracker cannot hold
        is left out, with one warning for each name.
        """
        values = logged
        if not RESERVED.isdisjoint(logged):
            values = {f"logged/{key}" if key in RESERVED else key: logged[key] for key in logged}
        try:
            return hold_row(values)[0]
        except TypeError:
            pass
        held = {}
        for name, value in values.items():
            try:
                held.update(hold_row({name: value})[0])
            except TypeError as problem:
                if name not in self._left_out:
                    self._left_out.add(name)
                    warnings.warn(f"{problem}. It is left out.", stacklevel=2)
        return held
