"""The generators behind ``Tracker.epochs`` and ``Tracker.steps``."""

from __future__ import annotations

import warnings
from itertools import islice
from typing import TYPE_CHECKING, Any, Iterable, Iterator, TypeVar

from stepsignal.core.controls import Controls
from stepsignal.core.phase import Phase

if TYPE_CHECKING:
    from stepsignal.core.tracker import Tracker

Item = TypeVar("Item")


def epochs(tracker: Tracker, phase: Phase, n: int) -> Iterator[int]:
    if not phase.trains:
        for number in range(n):
            tracker.begin_epoch()
            yield number
            tracker.end_epoch()
        return

    phase.planned_epochs = n
    if phase.in_epoch and phase.pass_complete:  # an earlier loop was left by `break`
        tracker.end_epoch()
    if tracker.epoch >= n or _reached_total(tracker):
        warnings.warn(
            f"no epochs are left: epochs({n}) counts in all, and the tracker is at epoch "
            f"{tracker.epoch}, step {tracker.step}, with total_steps={tracker.total_steps}",
            stacklevel=2,
        )
    while tracker.epoch < n and not _must_end(tracker):
        tracker.begin_epoch()
        yield tracker.epoch
        if phase.iterated and not phase.pass_complete and _must_end(tracker):
            return
        tracker.end_epoch()


def steps(
    tracker: Tracker, phase: Phase, iterable: Iterable[Item], skip_done: bool
) -> Iterator[Item]:
    size = _length(iterable)
    if phase.resume_at and not skip_done and size and phase.planned_epochs:
        _warn_of_replay(tracker, phase.resume_at)
    done = phase.resume_at if skip_done else 0
    with tracker._delivery.lock:  # SIGTERM's thread may be saving the model
        phase.between_passes = False
    phase.start_pass(done)
    phase.resume_at, phase.pass_size, phase.iterated = 0, size, True
    phase.pass_complete = size is not None and done >= size
    if phase.trains and _must_end(tracker):
        return
    controls, boundary = tracker.controls if phase.trains else None, tracker._lifecycle.boundary
    settles_late = controls is not None and controls._settles_late
    for number, item in enumerate(_skip(iterable, done, controls), done + 1):
        phase.pass_complete = number == size
        phase.set_batch(number - 1, holding_item=True)
        tracker.begin_step()
        if settles_late:
            boundary.hold()
            try:
                yield item
            finally:
                boundary.let_go()  # also when the loop is left by `break`
            boundary.reach()
        else:
            yield item
        phase.set_batch(number, holding_item=False)
        if not phase.trains:
            phase.step_begun_at = None  # only training has micro-batches
        elif _must_end(tracker):
            return
    phase.pass_complete, phase.pass_size, phase.between_passes = True, phase.batch, True


def _warn_of_replay(tracker: Tracker, done: int) -> None:
    if tracker._position.is_just_resumed:
        warnings.warn(
            f"this epoch had trained on {done} items before the resume, and now starts again; "
            "pass skip_done=True to tracker.steps",
            stacklevel=3,
        )


def _skip(iterable: Iterable[Item], count: int, controls: Controls | None) -> Iterator[Item]:
    if controls is not None:
        controls._before_pass(skipping=count > 0)
    items = iter(iterable)
    next(islice(items, count, count), None)
    if controls is not None and count:
        controls._after_skipping()
    return items


def _must_end(tracker: Tracker) -> bool:
    return tracker.stop_reason is not None or _reached_total(tracker)


def _reached_total(tracker: Tracker) -> bool:
    return tracker.total_steps is not None and tracker.step >= tracker.total_steps


def _length(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except (TypeError, NotImplementedError):  # a DataLoader has __len__ even if its data has none
        return None
