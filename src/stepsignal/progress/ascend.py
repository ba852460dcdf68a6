"""The callback that sends Ascend's progress signal from any framework."""

from __future__ import annotations

import warnings

from stepsignal.core.callback import Callback
from stepsignal.core.progress import Progress
from stepsignal.core.protocols import FollowsPosition
from stepsignal.progress import ascend_signal as signal
from stepsignal.rows.window import Window
from stepsignal.tracker import Tracker


class AscendEnvironment(Callback, FollowsPosition):
    """A callback that keeps ``STEP_NOW`` current and ``LOSS_NOW`` at the last delivered loss.

    ``TOTAL_STEP`` and ``TARGET_LOSS`` come from the tracker. All four are set as soon as the
    tracker is made, since the runtime wants them for its first graph, and stay set after training.

    With a plain session, make the tracker before you run the initializer, and open it afterwards.

    The runtime reads the variables before each graph run. Under
    ``accelerate_train_mode="fast|step|0.9"`` it switches to full precision once ``STEP_NOW``
    reaches 0.9 of ``TOTAL_STEP``, or is within one device loop of it. Under ``"fast|loss|1.05"`` it
    switches once ``LOSS_NOW`` is at most 1.05 times ``TARGET_LOSS``. A step must be below 2**32,
    and a loss that is not finite leaves the last one standing.

    glibc keeps every value that an environment variable has had, so the process grows slowly with
    its steps.
    """

    def __init__(self) -> None:
        self._warned = False

    def step_cell(self) -> memoryview:
        return memoryview(bytearray(8)).cast("q")  # nothing reads it, since the signal is text

    def on_position(self, tracker: Tracker) -> None:
        if tracker.phase is None and not Progress.of(tracker).training.recorded:
            self._publish_start(tracker)

    def on_begin(self, tracker: Tracker) -> None:
        if tracker.phase == "train":
            self._publish_start(tracker)

    def on_step_begin(self, tracker: Tracker) -> None:
        if tracker.phase == "train":  # a restore may have moved the position since the last step
            self._publish_position(tracker)

    def on_step_end(self, tracker: Tracker) -> None:
        if tracker.phase != "train":
            return
        self._publish_position(tracker)
        if tracker.total_steps is None and tracker.target_loss is None and not self._warned:
            self._warned = True
            warnings.warn(
                "the Ascend runtime needs a total or a target; "
                "pass Tracker(total_steps=...) or Tracker(target_loss=...)",
                stacklevel=2,
            )

    def on_window(self, tracker: Tracker, window: Window) -> None:
        if window.phase == "train" and "loss" in window:
            signal.publish_loss(window.table.columns["loss"].values[-1])

    def _publish_start(self, tracker: Tracker) -> None:
        signal.publish(signal.LOSS_NOW, str(signal.NO_LOSS_YET))
        if tracker.target_loss is not None:
            signal.publish(signal.TARGET_LOSS, signal.loss_text("target_loss", tracker.target_loss))
        self._publish_position(tracker)

    def _publish_position(self, tracker: Tracker) -> None:
        if tracker.total_steps is not None:
            signal.publish(signal.TOTAL_STEP, signal.step_text("total_steps", tracker.total_steps))
        signal.publish(signal.STEP_NOW, signal.step_text("the step", tracker.step))
