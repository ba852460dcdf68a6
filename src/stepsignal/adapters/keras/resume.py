"""Moves a ``fit`` to where a resumed run had stopped.

Keras is told at which epoch to begin, and its data is brought there. In that epoch Keras draws the
batches that were trained on once more, but they are passed over, and no callback hears of them.
"""

from __future__ import annotations

import warnings
from contextlib import contextmanager
from itertools import islice
from time import monotonic
from typing import Any, Iterator

from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.library import Library, batches_per_call
from stepsignal.layers.repeats import Repeats
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.stages import Stages
from stepsignal.replay.order import is_shuffled_out_of_reach
from stepsignal.replay.randomness import host_state, set_host_state
from stepsignal.support.errors import logger

#: Reading weeks of data again could take as long as training did, so it is given up after this.
_SECONDS_TO_PASS_OVER_DATA = 300
_ENDED = "trainer has ended epoch"


@contextmanager
def ending_epoch(tracker: Any, is_whole: bool) -> Iterator[None]:
    """Tell a snapshot in this block that Keras has ended the epoch, and the tracker is yet to."""
    notes = Stages.of(tracker).notes
    if is_whole:
        notes[_ENDED] = True
        Repeats.of(tracker).note_work_done()
    try:
        yield
    finally:
        notes.pop(_ENDED, None)


class Resumption:
    """The way from a resume to the end of the first epoch after it."""

    def __init__(
        self, adapter: Any, model: Any, controls: Any, loop: Any, size: int | None
    ) -> None:
        self._adapter, self._model, self._controls, self._size = adapter, model, controls, size
        self._library, tracker = Library(model), adapter.tracker
        self._data_epoch = getattr(internals.running(self._library, "fit"), "initial_epoch", 0)
        is_ended = Stages.of(tracker).notes.pop(_ENDED, False)
        if is_ended and tracker.batch and not Resumes.of(tracker).is_passing_through:
            loop.begin_epoch()
            adapter.after_skipping()
            loop.end_epoch()
            loop.at_rest()
        self._is_in_epoch = tracker.batch > 0
        #: How many of the epoch's batches are to be passed over, and how many have been.
        self.to_skip, self.skipped = int(adapter.batches_done(size)), 0
        self._has_begun = self._is_call_skipped = False
        #: The epoch's logs, once Keras's running means have their saved values again.
        self._logs: dict[str, Any] | None = None

    def move_fit(self, call: Any, epochs: int, total_steps: int | None, listed: Any) -> None:
        """Choose Keras's first epoch, and keep the finished work from its list of callbacks."""
        tracker, undo = self._adapter.tracker, self._adapter.undo
        steps_ahead, epochs_ahead = call.lead
        is_over = tracker.stop_requested or call.is_over or self._controls.neighbours.had_stopped
        if steps_ahead and total_steps is not None:
            tracker.total_steps = steps_ahead + total_steps
        first = epochs if is_over else tracker.epoch - epochs_ahead
        if first < epochs:
            call.note_resume()
        begun = min(first + 1 if self._is_in_epoch else first, epochs)
        self._controls.neighbours.replay_schedulers(range(self._data_epoch, begun))
        internals.start_at_epoch(self._library, undo, self._model, first)
        if listed is not None:
            wrap(undo, listed, "on_epoch_begin", self._around_epoch_begin)
            wrap(undo, listed, "on_train_end", self._around_train_end)
        if listed is not None and self.to_skip:
            wrap(undo, listed, "on_train_batch_begin", self._around_batch_begin)
            wrap(undo, listed, "on_train_batch_end", self._around_batch_end)

    def _around_epoch_begin(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Call all ``on_epoch_begin`` hooks, the first time after restoring the loaded state."""
        controls, rates = self._controls, []
        if not self._has_begun:
            self._has_begun = True
            controls.neighbours.apply_loaded(self._adapter.undo)
            if self.to_skip != self._size or controls.means.are_built:
                self._logs = controls.means.restore(self.to_skip, self._size)
            if self._is_in_epoch and controls.neighbours.named("LearningRateScheduler"):
                rates = controls.optimizers.rates()  # the saved ones include this epoch's change
        with self._library.keeping(rates):
            original(*args, **kwargs)

    def bring_data_to(self, epoch: int) -> None:
        """Advance the data to the resumed epoch, and leave the random state as it was."""
        random_state = self._controls.rank_state()
        _pass_over_epochs(self._library, max(0, epoch - self._data_epoch), self._model)
        self._controls.load_rank_state(random_state)

    @property
    def is_skipping(self) -> bool:
        return self.skipped < self.to_skip

    def skip(self, *args: Any) -> Any:
        """Use up one call's batches without training, and return what Keras expects."""
        count = batches_per_call(self._model)
        batch = _draw_execution(self._library, args[-1], count)
        if self._logs is None:
            if not self._controls.means.are_built:  # no step is left that would build them
                internals.build_metrics(self._library, self._model, batch)
            self._logs = self._controls.means.restore(self.to_skip, self._size)
        self.skipped += count
        if self.to_skip < min(self.skipped, self._size or 0):
            warnings.warn(
                f"the snapshot is of batch {self.to_skip}, and steps_per_execution={count} goes on "
                f"only from batch {self.skipped}; resume with the earlier value to train on all",
                stacklevel=2,
            )
        if not self.is_skipping:
            self._adapter.after_skipping()
        return (self._logs, args[0]) if self._library.backend == "jax" else self._logs

    def _around_batch_begin(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._is_call_skipped = self.is_skipping
        self._around_batch_end(original, *args, **kwargs)

    def _around_batch_end(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_call_skipped:
            original(*args, **kwargs)

    def _around_train_end(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Give ``EarlyStopping`` its best weights to restore, also if no epoch was left."""
        self._controls.neighbours.apply_loaded(self._adapter.undo)
        original(*args, **kwargs)


def _pass_over_epochs(library: Library, count: int, model: Any) -> None:
    """Advance the data by ``count`` epochs, before the resumed epoch draws its first batch."""
    fit = internals.running(library, "fit")
    if fit is None:
        return
    shuffled = _unrestorable_shuffle(library, fit)
    if shuffled:
        message = f"the order of {shuffled} is not restored; order the data by the epoch yourself"
        warnings.warn(message, stacklevel=2)
    if shuffled or not (count and internals.spans_epochs(library, fit)):
        internals.skip_epochs(library, fit, count)
        return
    logger.warning(
        "passing over %d epochs' batches; if the data is there already, pass initial_epoch", count
    )
    random_state, deadline = host_state(), monotonic() + _SECONDS_TO_PASS_OVER_DATA
    if any(monotonic() > deadline for _ in _draws(library, fit, count, model)):
        warnings.warn(
            f"passing over the batches of {count} epochs took more than "
            f"{_SECONDS_TO_PASS_OVER_DATA} seconds and is given up, so the data goes on from an "
            "earlier place; make an epoch one whole pass",
            stacklevel=2,
        )
    set_host_state(random_state)


def _unrestorable_shuffle(library: Library, fit: Any) -> str | None:
    """Return a description of the data if its shuffled order cannot be saved, and else None."""
    if is_shuffled_out_of_reach(fit.x):
        return "a shuffled tf.data.Dataset"
    is_hidden = library.backend == "tensorflow" and not internals.counts_epochs(library, fit)
    if is_hidden and internals.is_shuffled_by_keras(library, fit):
        return f"data that Keras {library.keras.__version__} shuffles on TensorFlow"
    return None


def _draws(library: Library, fit: Any, count: int, model: Any) -> Iterator[Any]:
    """Draw and discard ``count`` epochs of batches, yielding wherever it is safe to give up."""
    if library.is_keras_2:
        yield from islice(fit.iterator, count * fit.data_handler.inferred_steps)
        return
    # Yield only between epochs, because an iterator left in mid-epoch cannot begin the next.
    for _ in range(count):
        with fit.epoch_iterator.catch_stop_iteration():
            for *_, batches in fit.epoch_iterator:
                _draw_execution(library, batches, model.steps_per_execution)
        yield


def _draw_execution(library: Library, batches: Any, size: int) -> Any:
    """Consume the batches of one call of the training function, and return the first item."""
    if library.backend == "torch":
        return batches[0]  # under PyTorch, Keras has already drawn the batches
    is_one_item = library.backend == "jax" and internals.stacks_executions(library)
    drawn = list(islice(batches, 1 if is_one_item else size))
    if not drawn:
        raise StopIteration
    return drawn[0]
