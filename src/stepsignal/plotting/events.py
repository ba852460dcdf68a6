"""Finds in a run's meta file where it was saved, resumed and stopped."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

from stepsignal.storage.runfile.meta import KILLED, RUNNING, Meta, Status
from stepsignal.support.stops import FINISHED, INTERRUPTED

SAVED, RESUMED, ROLLED_BACK, STOPPED = "saved", "resumed", "rolled back", "stopped"
_MOST_OF_A_KIND = 100


class Event(NamedTuple):
    step: int
    kind: str
    text: str


def events_in(meta: Meta, last_step: int) -> Iterator[Event]:
    """Yield the events of the run whose rows end at ``last_step``."""
    starts = _own_starts(meta)
    for before, start in zip([{}, *starts], starts):
        yield from _saves(start)
        yield from _resume(start, before)
        yield from _stop(start, is_last=start is starts[-1])
    has_no_end = starts and "last_step" not in starts[-1]
    if has_no_end and meta.status and meta.status.state == INTERRUPTED:
        yield Event(last_step, STOPPED, str(meta.status))


def _saves(start: dict[str, Any]) -> Iterator[Event]:
    snapshots = start.get("snapshots")
    for step in map(_step, snapshots if isinstance(snapshots, list) else ()):
        if step is not None:
            yield Event(step, SAVED, SAVED)


def _resume(start: dict[str, Any], before: dict[str, Any]) -> Iterator[Event]:
    """Yield the event of a start that has resumed or branched, and has then taken a step."""
    first, last = _step(start.get("first_step")), _step(start.get("last_step"))
    # A script that calls its trainer twice has two starts, and has not resumed anything.
    is_same_process = all(before.get(key) == start.get(key) for key in ("host", "pid"))
    is_next_call = is_same_process and before.get("state") == FINISHED
    if first and first != last and (start.get("has_resumed") or not is_next_call):
        yield Event(first, RESUMED, "branched" if start.get("parent") else RESUMED)


def _stop(start: dict[str, Any], is_last: bool) -> Iterator[Event]:
    """Yield how a start has ended, unless it has simply finished its steps."""
    first, last = _step(start.get("first_step")), _step(start.get("last_step"))
    state, reason = start.get("state"), start.get("reason")
    total = _step(start.get("total_steps")) or 0
    if state == FINISHED and not reason and is_last and (last or total) < total:
        reason = f"before the {total} steps that were expected"  # as by a trainer's early stop
    is_plain_end = state == FINISHED and (not reason or first == last)
    if last is not None and state != RUNNING and not is_plain_end:
        yield Event(last, STOPPED, str(Status(str(state), reason or "")))
    killed_at = _step(start.get("killed_at"))
    if killed_at is not None:
        yield Event(killed_at, STOPPED, str(KILLED))


def on_curve(event: Event, first_step: int) -> Event:
    """Move a resume to the curve's first step if it lies before that, as a branch's does."""
    if event.kind != RESUMED or event.step >= first_step:
        return event
    return Event(first_step, RESUMED, f"{event.text} from step {event.step}")


def parent_id(meta: Meta) -> str | None:
    """Return the id of the run that this one has branched from, or "" if that has none."""
    parents = [start["parent"] for start in _own_starts(meta) if start.get("parent")]
    return str(parents[0].get("run_id") or "") if parents and isinstance(parents[0], dict) else None


def spaced(events: list[Event]) -> list[Event]:
    """Return the events in order. Of those of one kind that would overlap, the last is kept."""
    ordered = sorted(events)
    width = 1 + (ordered[-1].step - ordered[0].step) // _MOST_OF_A_KIND if events else 1
    return sorted({(event.kind, event.step // width): event for event in ordered}.values())


def _own_starts(meta: Meta) -> list[dict[str, Any]]:
    """Return the trainings that wrote the file's rows, without those of runs that they replaced."""
    own, continues_earlier = [], False
    for start in reversed(meta.starts):
        is_own = continues_earlier or start.get("run_id") == meta.run_id
        if start.get("phase") == "train" and is_own:
            own.append(start)
            # After a resume from a trainer's own checkpoint, the run may have a new id.
            continues_earlier = bool(start.get("first_step")) and not start.get("parent")
    return own[::-1]


def _step(value: Any) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 2**63 else None
