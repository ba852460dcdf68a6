"""The trigger interface, and the triggers that follow the position of training."""

from __future__ import annotations

import math
from time import monotonic
from typing import TYPE_CHECKING, Any, Tuple, Union

from stepsignal.core import checks

if TYPE_CHECKING:
    from stepsignal.core.tracker import Tracker


class Trigger:
    """Decides when a callback acts. Override the moments you need, and return True to fire.

    The tracker asks a trigger once per moment, however many callbacks share it.
    """

    def start(self, tracker: Tracker) -> None:
        """Training begins."""

    def after_step(self, tracker: Tracker, previous_step: int) -> bool:
        """Training moved from ``previous_step`` to ``tracker.step``, perhaps by many steps."""
        return False

    def after_row(self, tracker: Tracker, row: dict[str, Any]) -> bool:
        """A train or report row is being delivered."""
        return False

    def after_epoch(self, tracker: Tracker) -> bool:
        """A training epoch is complete, and counted in ``tracker.epoch``."""
        return False

    def at_end(self, tracker: Tracker) -> bool:
        """Training ends without an error."""
        return False

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def __or__(self, other: TriggerLike) -> Trigger:
        return Either(self, as_trigger(other))

    def __ror__(self, other: TriggerLike) -> Trigger:
        return Either(as_trigger(other), self)

    def _parts(self) -> tuple[Trigger, ...]:
        return (self,)

    def _state_key(self) -> str:
        """Saved state goes back to the trigger that has the same key."""
        return type(self).__name__


TriggerLike = Union[Trigger, Tuple[float, str]]


class Either(Trigger):
    """Fires once at each moment at which any of its parts does."""

    def __init__(self, first: Trigger, second: Trigger) -> None:
        self._all = first._parts() + second._parts()

    def __repr__(self) -> str:
        return " | ".join(map(repr, self._all))

    def _parts(self) -> tuple[Trigger, ...]:
        return self._all


class Every(Trigger):
    """Fires when training reaches or crosses a multiple of ``n`` steps, epochs or seconds."""

    def __init__(self, n: float, unit: str = "step") -> None:
        unit = "step" if unit == "iteration" else unit
        self.unit = checks.one_of("unit", unit, ("step", "epoch", "second"))
        if unit == "second":
            self.n = checks.positive_number("n", n)
        else:
            self.n = checks.whole_number("n", n, 1)
        self._seconds = 0.0
        self._last_look = monotonic()

    def __repr__(self) -> str:
        return f"Every({self.n}, {self.unit!r})"

    def start(self, tracker: Tracker) -> None:
        self._last_look = _clock(tracker)

    def after_step(self, tracker: Tracker, previous_step: int) -> bool:
        if self.unit == "step":
            return tracker.step // self.n > previous_step // self.n
        if self.unit == "epoch":
            return False
        now = _clock(tracker)
        periods, self._seconds = divmod(self._seconds + now - self._last_look, self.n)
        self._last_look = now
        return periods > 0

    def after_epoch(self, tracker: Tracker) -> bool:
        return self.unit == "epoch" and tracker.epoch % self.n == 0

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._seconds} if self.unit == "second" else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seconds = state.get("seconds", 0.0)

    def _state_key(self) -> str:
        return f"Every {self.unit}"


def _clock(tracker: Tracker) -> float:
    """The ranks of a group must fire on the same step, so they go by one clock."""
    return tracker._team.seconds if tracker._team.together else monotonic()


class At(Trigger):
    """Fires when training reaches or crosses a step, or a fraction of ``total_steps``."""

    def __init__(self, step: int | None = None, *, fraction: float | None = None) -> None:
        if (step is None) == (fraction is None):
            raise ValueError(f"At takes a step or a fraction, got {step!r} and {fraction!r}")
        if fraction is not None and checks.positive_number("fraction", fraction) > 1:
            raise ValueError(f"fraction must be at most 1, got {fraction!r}")
        self.step = checks.optional_whole_number("step", step, 1)
        self.fraction = fraction

    def __repr__(self) -> str:
        return f"At({self.step})" if self.step else f"At(fraction={self.fraction})"

    def after_step(self, tracker: Tracker, previous_step: int) -> bool:
        return previous_step < (self.step or self._step_of_fraction(tracker)) <= tracker.step

    def _step_of_fraction(self, tracker: Tracker) -> int:
        if tracker.total_steps is None or self.fraction is None:
            raise ValueError(
                f"At(fraction={self.fraction}) needs a total; pass Tracker(total_steps=...)"
            )
        # Rounded first, because 0.07 * 100 is 7.000000000000001.
        return max(1, math.ceil(round(self.fraction * tracker.total_steps, 6)))


class AtEnd(Trigger):
    """Fires when training finishes, stops, or gets a SIGTERM between steps; not on an error."""

    def at_end(self, tracker: Tracker) -> bool:
        return True


def as_trigger(trigger: Any) -> Trigger:
    if isinstance(trigger, Trigger):
        return trigger
    if isinstance(trigger, tuple) and len(trigger) == 2:
        return Every(*trigger)
    raise TypeError(f"expected a trigger such as Every(100) or (1, 'epoch'), got {trigger!r}")
