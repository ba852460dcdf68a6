"""Notices a loop that updates with an optimizer other than the one that the hook watches."""

from __future__ import annotations

from typing import Any, Callable

from stepsignal.adapters.torch.shards import tensors_of

# A GAN's other optimizer may rightly take many updates in a row. An optimizer that shares weights
# with the watched one takes only a few.
_IN_A_ROW = 1000
_IN_A_ROW_OF_SAME_WEIGHTS = 10


class StrayUpdates:
    """Counts the updates by other optimizers, and warns when there are too many in a row."""

    def __init__(self, optimizer: Any, warn: Callable[[str], None]) -> None:
        self._optimizer, self._warn = optimizer, warn
        #: The number of updates by other optimizers since the watched one last updated.
        self.count = 0
        self._last_name = ""

    def note(self, optimizer: Any) -> None:
        self.count += 1
        self._last_name = type(optimizer).__name__
        if self.count == _IN_A_ROW or (
            self.count == _IN_A_ROW_OF_SAME_WEIGHTS
            and set(tensors_of(optimizer)) & set(tensors_of(self._optimizer))
        ):
            self._warn(self.problem())

    def problem(self) -> str:
        return (
            f"no step is recorded for {self.count} updates in a row by another optimizer "
            f"({self._last_name}) than the hook's ({type(self._optimizer).__name__}); give "
            "TrackerHook the one that the loop steps, and enter a new hook if that is replaced"
        )
