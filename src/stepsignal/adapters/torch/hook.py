"""Turns optimizer updates into steps."""

from __future__ import annotations

import numbers
import warnings
from contextlib import ExitStack
from typing import Any, Callable, Mapping

import torch

from stepsignal.adapters.torch.controls import TorchControls
from stepsignal.adapters.torch.losses import LossMean
from stepsignal.adapters.torch.updates import UpdateWatcher
from stepsignal.core.tracker import Tracker
from stepsignal.rows.values import Values, flatten, hold_values
from stepsignal.support import checks


class _NotCopied:
    """A module hook that does nothing in a copy or a pickle of its module."""

    def __init__(self, hook: Callable[..., None] | None = None) -> None:
        self._hook = hook

    def __call__(self, *arguments: Any) -> None:
        if self._hook is not None:
            self._hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _NotCopied, ()


class TrackerHook:
    """Inside its ``with`` block, records a step at each update of ``optimizer``.

    Args:
        model: For snapshots. Losses from its eval mode give way to those from train mode.
        criterion: A module whose output, with gradients on, is a micro-batch's loss.
        scaler: The loop's ``GradScaler``, so that an update which it skips is still a step.
    """

    def __init__(
        self,
        tracker: Tracker,
        optimizer: torch.optim.Optimizer,
        *,
        model: torch.nn.Module | None = None,
        criterion: torch.nn.Module | None = None,
        scaler: Any = None,
    ) -> None:
        checks.instance("tracker", tracker, Tracker)
        checks.instance("optimizer", optimizer, torch.optim.Optimizer)
        if model is not None:
            checks.instance("model", model, torch.nn.Module)
        if criterion is not None and not isinstance(criterion, torch.nn.Module):
            raise TypeError(
                f"criterion must be a torch.nn.Module, got {criterion!r}; "
                "with a loss function, call hook.add(loss=loss) instead"
            )
        self.tracker = tracker
        self._optimizer = optimizer
        self._model = model
        self._criterion = criterion
        self._updates = UpdateWatcher(optimizer, scaler, self._begin_step, self._record_step)
        self._controls = TorchControls(model=model, optimizer=optimizer, scaler=scaler)
        self.undo: ExitStack | None = None

    def __enter__(self) -> TrackerHook:
        if self.undo is not None:
            raise RuntimeError("this hook is already attached; enter it once")
        self._added_losses, self._criterion_losses = LossMean(), LossMean()
        self._eval_mode_losses = LossMean()  # they count only if the model trains in that mode
        self._values: Values = {}
        self._warned: set[str] = set()
        self._stop_seen = False
        self._recorded: int | None = None
        self.tracker.native = self._optimizer
        with ExitStack() as undo:
            self.tracker.begin("train", controls=self._controls)
            undo.push(lambda kind, error, traceback: self.tracker.end(error))
            self._updates.attach(undo)
            if self._criterion is not None:
                listener = _NotCopied(self._after_criterion)
                undo.enter_context(self._criterion.register_forward_hook(listener))
            self.undo = undo.pop_all()
        return self

    def __exit__(self, *details: Any) -> None:
        undo, self.undo = self.undo, None
        if undo is not None:
            undo.__exit__(*details)

    @torch.compiler.disable
    def add(self, __mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Give the coming step these values.

        ``loss`` replaces the criterion's and is averaged over the calls; of any other name,
        the last value stays.
        """
        if self.undo is None:
            raise RuntimeError("add() was called outside the hook's `with` block")
        if self._updates.searching:
            return
        values = flatten({} if __mapping is None else __mapping, values)
        has_loss = "loss" in values
        loss = _checked_loss(values.pop("loss"), "the added loss") if has_loss else None
        hold_values(values)
        if has_loss:
            self._added_losses.add(loss)
        self._values.update(values)

    def _after_criterion(self, criterion: Any, inputs: Any, output: Any) -> None:
        if (
            torch.is_grad_enabled()
            and not self._updates.searching
            and self.tracker.phase == "train"
        ):
            eval_mode = self._model is not None and not self._model.training
            losses = self._eval_mode_losses if eval_mode else self._criterion_losses
            losses.add(_checked_loss(output, "the criterion's output"))

    def _begin_step(self) -> None:
        if self.tracker.phase == "train":
            self.tracker.begin_step()

    def _record_step(self) -> None:
        if self.tracker.phase != "train":
            return
        values, self._values = self._values, {}
        sources = (self._added_losses, self._criterion_losses, self._eval_mode_losses)
        means = [mean for mean in map(LossMean.take, sources) if mean is not None]
        if means:
            values = {"loss": means[0], **values}
        elif self._criterion is not None:
            self._warn_once(
                "a step has no loss, because the criterion was not seen with gradients on; "
                "call it as criterion(...), and enter the hook before compiled code first runs"
            )
        if self._stop_seen:
            self._warn_once(
                f"a stop was requested ({self.tracker.stop_reason}), but the loop goes on; "
                "loop over tracker.steps(loader), or check tracker.stop_requested"
            )
        training = self.tracker.internals.state.training
        if self._recorded not in (None, training.recorded):
            self._warn_once(
                "something besides the hook records steps, so they count twice; "
                "give the hook further values with hook.add(...), not tracker.record(...)"
            )
        self.tracker.record(values)
        self._recorded = training.recorded
        self._stop_seen = self.tracker.stop_requested

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)


def _checked_loss(loss: Any, source: str) -> Any:
    if isinstance(loss, torch.Tensor):
        if loss.numel() == 1:
            return loss
        got = f"shape {tuple(loss.shape)}"
    elif isinstance(loss, numbers.Real):
        return float(loss)
    else:
        got = type(loss).__name__
    raise TypeError(
        f"{source} must be one number, got {got}; reduce it, and pass it to "
        "hook.add(loss=...) of a hook that has no criterion"
    )
