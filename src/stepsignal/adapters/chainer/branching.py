"""Keeps a branch's patience, best scores and schedules apart from those of its parent."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from chainer.training import triggers

from stepsignal.adapters.chainer import internals
from stepsignal.adapters.chainer.position import catch_up

_BY_POSITION = triggers.IntervalTrigger, triggers.ManualScheduleTrigger


def parts_that_start_afresh(trainer: Any) -> set[str]:
    """Return the names of the shifts and their triggers, and of each trigger that may see scores.

    All other extensions are loaded, since one may keep an average of the weights.
    """
    names = {"stop_trigger"}
    for name, entry in internals.extension_entries(trainer).items():
        if internals.is_shift(entry.extension):
            names.update((f"extensions/{name}", f"extension_triggers/{name}"))
        elif not isinstance(entry.trigger, _BY_POSITION):
            names.add(f"extension_triggers/{name}")
    return names


def place_new_parts(trainer: Any) -> None:
    """Bring the parts that were not loaded to the trainer's position."""
    entries = sorted(internals.extension_entries(trainer).values(), key=lambda one: -one.priority)
    shifts = [entry for entry in entries if internals.is_shift(entry.extension)]
    _replay([entry for entry in shifts if isinstance(entry.trigger, _BY_POSITION)], trainer)
    for trigger in (trainer.stop_trigger.original, *(entry.trigger for entry in entries)):
        catch_up(trainer, trigger)


def _replay(shifts: list[Any], trainer: Any) -> None:
    """Call the shifts as the iterations so far would have. Several may change one setting."""
    count, epochs = trainer.updater.iteration, getattr(trainer.updater, "epoch_detail", 0)
    updater = SimpleNamespace(epoch_detail=0.0)
    earlier = SimpleNamespace(updater=updater)  # the trainer as the triggers would have seen it
    for iteration in range(1, count + 1) if shifts else ():
        updater.iteration, updater.previous_epoch_detail = iteration, updater.epoch_detail
        # It is rounded, so that an epoch's last iteration does not fall just short of its end.
        updater.epoch_detail = round(epochs * iteration / count, 9)
        for entry in shifts:
            if entry.trigger(earlier):
                entry.extension(trainer)
