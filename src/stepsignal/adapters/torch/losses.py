"""The mean loss of the micro-batches that share one update."""

from __future__ import annotations

from typing import Any

import torch


class LossMean:
    """Sums on the loss's own device, in operations that ``torch.compile`` can trace."""

    def __init__(self) -> None:
        self._sum: Any = None
        self._count: Any = None

    def add(self, loss: Any) -> None:
        if isinstance(loss, torch.Tensor):
            dtype = torch.promote_types(loss.dtype, torch.float32)
            loss = loss.detach().reshape(()).to(dtype, copy=True)
        # Compiled code would be built anew for each value of a Python counter.
        one = torch.ones((), device="cpu") if torch.compiler.is_compiling() else 1
        if self._sum is None:
            self._sum, self._count = loss, one
        else:
            self._sum, self._count = self._sum + loss, self._count + one

    def take(self) -> Any:
        """Return the mean, or None if nothing was added, and start afresh."""
        total, count = self._sum, self._count
        self._sum = self._count = None
        return total if total is None or count == 1 else total / int(count)
