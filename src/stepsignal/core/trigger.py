"""The trigger interface."""

from __future__ import annotations

import math
import numbers
from typing import TYPE_CHECKING, Any, Tuple, Union

from stepsignal.core.epoch_marks import Listed, Multiples
from stepsignal.core.layer import Layers
from stepsignal.core.protocols import (
    FiresByClock,
    FollowsSchedule,
    KnowsNextStep,
    Labelled,
    Moments,
    WatchesName,
)
from stepsignal.core.watched import WatchedName
from stepsignal.support import checks

if TYPE_CHECKING:
    from stepsignal.tracker import Tracker

#: A trigger that is due within this time is checked at every step.
_NEAR_SECONDS = 60


class Trigger:
    """Decides when a callback acts. Override the moments you need, and return True to fire.

    The tracker checks a trigger once per moment, however many callbacks share it.

    A trigger or a monitor that is given to a second tracker starts afresh there. Two open trackers
    cannot share one that has a state.
    """

    def start(self, tracker: Tracker) -> None:
        """Called when training begins."""

    def after_step(self, tracker: Tracker, previous_step: int) -> bool:
        """Return whether to fire after training moved from ``previous_step`` to ``tracker.step``.

        It may have moved by many steps.
        """
        return False

    def after_row(self, tracker: Tracker, row: dict[str, Any]) -> bool:
        """Return whether to fire at a train or report row that is being delivered."""
        return False

    def after_epoch(self, tracker: Tracker) -> bool:
        """Return whether to fire after a training epoch, which ``tracker.epoch`` already counts."""
        return False

    def at_end(self, tracker: Tracker) -> bool:
        """Return whether to fire when training ends without an error, or a signal will end it."""
        return False

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def __or__(self, other: TriggerLike) -> Trigger:
        return Either(self, as_trigger(other))

    def __ror__(self, other: TriggerLike) -> Trigger:
        return Either(as_trigger(other), self)


TriggerLike = Union[Trigger, Tuple[float, str]]


class Either(Trigger):
    """Fires once at each moment at which any of its parts does.

    The tracker checks the parts directly. The methods here are for a user's trigger that wraps
    an `Either`.
    """

    def __init__(self, first: Trigger, second: Trigger) -> None:
        self.parts: tuple[Trigger, ...] = tuple(
            {id(part): part for part in parts_of(first) + parts_of(second)}.values()
        )

    def __repr__(self) -> str:
        return " | ".join(map(repr, self.parts))

    def start(self, tracker: Tracker) -> None:
        self._call_parts("start", tracker)

    def after_step(self, tracker: Tracker, previous_step: int) -> bool:
        return self._call_parts("after_step", tracker, previous_step)

    def after_row(self, tracker: Tracker, row: dict[str, Any]) -> bool:
        return self._call_parts("after_row", tracker, row)

    def after_epoch(self, tracker: Tracker) -> bool:
        return self._call_parts("after_epoch", tracker)

    def at_end(self, tracker: Tracker) -> bool:
        return self._call_parts("at_end", tracker)

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for part, saved in zip(self.parts, state.get("parts", ())):
            part.load_state_dict(saved)

    def _call_parts(self, method: str, *arguments: Any) -> bool:
        # A list, because every part must be called, even after one has fired.
        answers = [getattr(part, method)(*arguments) for part in self.parts]
        return any(answers)


# It is here and not in triggers/, because `as_trigger` needs it.
class Every(Trigger, Labelled, KnowsNextStep, FollowsSchedule, FiresByClock, WatchesName):
    """Fires when training reaches or crosses a multiple of ``n`` steps, epochs or seconds.

    A pair such as ``(1, "epoch")`` stands for it wherever a trigger is expected. Epochs may be
    fractional, as in ``Every(0.5, "epoch")``.

    With 4 steps in each device call, ``Every(10)`` fires at 12, 20, 32 and 40. A whole number of
    epochs fires after that epoch's validation. A fraction needs the epoch's length, from the data
    or the trainer. In a group, seconds go by rank 0's clock.

    Args:
        at_start: Also fire before the first step of a new run.
        of: Count this recorded value, such as "tokens/total", in place of a unit.
    """

    _only_watches_clock = True

    def __init__(
        self, n: float, unit: str = "step", *, at_start: bool = False, of: str | None = None
    ) -> None:
        unit = "step" if unit == "iteration" else unit
        self.unit = checks.one_of("unit", unit, ("step", "epoch", "second"))
        checks.instance("at_start", at_start, bool)
        self.at_start, self.of = at_start, of
        if of is not None:
            if unit != "step":
                raise ValueError(f"Every takes a unit or `of`, got {unit!r} and {of!r}")
            self.unit = "value"
            self._watched = WatchedName(of, "Every")
            self._multiple = 0.0
            # Set on this instance only, since a trigger with this method is shown every row.
            vars(self).update(after_row=self._after_value)
        is_fractional = self.unit == "epoch" and not isinstance(n, numbers.Integral)
        if self.unit in ("second", "value") or is_fractional:
            self.n = checks.positive_number("n", n)
        else:
            self.n = checks.whole_number("n", n, 1)
        self._epochs = Multiples(self.n) if self.unit == "epoch" else Listed(())
        self._seconds = 0.0
        self._last_time: float | None = None

    def __repr__(self) -> str:
        if self.of:
            return f"Every({self.n:g}, of={self.of!r})"
        return f"Every({self.n}, {self.unit!r})"

    def start(self, tracker: Tracker) -> None:
        self._last_time = Layers.of(tracker).peers.clock()
        self._epochs.start(tracker)

    def after_step(self, tracker: Tracker, previous_step: int) -> bool:
        if self.unit == "step":
            return tracker.step // self.n > previous_step // self.n
        if self.unit != "second":
            return self._epochs.after_step(tracker)
        now = Layers.of(tracker).peers.clock()
        elapsed = 0.0 if self._last_time is None else now - self._last_time
        periods, self._seconds = divmod(self._seconds + elapsed, self.n)
        self._last_time = now
        return self.note_firing(tracker.step, periods > 0)

    def _after_value(self, tracker: Tracker, row: dict[str, Any]) -> bool:
        if self.of not in row:
            self._watched.note_row_without(tracker, row)
            return False
        before, value = self._multiple, self._watched.number_in(row, self)
        if math.isfinite(value):
            self._multiple = self._multiple_in(value)
        return self._multiple > before

    def _multiple_in(self, value: float) -> float:
        return round(value / self.n, 12) // 1  # rounded first, because 0.3 / 0.1 is below 3

    def warn_if_absent(self, tracker: Tracker) -> None:
        if self.of is not None:
            self._watched.warn_if_absent(tracker)

    def next_step(self, tracker: Tracker) -> float:
        if self.unit == "step":
            return (tracker.step // self.n + 1) * self.n
        if self.unit != "second":
            return tracker.step + 1 if self._epochs.has_fractions else math.inf
        # Without a next step, this is checked only when the timer goes off, by each rank's own
        # clock. That is enough only in a single process, and while the time is far off.
        is_near = self.n - self._seconds < _NEAR_SECONDS or Layers.of(tracker).peers.is_together
        return tracker.step + 1 if is_near else math.inf

    def after_epoch(self, tracker: Tracker) -> bool:
        return self._epochs.includes(tracker.epoch)

    def moments_up_to(
        self, tracker: Tracker, step: int, epoch: int, epochs_done: float | None
    ) -> Moments:
        if self.unit == "step":
            return Moments(steps=range(int(self.n), step + 1, int(self.n)))
        if self.unit == "value":  # a branch has its parent's count
            return Moments(rows=int(self._multiple))
        return self._epochs.moments_up_to(step, epoch, epochs_done)

    def state_dict(self) -> dict[str, Any]:
        if self.of:
            return {"reached": self._multiple * self.n}
        return {"seconds": self._seconds} if self.unit == "second" else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seconds = state.get("seconds", 0.0)
        self._multiple = self._multiple_in(state.get("reached", 0))

    def state_label(self) -> str:
        return f"Every {self.of or self.unit}"


def parts_of(trigger: Trigger) -> tuple[Trigger, ...]:
    return trigger.parts if isinstance(trigger, Either) else (trigger,)


def as_trigger(trigger: Any) -> Trigger:
    if isinstance(trigger, Trigger):
        return trigger
    if isinstance(trigger, tuple) and len(trigger) == 2:
        return Every(*trigger)
    raise TypeError(f"expected a trigger such as Every(100) or (1, 'epoch'), got {trigger!r}")
