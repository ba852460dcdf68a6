"""Collects a module's loss, and what it has passed to ``self.log``, without waiting for them."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from stepsignal.adapters.lightning import internals
from stepsignal.adapters.lightning.packages import package_of
from stepsignal.adapters.torch_trainers import warn_if
from stepsignal.tracker import Tracker


class LoggedValues:
    """Tells newly logged values from old ones, since Lightning keeps each name's last for ever."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._seen: dict[str, Any] = {}
        #: The loss and the logged values of a batch's first forward pass, if it may have several.
        self._first_forward: tuple[Any, dict[str, Any]] | None = None

    def watch_forward_passes(self, undo: ExitStack, trainer: Any) -> None:
        """Keep the first of a batch's passes, since Lightning shows callbacks only the last.

        Under LBFGS or SAM, the later passes use trial weights.
        """
        if _may_recompute_loss(trainer):
            lack = internals.wrap_at(undo, trainer, internals.FORWARD, self._forward)
            warn_if(self._tracker, lack, "a step has the values of its last forward pass")

    def _forward(self, original: Any, *arguments: Any) -> Any:
        result = original(*arguments)
        if self._first_forward is None:
            self._first_forward = result.loss, self._fresh(self._tracker.native)
        return result

    def of_batch(self, trainer: Any, outputs: Any) -> dict[str, Any]:
        """Return a training batch's loss, and the values that were logged for it."""
        values, factor = self._fresh(trainer), trainer.accumulate_grad_batches
        if self._first_forward is not None:
            (outputs, first), self._first_forward = self._first_forward, None
            values.update(first)
        loss = loss_in(outputs)
        if loss is not None:  # Lightning has divided it by the factor
            values["loss"] = loss.detach().float() * factor if factor > 1 else loss
        return values

    def _fresh(self, trainer: Any) -> dict[str, Any]:
        values = {}
        try:
            for key, metadata, value in internals.step_metrics(trainer):
                # The module's on_train_batch_end runs after ours, so its values are a batch old.
                if value is not self._seen.get(key) and metadata.fx != "on_train_batch_end":
                    self._seen[key] = value
                    if metadata.on_step and isinstance(value, torch.Tensor):
                        values[metadata.name] = value
        except AttributeError as error:
            self._warn(trainer, error)
        return values

    def of_epoch(self, trainer: Any, earlier: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the values that were logged for the training epoch or evaluation that is ending.

        ``earlier`` is ``callback_metrics`` as an evaluation began. It keeps the scores coming if
        Lightning's results cannot be read.
        """
        try:
            metrics = dict(internals.epoch_metrics(trainer))
        except AttributeError as error:
            self._warn(trainer, error)
            if earlier is None:
                return {}
            latest = trainer.callback_metrics.items()
            metrics = {name: value for name, value in latest if value is not earlier.get(name)}
        return {name: value for name, value in metrics.items() if isinstance(value, torch.Tensor)}

    def _warn(self, trainer: Any, error: AttributeError) -> None:
        lack = internals.lack_in_error(trainer, error)
        warn_if(self._tracker, lack, "some of what training gives to self.log is left out")


def _may_recompute_loss(trainer: Any) -> bool:
    module = trainer.lightning_module
    if not module.automatic_optimization:
        return False
    own_step = type(module).optimizer_step is not package_of(trainer).LightningModule.optimizer_step
    return own_step or any(
        isinstance(optimizer, torch.optim.LBFGS)
        or not type(optimizer).__module__.startswith("torch.optim")
        for optimizer in trainer.optimizers
    )


def loss_in(outputs: Any) -> Any:
    """Return the loss in a step's outputs as a scalar tensor, or None if they have none."""
    loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        return None
    return loss.reshape(()) if loss.ndim else loss
