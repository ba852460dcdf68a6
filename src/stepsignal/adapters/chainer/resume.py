"""Moves a Chainer trainer to where a `Resume` has put the tracker."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from chainer.serializers import NpzDeserializer

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.chainer import branching, internals, weights
from stepsignal.adapters.chainer.attributes import MAIN_ITERATOR
from stepsignal.adapters.chainer.position import catch_up, length_of
from stepsignal.adapters.chainer.saving import TrainerFile
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.resumes import Resumes
from stepsignal.support.errors import logger


def follow_resume(extension: Adapter, trainer: Any, file: TrainerFile) -> None:
    """Do what is left after the snapshot has been loaded, and warn of what cannot be done."""
    tracker, updater = extension.tracker, trainer.updater
    if updater.iteration != tracker.step:
        _fast_forward(trainer, tracker.step)
    if file.is_branch:
        branching.place_new_parts(trainer)
    if tracker.step and tracker.group.size > 1:  # all ranks have loaded the same weights
        internals.skip_first_broadcast(updater)
    if file.is_mid_iteration:
        _run_later_extensions(trainer, extension)
    period, unit = length_of(trainer)
    if (updater.epoch_detail if unit == "epoch" else updater.iteration) >= period:
        file.has_stopped = True  # an interval trigger would not notice that
    if Resumes.of(tracker).is_rerunning_finished and not file.is_branch:
        file.has_stopped |= Ranks.of(tracker).processes.broadcast(bool(file.had_stopped))
    _draw_again(extension, file)
    if getattr(updater, "epoch", tracker.epoch) < tracker.epoch:
        message = "the trainer's data starts again; give its iterator a serialize method"
        warnings.warn(message, stacklevel=2)
    for path in () if file.has_stopped else file.attributes.lost:
        message = "%s was made in training, and is not restored; make it in a serialize method"
        logger.warning(message, path)
    devices = ", ".join(sorted(weights.accelerators(trainer)))
    if devices:  # neither cuRAND nor cuDNN lets its random state be read
        message = "the random state on %s, as of dropout, is not restored; draw from NumPy"
        logger.warning(message, devices)


def _fast_forward(trainer: Any, step: int) -> None:
    """Move the trainer after a snapshot that holds nothing of it. Each step is one batch."""
    trainer.updater.iteration, iterator = step, trainer.updater.get_iterator("main")
    examples = len(weights.state_of(iterator).get("order", iterator.dataset))
    place = map(np.array, divmod(step * iterator.batch_size, examples))
    NpzDeserializer(dict(zip(("epoch", "current_position"), place)), strict=False).load(iterator)
    for part in internals.extensions_and_triggers(trainer).values():
        catch_up(trainer, part)


def _run_later_extensions(trainer: Any, extension: Adapter) -> None:
    """Finish the iteration in which ``extension`` saved, by running the extensions after it."""
    entries = sorted(internals.extension_entries(trainer).values(), key=lambda one: -one.priority)
    index = [entry.extension for entry in entries].index(extension)
    with trainer.reporter.scope(trainer.observation):
        for entry in entries[index + 1 :]:
            if entry.trigger(trainer):
                entry.extension(trainer)


def _draw_again(adapter: Adapter, file: TrainerFile) -> None:
    """Draw this epoch's finished batches again, if the main iterator wraps a Python iterator.

    Such an iterator, as around PyTorch's ``DataLoader``, can save its counters but not its place.
    """
    attributes, start = file.attributes, file.pass_start
    iterator: Any = attributes.owners.get(MAIN_ITERATOR)
    target = getattr(iterator, "epoch_detail", 0) if any(attributes.lost.values()) else 0
    if target % 1 and start.get("epoch") == int(target) and not file.has_stopped:
        vars(iterator).update((name, start[name]) for name in start.keys() & vars(iterator))
        adapter.before_pass(skipping=True)
        while iterator.epoch_detail < target:
            iterator.next()
    if not target % 1 or start.get("epoch") == int(target):
        attributes.lost = {path: False for path, cursor in attributes.lost.items() if not cursor}
    if start:  # the tracker has taken the random state back to the start of this pass
        adapter.after_skipping()
