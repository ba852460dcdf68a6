"""Warns of a loop in which the hook cannot record what the user expects."""

from __future__ import annotations

from typing import Any

from stepsignal.adapters.torch.shards import tensors_of
from stepsignal.core.progress import Progress, Warner
from stepsignal.layers.loops import NO_STEPS
from stepsignal.tracker import Tracker

# A GAN's other optimizer may rightly take many updates in a row. An optimizer that shares weights
# with the watched one takes only a few.
_IN_A_ROW = 1000
_IN_A_ROW_OF_SAME_WEIGHTS = 10


class LoopChecks:
    """Notices a missing loss, an ignored stop, steps that count twice, and a wrong optimizer."""

    def __init__(self, tracker: Tracker, optimizer: Any, has_criterion: bool) -> None:
        self._tracker, self._optimizer, self._has_criterion = tracker, optimizer, has_criterion
        self._training, self._warner = Progress.of(tracker).training, Warner.of(tracker)
        self._has_seen_stop = False
        #: The number of steps that training had recorded after the hook's last step, if any.
        self._recorded: int | None = None
        #: The number of updates by other optimizers since then, and the class of the last.
        self._strays, self._stray_name = 0, ""

    def before_record(self) -> None:
        if self._has_criterion and not self._training.added.has_loss:
            self._warn(
                "a step has no loss, because the criterion was not seen with gradients on; "
                "call it as criterion(...), and enter the hook before compiled code first runs"
            )
        if self._has_seen_stop:
            self._warn(
                f"a stop was requested ({self._tracker.stop_reason}), but the loop goes on; "
                "loop over tracker.steps(loader), or check tracker.stop_requested"
            )
        if self._recorded not in (None, self._training.recorded):
            self._warn(
                "something besides the hook records steps, so they count twice; "
                "give the hook further values with hook.add(...), not tracker.record(...)"
            )

    def after_record(self) -> None:
        self._recorded, self._strays = self._training.recorded, 0
        self._has_seen_stop = self._tracker.stop_requested

    def after_other_update(self, optimizer: Any) -> None:
        self._strays, self._stray_name = self._strays + 1, type(optimizer).__name__
        if self._strays == _IN_A_ROW or (
            self._strays == _IN_A_ROW_OF_SAME_WEIGHTS
            and set(tensors_of(optimizer)) & set(tensors_of(self._optimizer))
        ):
            self._warn_of_strays()

    def at_exit(self, kind: object, error: object, traceback: object) -> None:
        if error is None and self._recorded is None and self._strays:
            self._warn_of_strays()
        elif error is None and self._recorded is None and self._training.added.has_loss:
            problem = "the hook has seen losses, but no call of its optimizer's step"
            self._warn(f"no step is recorded: {problem}", NO_STEPS)

    def _warn_of_strays(self) -> None:
        self._warn(
            f"no step is recorded for {self._strays} updates in a row by another optimizer "
            f"({self._stray_name}) than the hook's ({type(self._optimizer).__name__}); give "
            "TrackerHook the one that the loop steps, and enter a new hook if that is replaced",
            NO_STEPS,
        )

    def _warn(self, message: str, key: str | None = None) -> None:
        self._warner.warn_once(key or message, message)
