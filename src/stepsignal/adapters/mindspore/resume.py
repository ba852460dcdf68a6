"""Moves a ``Model``'s training to where a `Resume` has put the tracker."""

from __future__ import annotations

import warnings
from contextlib import contextmanager
from typing import Any, Iterator

import mindspore as ms

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.calls import Call
from stepsignal.adapters.loop import TrainerLoop
from stepsignal.adapters.mindspore import internals, optimizers, tensors
from stepsignal.adapters.mindspore.accumulation import Accumulation
from stepsignal.adapters.mindspore.neighbours import Neighbours
from stepsignal.layers.resumes import Resumes

_NO_SEED = 5489  # what ``dataset.config.get_seed`` returns until a seed is set
_SHUFFLED = "the order of a shuffled MindSpore dataset is not restored; call mindspore.set_seed"


def move_model(
    adapter: Adapter, loop: TrainerLoop, others: Neighbours, accumulation: Accumulation, call: Call
) -> None:
    """Set MindSpore's counters and its data. If no epoch is left, leave ``Model``'s loop."""
    tracker, params, size = adapter.tracker, others.params, others.epoch_size
    data, sinks = params.train_dataset, params.get("dataset_sink_mode")
    initial_epoch = params.cur_epoch_num - 1
    epochs = initial_epoch + params.epoch_num
    steps_ahead, epochs_ahead = call.lead
    accumulation.read()
    tracker.total_steps = steps_ahead + epochs * size // accumulation.size
    if params.get("net_outputs") is None:  # a snapshot of release 0.2 has only the loss
        params.net_outputs = ms.Tensor(tracker.latest.get("loss", float("nan")), ms.float32)
    # A data sink cannot run an epoch without batches, so there the callbacks miss that epoch's end.
    is_ended = others.have_ended_epoch or (sinks and tracker.batch >= size)
    others.have_ended_epoch = False
    if is_ended and tracker.batch and tracker.epoch < epochs_ahead + epochs and not call.is_over:
        loop.end_epoch()
        loop.at_rest(is_safe_point=not accumulation.pending)
    is_over = tracker.epoch >= epochs_ahead + epochs or tracker.stop_requested or call.is_over
    if not is_over:
        call.note_resume()
    if sinks and tracker.batch and not is_over:
        warnings.warn("a data sink cannot skip batches, so this epoch starts again", stacklevel=2)
        adapter.set_batch(0, with_next_record=False)

    # MindSpore counts its steps, and its passes over the data, from initial_epoch on.
    passes = others.epochs_skipped = max(tracker.epoch - epochs_ahead - initial_epoch, 0)
    drawn = passes * size + tracker.batch
    stepped = max(tracker.step - steps_ahead - initial_epoch * size, 0)
    params.cur_step_num = min(stepped if accumulation.size == 1 else drawn, params.epoch_num * size)
    others.replay_schedulers()
    internals.skip_intervals(params, has_finished=Resumes.of(tracker).is_rerunning_finished)
    if is_over:
        params.cur_epoch_num = min(initial_epoch + passes + (1 if tracker.batch else 0), epochs)
        internals.end_training(others.manager, others.run_context)
    elif sinks:
        internals.place_sink(data, drawn, adapter.undo)
    elif drawn:
        internals.place_iterator(data, passes, tracker.batch)
    if drawn and data.is_shuffled() and ms.dataset.config.get_seed() == _NO_SEED:
        warnings.warn(_SHUFFLED, stacklevel=2)


@contextmanager
def keeping_rate(params: Any) -> Iterator[None]:
    """Restore the learning rate after the block.

    A resumed epoch begins for the second time, and a scheduler has already changed the rate for it.
    """
    rate = getattr(optimizers.optimizer_of(params), "learning_rate", None)
    before = tensors.read(rate).copy() if isinstance(rate, ms.Parameter) else None
    yield
    if before is not None:
        tensors.write(rate, before)
