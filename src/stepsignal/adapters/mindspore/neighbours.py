"""Saves what a ``Model``'s other callbacks need after a resume, and refuses what they undo."""

from __future__ import annotations

import json
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator

from mindspore.train import LearningRateScheduler

from stepsignal.adapters.mindspore import internals, outputs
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

    def check_decay(self, name: str) -> None:
        callbacks = self.params.get("list_callback") or []
        is_scheduled = any(isinstance(one, LearningRateScheduler) for one in callbacks)
        if is_scheduled and name.rpartition(".")[2] in ("lr", "learning_rate"):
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
        if operation == "branch":
            return
        for label, callback, names in internals.with_patience(self.params):
            for name in patience.get(label, {}).keys() & names:
                setattr(callback, name, (float if name == "best" else int)(patience[label][name]))
