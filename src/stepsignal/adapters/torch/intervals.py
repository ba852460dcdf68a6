"""Works out how often a scheduler would have stepped by a snapshot that does not say.

A scheduler does not know whether its loop steps it after each update or after each epoch. That is
its **interval**. A trainer tells it, and a loop of the user's tells it with `Stepped`.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, TypeVar

from torch.utils.weak import WeakIdKeyDictionary

from stepsignal.adapters.torch.prepared import unprepared
from stepsignal.layers.protocols import Position

Scheduler = TypeVar("Scheduler")


class Interval(NamedTuple):
    #: A snapshot has this text. Schedulers with the same text have stepped equally often.
    name: str
    steps_until: Callable[[Position], int]


EACH_STEP = Interval("step", lambda position: position.step)
_EACH_EPOCH = Interval("epoch", lambda position: position.epoch)
_INTERVALS: Any = WeakIdKeyDictionary()


def Stepped(scheduler: Scheduler, every: str) -> Scheduler:
    """Say that the loop steps this scheduler after every ``"step"``, or after every ``"epoch"``.

    This returns the scheduler itself. A branch needs it to find its place on the scheduler's curve
    if the parent had no scheduler, or stepped its own at another interval.
    """
    if every not in ("step", "epoch"):
        raise ValueError(f'every must be "step" or "epoch", got {every!r}')
    if not hasattr(scheduler, "step"):
        raise TypeError(f"scheduler must be a learning rate scheduler, got {scheduler!r}")
    note_interval(unprepared(scheduler), EACH_STEP if every == "step" else _EACH_EPOCH)
    return scheduler


def note_interval(scheduler: Any, interval: Interval) -> None:
    _INTERVALS[scheduler] = interval


def name_of_interval(scheduler: Any) -> str | None:
    return _INTERVALS[scheduler].name if scheduler in _INTERVALS else None


def steps_due(
    scheduler: Any, summary: Mapping[str, Any] | None, position: Position | None
) -> int | None:
    """Return how often the scheduler must have stepped, or None if nothing tells.

    ``summary`` is what the snapshot says of its scheduler of the same name, if it has one.
    """
    interval = _INTERVALS.get(scheduler) if position else None
    # A scheduler that goes by scores has only counted those.
    is_counted = summary and "ReduceLROnPlateau" not in summary["kind"]
    if summary and is_counted and (interval is None or interval.name == summary.get("interval")):
        return int(summary["position"])
    if position is None:
        return None
    if interval is None and not (position.has_epochs and position.step):
        interval = EACH_STEP
    return None if interval is None else interval.steps_until(position)
