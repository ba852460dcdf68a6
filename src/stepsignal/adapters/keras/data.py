"""Advances the data of a resumed ``fit`` to the epoch at which training resumes."""

from __future__ import annotations

import warnings
from itertools import islice
from time import monotonic
from typing import Any, Iterator

from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.library import Library
from stepsignal.replay.randomness import host_state, set_host_state
from stepsignal.support.errors import logger

#: The time limit for skipping data. Reading weeks of data again could take as long as training did.
_PATIENCE_SECONDS = 300


def batches_per_call(model: Any) -> int:
    """Return the model's ``steps_per_execution`` as an int.

    Keras 2 keeps it in a variable, which it lowers for an epoch's last call.
    """
    size = model.steps_per_execution
    return int(size.numpy() if hasattr(size, "numpy") else size or 1)


def pass_over_epochs(library: Library, count: int, model: Any) -> None:
    """Advance the data by ``count`` epochs, before the resumed epoch draws its first batch."""
    epochs = internals.epoch_iterator(library)
    if epochs is None:
        return
    shuffled = internals.unrestorable_shuffle(library, epochs)
    if shuffled:
        message = f"the order of {shuffled} is not restored; order the data by the epoch yourself"
        warnings.warn(message, stacklevel=2)
    if shuffled or not (count and internals.spans_epochs(library, epochs)):
        internals.skip_epochs(library, epochs, count)
        return
    logger.warning(
        "passing over %d epochs' batches; if the data is there already, pass initial_epoch", count
    )
    random_state, deadline = host_state(), monotonic() + _PATIENCE_SECONDS
    if any(monotonic() > deadline for _ in _draws(library, epochs, count, model)):
        warnings.warn(
            f"passing over the batches of {count} epochs took more than {_PATIENCE_SECONDS} "
            "seconds and is given up, so the data goes on from an earlier place; "
            "make an epoch one whole pass",
            stacklevel=2,
        )
    set_host_state(random_state)


def _draws(library: Library, epochs: Any, count: int, model: Any) -> Iterator[Any]:
    """Draw and discard ``count`` epochs of batches, yielding wherever it is safe to give up."""
    if library.is_keras_2:
        yield from islice(internals.keras_2_iterator(library), count * epochs.inferred_steps)
        return
    # Yield only between epochs, because an iterator left in mid-epoch cannot begin the next.
    for _ in range(count):
        with epochs.catch_stop_iteration():
            for *_, batches in epochs:
                draw_execution(library, batches, model.steps_per_execution)
        yield


def draw_execution(library: Library, batches: Any, size: int) -> Any:
    """Consume the batches of one call of the training function, and return the first item."""
    if library.backend == "torch":
        return batches[0]  # under PyTorch, Keras has already drawn the batches
    is_one_item = library.backend == "jax" and internals.stacks_executions(library)
    drawn = list(islice(batches, 1 if is_one_item else size))
    if not drawn:
        raise StopIteration
    return drawn[0]
