"""Joins the micro-batches of ``gradient_accumulation_steps`` into steps."""

from __future__ import annotations

from typing import Any

from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.keras.optimizers.collection import Optimizers
from stepsignal.support.errors import logger


class MicroBatches:
    """The losses of the micro-batches that still await an optimizer update."""

    def __init__(self, library: Library, optimizers: Optimizers) -> None:
        self._library, self._optimizers = library, optimizers
        self.follow_optimizer()

    def follow_optimizer(self) -> None:
        """Read from the optimizer how many micro-batches make a step, and how many it holds.

        The losses of the micro-batches that it already holds are unknown.
        """
        self.per_step, taken = self._optimizers.accumulation()
        self._losses: list[Any] = [None] * taken

    def warn_of_skips(self) -> None:
        if self.per_step > 1 and self._optimizers.may_skip():
            logger.warning(
                "a step is %d batches, but once the loss scaler has skipped one, the update falls "
                "inside the step; a fixed loss_scale_factor keeps them together",
                self.per_step,
            )

    def forget_losses(self) -> None:
        self._losses = [None] * len(self._losses)

    def join(self, count: int, losses: Any) -> tuple[int, Any]:
        """Add ``count`` micro-batches. Return how many steps they complete, and each mean loss."""
        ops, size = self._library.ops, self.per_step
        self._losses += [losses] * count if losses is None or count == 1 else ops.unstack(losses)
        means = []
        while len(self._losses) >= size:
            group, self._losses = self._losses[:size], self._losses[size:]
            known = [loss for loss in group if loss is not None]
            means.append(sum(known) / len(known) if known else None)
        if losses is None or not means:
            return len(means), None
        return len(means), ops.stack(means) if means[1:] else means[0]

    def save(self) -> list[float | None]:
        to_numpy = self._library.to_numpy
        return [loss if loss is None else float(to_numpy(loss)) for loss in self._losses]

    def load(self, saved: list[float | None] | None) -> None:
        self.follow_optimizer()
        if saved is not None and len(saved) < self.per_step:
            self._losses = list(saved)
