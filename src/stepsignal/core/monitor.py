"""The base of callbacks that compute values from a window."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Callable, Sequence

from stepsignal.core.callback import Callback
from stepsignal.core.layer import Layers
from stepsignal.core.progress import Progress
from stepsignal.core.protocols import label_of
from stepsignal.rows.finite import are_finite, is_finite
from stepsignal.rows.names import refuse_reserved
from stepsignal.rows.queue import RowQueue
from stepsignal.rows.window import Window

if TYPE_CHECKING:
    from stepsignal.tracker import Tracker


class Monitor(Callback):
    """A callback that computes new values from each window. A subclass writes `measure`.

    That runs after the values of the ranks are merged, and before any trigger or sink.

    Monitors run by priority and then in list order, and each sees what the earlier ones have added.
    `measure` must not flush, report, or return a name that the window already has. A monitor that
    needs the controls also subclasses `Action`.
    """

    #: The phases whose windows it measures, of "train", "eval", "test", "predict" and "report".
    phases: Sequence[str] = ("train",)
    #: The names that it reads. One that never appears gets a warning.
    reads: Sequence[str] = ()
    #: The names that are counts. Without a rule in ``reduce``, they are summed.
    summed_names: Sequence[str] = ()
    #: Whether a `Rollback` restores its state too, so that it forgets the rows that are undone.
    rolls_back = False
    #: A function that returns seconds. With one, training windows have their ``timing``.
    clock: Callable[[], float] | None = None

    def measure(self, tracker: Tracker, window: Window) -> Mapping[str, Any] | None:
        """Return the values to add to the window, by name, or None.

        For each name, give either a value for every row, with None where a row has none, or one
        scalar, which goes to the last row.
        """
        return None

    def skipped_places(self, tracker: Tracker, window: Window, name: str) -> set[int]:
        """Return the indices in ``window[name]`` of the overflows that a loss scaler skipped."""
        values = window.table.columns[name].values
        has_overflow = window.phase == "train" and not are_finite(values)
        if has_overflow and Layers.of(tracker).ask("skips_updates", tracker):
            return {index for index, value in enumerate(values) if not is_finite(value)}
        return set()

    def promised_names(self, tracker: Tracker) -> set[str]:
        """Return the names that an adapter will report for this evaluation after it has ended."""
        phase = Progress.of(tracker).current
        return set() if phase is None else set(phase.promised_names)

    def add(self, tracker: Tracker, values: Mapping[str, Any]) -> None:
        """Add values to the step from ``on_step_end``, as `Tracker.add` does.

        A name that the step already has is refused.
        """
        refuse_taken(self, values, RowQueue.of(tracker).last_values() or {})
        tracker.add(values)


def listed(names: Sequence[str]) -> Sequence[str]:
    """Return the names without duplicates. A single string counts as one name."""
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def refuse_taken(monitor: Monitor, names: Any, taken: Any) -> None:
    """Raise if a monitor gives a name that is reserved, or that is among those ``taken``."""
    refuse_reserved(names)
    for name in names:
        if name in taken:
            raise ValueError(
                f"{label_of(monitor)} gives {name!r}, which is already recorded; drop one of them"
            )


def summed_names_of(callbacks: Sequence[Callback]) -> list[str]:
    """Return the names that the monitors among these callbacks treat as counts."""
    monitors = (callback for callback in callbacks if isinstance(callback, Monitor))
    return [name for monitor in monitors for name in listed(monitor.summed_names)]
