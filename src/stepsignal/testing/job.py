"""The small training job that the contracts run, and the formulas for its expected results."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Callable

#: The kinds of training that `Job.recipe` can ask for. `AdapterContract` says what each is.
RECIPES = (
    "accumulation",
    "skipped update",
    "two optimizers",
    "swapped weights",
    "own schedule",
    "endless data",
    "two passes",
)


def _nothing() -> None:
    """Do nothing. This is the default of `Job.before_micro_batch`."""


@dataclass
class Job:
    """A job that trains one weight ``w`` with SGD.

    A batch is one number ``x``, and its loss is ``(w * x)**2``.

    Attributes:
        folder: Where the framework may write its own files. A job with ``epochs_done`` has the
            folder of the job that it resumes.
        epochs: The number of passes over ``batches``, in order, including ``epochs_done``.
        epochs_done: Resume as the framework would from a checkpoint after this many epochs.
        validation: Batches to evaluate after each epoch, if any. Their mean loss is ``eval/loss``.
        momentum: The momentum of SGD. `weight_after` and `loss_of` assume that it is 0.
        fail_at: The call of `before_step` that raises, counted from 1.
        recipe: One of `RECIPES`, or None for plain training.
        adapter_first: Whether the adapter comes before the recipe's own callbacks in their list.
        workers: The number of processes in which the training data is to be loaded.
        before_micro_batch: Under "accumulation", call this before each of `micro_batches`.
    """

    folder: Path
    epochs: int = 2
    epochs_done: int = 0
    batches: tuple[float, ...] = (1.0, 0.5, 1.5)
    validation: tuple[float, ...] = ()
    lr: float = 0.0625
    momentum: float = 0.0
    fail_at: int | None = None
    steps_begun: int = 0
    recipe: str | None = None
    adapter_first: bool = False
    workers: int = 0
    before_micro_batch: Callable[[], object] = _nothing

    @property
    def micro_batches(self) -> tuple[float, ...]:
        """The data of "accumulation": pairs whose mean loss and gradient equal a batch's."""
        return tuple(x * share**0.5 for x in self.batches for share in (0.5, 1.5))

    @property
    def stream(self) -> tuple[float, ...]:
        """The batches that "endless data" repeats. An epoch takes only ``len(batches)`` of them."""
        return (*self.batches, 0.75)

    def lr_after(self, steps: int) -> float:
        """Return the rate after so many steps. Under "own schedule" each epoch halves it."""
        halvings = steps // len(self.batches) if self.recipe == "own schedule" else 0
        return self.lr * 0.5**halvings

    @property
    def weight(self) -> float:
        """The value that the weight starts with, once ``epochs_done`` epochs are done."""
        return self.weight_after(self.epochs_done * len(self.batches))

    def before_step(self) -> None:
        """Call this before each training step, from the loop and outside the adapter."""
        self.steps_begun += 1
        if self.steps_begun == self.fail_at:
            raise FloatingPointError("the job fails here, as planned")

    def weight_after(self, steps: int, decay_at: int = 0, factor: float = 1.0) -> float:
        """Return the weight after so many steps.

        After ``decay_at`` steps, the learning rate is multiplied by ``factor``.
        """
        weight = 1.0
        for done in range(steps):
            lr = self.lr_after(done) * (factor if done >= decay_at else 1.0)
            weight -= lr * 2 * weight * self.batch_of(done + 1) ** 2
        return weight

    def batch_of(self, step: int) -> float:
        """Return the batch that a step trains on. The first step is 1."""
        data = self.stream if self.recipe == "endless data" else self.batches
        return data[(step - 1) % len(data)]

    def loss_of(self, step: int, decay_at: int = 0, factor: float = 1.0) -> float:
        """Return a step's loss, before its update. The decay is that of `weight_after`."""
        return (self.weight_after(step - 1, decay_at, factor) * self.batch_of(step)) ** 2
