"""Training's position, readable from any thread or process."""

from __future__ import annotations

import sys
import warnings

from stepsignal.core.callback import Callback
from stepsignal.core.protocols import FollowsPosition
from stepsignal.progress.shared_page import SharedPage
from stepsignal.rows.window import Window
from stepsignal.tracker import Tracker

# The indices of the numbers in the shared page. A stored total of 0 means that it is unknown.
_STEP, _EPOCH, _TOTAL_PLUS_ONE, _HAS_LOSS, _LOSS = range(5)


class LiveProgress(Callback, FollowsPosition):
    """A callback whose attributes show training's position.

    Hand it to a thread or pickle it into a process, and its attributes stay current there.

    The process must be of the same user, on the same machine. Under spawn, make it an attribute of
    the dataset, so that it is pickled. Each attribute is read whole, but two may be from different
    steps. On Linux and macOS, it holds two file descriptors until it is collected.
    """

    priority = 500  # after Resume, and before callbacks that read it

    def __init__(self) -> None:
        self._page = SharedPage()

    @property
    def step(self) -> int:
        tensorflow = sys.modules.get("tensorflow.python.framework.ops")
        if tensorflow is not None and tensorflow.inside_function():
            warnings.warn(
                "progress.step is read while TensorFlow traces a function, which freezes it; "
                "call stepsignal.adapters.tensorflow.step_tensor(progress) there instead",
                stacklevel=2,
            )
        return self._page.integers[_STEP]

    @property
    def epoch(self) -> int:
        return self._page.integers[_EPOCH]

    @property
    def total_steps(self) -> int | None:
        stored = self._page.integers[_TOTAL_PLUS_ONE]
        return stored - 1 if stored else None

    @property
    def loss(self) -> float | None:
        """The last training loss that was delivered, or None."""
        return self._page.floats[_LOSS] if self._page.integers[_HAS_LOSS] else None

    def step_cell(self) -> memoryview:
        return self._page.integers

    def on_position(self, tracker: Tracker) -> None:
        integers, total = self._page.integers, tracker.total_steps
        integers[_STEP], integers[_EPOCH] = tracker.step, tracker.epoch
        integers[_TOTAL_PLUS_ONE] = 0 if total is None else total + 1

    on_epoch_begin = on_epoch_end = on_end = on_position

    def on_begin(self, tracker: Tracker) -> None:
        self.on_position(tracker)
        self._publish_loss(tracker.latest.get("loss"))

    def on_window(self, tracker: Tracker, window: Window) -> None:
        if window.phase == "train" and "loss" in window:
            self._publish_loss(window.table.columns["loss"].values[-1])

    def _publish_loss(self, loss: object) -> None:
        if isinstance(loss, (int, float)):
            self._page.floats[_LOSS] = float(loss)
            self._page.integers[_HAS_LOSS] = 1
