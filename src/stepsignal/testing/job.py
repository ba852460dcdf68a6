"""The training that the adapter contract asks of a driver, and its outcome in closed form."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Callable

#: The kinds of training that `Job.recipe` can ask for. docs/adapters.md says what each is.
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
    """Stands in where a test has nothing to do."""


@dataclass
class Job:
    """Train one weight with SGD. A batch is one number ``x``, and its loss ``(w * x)**2``.

    Attributes:
        folder: For the framework's own files. A resumed job has the folder of the one before.
        epochs: Passes over ``batches``, in order, counting those that are done.
        epochs_done: Go on as the framework does from a checkpoint after so many epochs.
        validation: If not empty, evaluate these after each epoch, for ``eval/loss``: their mean.
        momentum: Of the SGD. The closed forms below hold for 0.
        fail_at: The call of `before_step` that raises.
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
        """For "accumulation": two for each batch, whose mean loss and gradient are the batch's."""
        return tuple(x * share**0.5 for x in self.batches for share in (0.5, 1.5))

    @property
    def stream(self) -> tuple[float, ...]:
        """For "endless data": what repeats for ever. An epoch takes only ``len(batches)``."""
        return (*self.batches, 0.75)

    def lr_after(self, steps: int) -> float:
        """For "own schedule": the rate halves with each epoch's worth of steps."""
        halvings = steps // len(self.batches) if self.recipe == "own schedule" else 0
        return self.lr * 0.5**halvings

    @property
    def weight(self) -> float:
        """Where the weight starts."""
        return self.weight_after(self.epochs_done * len(self.batches))

    def before_step(self) -> None:
        """Call this before each training step, from the loop and outside the adapter."""
        self.steps_begun += 1
        if self.steps_begun == self.fail_at:
            raise FloatingPointError("the job fails here, as planned")

    def weight_after(self, steps: int, decay_at: int = 0, factor: float = 1.0) -> float:
        weight = 1.0
        for done in range(steps):
            lr = self.lr_after(done) * (factor if done >= decay_at else 1.0)
            weight -= lr * 2 * weight * self.batch_of(done + 1) ** 2
        return weight

    def batch_of(self, step: int) -> float:
        data = self.stream if self.recipe == "endless data" else self.batches
        return data[(step - 1) % len(data)]

    def loss_of(self, step: int, decay_at: int = 0, factor: float = 1.0) -> float:
        return (self.weight_after(step - 1, decay_at, factor) * self.batch_of(step)) ** 2
