"""The callback that sends Ascend's progress signal from any framework."""

from __future__ import annotations

import warnings

from stepsignal.core.callback import Callback
from stepsignal.progress import ascend_signal as signal
from stepsignal.rows.window import Window
from stepsignal.tracker import Tracker


class AscendEnvironment(Callback):
    """A callback that keeps ``STEP_NOW`` current and ``LOSS_NOW`` at the last delivered loss.

    ``TOTAL_STEP`` and ``TARGET_LOSS`` come from the tracker. All stay set when training ends.
    """

    def __init__(self) -> None:
        self._warned = False

    def on_begin(self, tracker: Tracker) -> None:
        if tracker.phase == "train":
            signal.publish(signal.LOSS_NOW, str(signal.NO_LOSS_YET))
            if tracker.target_loss is not None:
                signal.publish(
                    signal.TARGET_LOSS, signal.loss_text("target_loss", tracker.target_loss)
                )
            self._publish_position(tracker)

    def on_step_begin(self, tracker: Tracker) -> None:
        if tracker.phase == "train":
            self._publish_position(
                tracker
            )  # a restore may have moved the position since the last step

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

    def _publish_position(self, tracker: Tracker) -> None:
        if tracker.total_steps is not None:
            signal.publish(signal.TOTAL_STEP, signal.step_text("total_steps", tracker.total_steps))
        signal.publish(signal.STEP_NOW, signal.step_text("the step", tracker.step))
