"""Saves what a ``Model``'s other callbacks need after a resume, and refuses what they undo."""

from __future__ import annotations

import json
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
from mindspore.train import LearningRateScheduler

from stepsignal.adapters.mindspore import internals, outputs, tensors
from stepsignal.layers.protocols import TrainerState


class Neighbours(TrainerState):
    """The other callbacks of one training, and what ``Model`` shows them."""

    def __init__(self, run_context: Any, manager: Any, epoch_size: int) -> None:
        self.run_context, self.manager, self.epoch_size = run_context, manager, epoch_size
        self.params = run_context.original_args()
        #: Whether they have had the end of the epoch that the tracker is still in.
        self.have_ended_epoch = False
        #: The epochs by which a resume has put them ahead of ``Model``'s own loop.
        self.epochs_skipped = 0
        #: Whether this training has begun from another run's snapshot.
        self.is_branch = False

    def _schedulers(self) -> list[Any]:
        callbacks = self.params.get("list_callback") or []
        return [one for one in callbacks if isinstance(one, LearningRateScheduler)]

    def replay_schedulers(self) -> None:
        """In a branch, give the rate the value that the script's schedulers would have reached."""
        functions = [one.learning_rate_function for one in self._schedulers()]
        if self.is_branch and functions:
            parameter, stride = (
                self.params.optimizer.learning_rate,
                internals.stride_of(self.params),
            )
            rate = float(tensors.read(parameter))
            for step in range(stride, self.params.cur_step_num + 1, stride):
                for function in functions:
                    rate = function(rate, step)
            tensors.write(parameter, np.full(parameter.shape, rate))

    def check_decay(self, name: str) -> None:
        if self._schedulers() and name.rpartition(".")[2] in ("lr", "learning_rate"):
            raise ValueError(
                f"LearningRateScheduler would overwrite {name!r}; put the decay into its function"
            )

    @contextmanager
    def saving(self, path: str) -> Iterator[Callable[[], object]]:
        yield internals.wait_for_checkpoints  # a resume from here would not save them again
        patience = {
            label: {name: float(getattr(callback, name)) for name in names}
            for label, callback, names in internals.with_patience(self.params)
        }
        last = self.params.get("net_outputs") if self.params.get("mode") != "eval" else None
        loop = {"outputs": outputs.encoded(last), "epoch_ended": self.have_ended_epoch}
        if patience:
            Path(f"{path}.patience.json").write_text(json.dumps(patience))
        Path(f"{path}.loop.json").write_text(json.dumps(loop))

    def restore(self, operation: str, path: str) -> None:
        if operation not in ("load", "branch"):
            return
        files = (Path(f"{path}.{name}.json") for name in ("patience", "loop"))
        patience, loop = (json.loads(one.read_text() if one.exists() else "{}") for one in files)
        self.params.net_outputs = outputs.decoded(loop.get("outputs"))
        self.have_ended_epoch = loop.get("epoch_ended", False)
        self.is_branch = operation == "branch"
        for label, callback, names in (
            () if self.is_branch else internals.with_patience(self.params)
        ):
            for name in patience.get(label, {}).keys() & names:
                setattr(callback, name, (float if name == "best" else int)(patience[label][name]))
