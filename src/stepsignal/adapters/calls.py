"""Tells a restarted script where each of its calls of ``fit`` stands.

Under Keras and MindSpore, each call counts its epochs from 0 or from ``initial_epoch``, while the
tracker keeps counting across calls. So the tracker's state keeps its *lead* over each call: the
steps and epochs by which its own count is ahead of the call's.
"""

from __future__ import annotations

from stepsignal.layers.stages import Stages
from stepsignal.support.part import LazyPart
from stepsignal.tracker import Tracker


class _CallCounter(LazyPart):
    """Numbers a tracker's calls of ``fit``, which may come through different adapters."""

    def __init__(self) -> None:
        self._calls = 0

    def count(self) -> int:
        self._calls += 1
        return self._calls


class Call:
    """One call of ``fit``, which ends at the epoch ``epochs`` of its own count."""

    def __init__(self, tracker: Tracker, epochs: int) -> None:
        self._number = _CallCounter.of(tracker).count()
        self._stages = Stages.of(tracker)
        self._epochs = epochs

    def _saved(self, offset: int = 0) -> list[int] | None:
        """Return what was noted for this call, or for the one ``offset`` calls later.

        That is the lead in steps, the lead in epochs, and the epoch at which the call ends.
        """
        return self._stages.notes.get(f"call {self._number + offset}")

    def note_lead(self, steps: int, epochs: int) -> None:
        """Note that the call begins afresh, with the tracker this many steps and epochs ahead."""
        self._stages.notes[f"call {self._number}"] = [steps, epochs, self._epochs]
        self._stages.notes.pop(f"call {self._number + 1}", None)

    def note_resume(self) -> None:
        """Note that a resumed call trains on, so that what was noted of later calls is void."""
        self.note_lead(*self.lead)

    @property
    def lead(self) -> tuple[int, int]:
        steps, epochs, _ = self._saved() or (0, 0, 0)
        return steps, epochs

    @property
    def is_new(self) -> bool:
        """Return whether the resumed run had not reached this call."""
        return self._saved() is None and self._saved(-1) is not None

    @property
    def is_over(self) -> bool:
        """Return whether the resumed run had begun the next call, perhaps after an early stop."""
        saved = self._saved()
        if saved is None:
            return False
        _, _, last_epoch = saved
        return last_epoch == self._epochs and self._saved(1) is not None
