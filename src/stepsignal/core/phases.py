"""Begins and ends runs, phases and epochs. Whatever has begun also ends, even after an error.

A run is the outermost phase. Phases nest, as an evaluation does in training. A phase may also be
begun inside itself, as when a trainer's adapter begins "train" inside ``with tracker:``. The
callbacks then hear only of the outer one.
"""

from __future__ import annotations

from typing import Any

from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layers, Opener
from stepsignal.core.progress import Ending, Phase, Progress
from stepsignal.core.protocols import FollowsPosition, WatchesName
from stepsignal.core.windows import Windows
from stepsignal.rows.values import forget_layouts
from stepsignal.support.attention import ATTENTION
from stepsignal.support.errors import attempt, raise_first
from stepsignal.support.part import Part


class Phases(Part):
    def __init__(
        self, progress: Progress, dispatcher: Dispatcher, layers: Layers, windows: Windows
    ) -> None:
        self._progress = progress
        self._dispatcher = dispatcher
        self._layers = layers
        self._windows = windows
        self._followers = [one for one in dispatcher.callbacks if isinstance(one, FollowsPosition)]
        #: Where `record` stores the step for those callbacks. The list is changed in place.
        self.step_cells: list[memoryview] = []

    def require(self, call: str) -> Phase:
        """Return the current phase, or raise an error that names the ``call`` which needs one."""
        if ATTENTION.is_requested:
            self._layers.protection.wait_for_other_thread()
        phase = self._progress.current
        if phase is None:
            raise RuntimeError(f"{call}() was called outside a run; put it inside `with tracker:`")
        return phase

    def move(self, tracker: Any, step: int | None, epoch: int | None) -> None:
        """Set the step and the epoch, after a flush if that changes them. None leaves one alone."""
        progress = self._progress
        step = progress.step if step is None else step
        epoch = progress.epoch if epoch is None else epoch
        if (step, epoch) != (progress.step, progress.epoch):
            self._windows.flush(tracker)
            self._layers.call("position_set", epoch != progress.epoch)
            progress.step, progress.epoch = step, epoch
            if progress.current is not None:
                self._windows.reschedule(progress.current)
        for follower in self._followers:
            follower.on_position(tracker)

    # Beginning

    def begin(self, tracker: Any, name: str, opener: Opener) -> None:
        """Begin a phase, and the run too if none is open."""
        progress, outer = self._progress, self._progress.current
        if outer is None:
            self._open_run(tracker, name, opener)
        elif outer.name == name:
            self._layers.call("phase_reentered", tracker, progress.enter(name), opener)
            return
        elif name == "train" and progress.is_training:
            raise RuntimeError(f"cannot begin 'train' inside its own {outer.name!r}")
        else:
            self._windows.flush(tracker)
        phase = progress.enter(name)
        try:
            self._layers.call("phase_entered", tracker, phase, opener)
            phase.in_epoch = False  # until here, the layers could see how the last training ended
            self._windows.reschedule(phase)
            self._dispatcher.stage("on_begin", tracker, with_triggers=bool(phase.trains))
            if phase.trains:
                self._layers.call("training_begun", tracker)
            else:
                tracker.begin_epoch()
        except BaseException as error:
            self._layers.protection.run(self._end_phase, tracker, error)
            raise

    def _open_run(self, tracker: Any, name: str, opener: Opener) -> None:
        self._progress.replace_stop(None)
        forget_layouts()  # an earlier run's values may have been on another device
        self.step_cells[:] = [follower.step_cell() for follower in self._followers]
        self._layers.call("run_opening", tracker, name, opener)
        try:
            self._dispatcher.enter(with_sinks=self._layers.peers.has_sinks)
        except BaseException as error:
            errors: list[BaseException] = []
            self._close_run(errors, error)
            raise_first(errors, unless=error)
            raise
        for trigger in self._dispatcher.listeners.scheduled:
            trigger.on_change = self._windows.schedule.slow_path_at_next_step

    def note_first_step(self, tracker: Any) -> None:
        training = self._progress.training
        training.awaits_first_step = False
        functions, training.before_first_step = training.before_first_step, []
        if not self._progress.is_closing:
            for function in functions:
                function(tracker)
        self._layers.call("first_step", tracker)

    # Epochs

    def begin_epoch(self, tracker: Any, phase: Phase) -> None:
        if phase.in_epoch and not phase.trains:
            return  # an evaluation has begun its epoch by itself
        self._layers.call("epoch_beginning", phase)
        phase.in_epoch = True
        self._dispatcher.stage("on_epoch_begin", tracker)
        self._windows.skip_idle_time()

    def end_epoch(self, tracker: Any, phase: Phase) -> None:
        """Deliver the epoch's rows, count it, and call ``on_epoch_end``."""
        trains = bool(phase.trains)
        self._windows.flush(tracker, is_collective=trains)
        phase.in_epoch, phase.pass_began_at = False, phase.recorded
        self._progress.epoch += phase.trains
        self._layers.call("epoch_counted", phase)
        self._windows.reschedule(phase)
        self._dispatcher.stage("on_epoch_end", tracker, with_triggers=trains)
        # In a group, this shares a stop from that stage before the next epoch begins.
        self._windows.flush(tracker, is_collective=trains)

    # Ending

    def end(self, tracker: Any, error: BaseException | None) -> None:
        """End the innermost phase, if there is one. No other error is raised over ``error``."""
        self._layers.protection.run(self._end_innermost, tracker, error)

    def _end_innermost(self, tracker: Any, error: BaseException | None) -> None:
        progress, phase = self._progress, self._progress.current
        if phase is None:
            return
        if not progress.is_reentered:
            self._end_phase(tracker, error)
            return
        errors: list[BaseException] = []
        if phase.trains and error is None:
            self._layers.call_all(errors, "training_succeeded", tracker)
        self._leave(phase)
        attempt(errors, self._windows.flush, tracker)
        raise_first(errors, unless=error)

    def _end_phase(self, tracker: Any, error: BaseException | None) -> None:
        progress, phase = self._progress, self.require("end")
        errors: list[BaseException] = []
        if phase.trains:
            self._end_training(tracker, error, errors)
        else:
            self._end_evaluation(tracker, phase, error, errors)
        attempt(errors, self._windows.flush, tracker)  # for what `on_end` has reported
        self._layers.call_all(errors, "phase_ending", tracker, phase, error)
        if phase.trains and error is None and not errors:
            attempt(errors, self._check_training, tracker)
        self._leave(phase)
        if progress.current is None:
            self._close_run(errors, error or next(iter(errors), None))
        else:
            self._windows.reschedule(progress.current)
        raise_first(errors, unless=error)

    def _end_evaluation(
        self, tracker: Any, phase: Phase, error: BaseException | None, errors: list[BaseException]
    ) -> None:
        attempt(errors, self._windows.flush, tracker)
        if error is None and not errors and phase.in_epoch:
            attempt(errors, self.end_epoch, tracker, phase)
        attempt(errors, self._dispatcher.stage, "on_end", tracker)

    def _end_training(
        self, tracker: Any, error: BaseException | None, errors: list[BaseException]
    ) -> None:
        progress, layers, phase = self._progress, self._layers, self._progress.training

        def is_clean() -> bool:
            return error is None and not errors

        progress.ending = Ending.BEGUN
        layers.call_all(errors, "training_closing", error)
        attempt(errors, self._windows.flush, tracker, True)
        if is_clean() and phase.in_epoch and layers.ask("has_completed_epoch"):
            attempt(errors, self.end_epoch, tracker, phase)
        if is_clean():
            progress.ending = Ending.CLEAN
            layers.call_all(errors, "training_finishing", tracker)
        if phase.awaits_first_step:
            attempt(errors, self.note_first_step, tracker)
        with_triggers = is_clean() and not layers.ask("mutes_end_triggers")
        attempt(errors, self._dispatcher.stage, "on_end", tracker, with_triggers)
        succeeded = is_clean()
        if succeeded:
            layers.call_all(errors, "training_succeeded", tracker)
        layers.call_all(errors, "training_ended", succeeded)

    def _check_training(self, tracker: Any) -> None:
        """Warn of each name that something has waited for, and that never came."""
        self._windows.monitors.warn_of_absent_names(tracker)
        for trigger in self._dispatcher.triggers:
            if isinstance(trigger, WatchesName):
                trigger.warn_if_absent(tracker)
        self._layers.call("check_training", tracker)

    def _leave(self, phase: Phase) -> None:
        self._layers.call("phase_leaving", phase)
        self._progress.leave()

    def _close_run(self, errors: list[BaseException], error: BaseException | None) -> None:
        attempt(errors, self._dispatcher.exit, error)
        self.step_cells.clear()
        self._layers.call("run_closed", errors, error)
