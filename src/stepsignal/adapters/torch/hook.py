"""Turns optimizer updates into steps."""

from __future__ import annotations

import numbers
import threading
from contextlib import ExitStack
from typing import Any, Callable, Mapping

import torch
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook

from stepsignal.adapters.base import coming_step
from stepsignal.adapters.torch.controls import TorchControls
from stepsignal.adapters.torch.misuse import LoopChecks
from stepsignal.adapters.torch.passes import Passes
from stepsignal.adapters.torch.prepared import scaler_of, unprepared
from stepsignal.adapters.torch.shards import tensors_of
from stepsignal.adapters.torch.updates import UpdateWatcher
from stepsignal.arrays.torch import CAPTURED
from stepsignal.arrays.torch_devices import is_capturing
from stepsignal.controls import Controls, as_controls
from stepsignal.core.filters import AdditionFilter
from stepsignal.layers.attached import remade_later
from stepsignal.layers.health import WeightCheck
from stepsignal.rows.names import flatten
from stepsignal.rows.values import hold_row, hold_value
from stepsignal.support import checks
from stepsignal.tracker import Tracker

_REPLICAS = threading.Lock()  # DataParallel runs each replica in its own thread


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

    Several passes before one update are micro-batches, and their losses are averaged. With LBFGS or
    a sharpness-aware optimizer, the later passes run on changed weights, and only the first pass's
    loss is recorded.

    The hook tells those two cases apart by watching a sample of the weights. That fails if a second
    pass goes through ``torch.func.functional_call``, or if an embedding's ``max_norm`` changes
    weights between micro-batches. In those cases, compute the step's loss yourself and pass it to
    `add`.

    With several optimizers, give it the one that steps last, and ``controls`` that have them all.

    Under ``torch.compile``, enter the block before the compiled code first runs. The update and
    `add` are graph breaks. With ``mode="reduce-overhead"``, a backward pass must reach the
    optimizer's first or last weight; otherwise use `add` instead of ``criterion``.

    A captured CUDA graph runs no hooks, so call ``tracker.record`` after each replay instead. A
    load replaces the optimizer's moments, so capture the graph after a resume, and again after a
    rollback.

    Args:
        model: The model, for snapshots. A loss computed in its eval mode counts only if the step
            has none from train mode.
        criterion: A module whose output, with gradients on, is a micro-batch's loss.
        scaler: The loop's ``GradScaler``, for snapshots. An update that it skips is still a step.
            If Accelerate has prepared the optimizer, its scaler is found without this argument.
        controls: Controls to use instead of the ones that the hook makes from ``model``,
            ``optimizer``, ``scaler`` and ``scheduler``.
        scheduler: The optimizer's scheduler, or a list of them, for snapshots and `Decay`.
    """

    def __init__(
        self,
        tracker: Tracker,
        optimizer: torch.optim.Optimizer,
        *,
        model: torch.nn.Module | None = None,
        criterion: torch.nn.Module | None = None,
        scaler: Any = None,
        controls: Controls | None = None,
        scheduler: Any = None,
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
        if isinstance(criterion, torch.nn.DataParallel):  # it returns a loss for each replica
            criterion = criterion.module
        self._criterion = criterion
        self._inner = unprepared(optimizer)
        self._scaler = scaler_of(optimizer) if scaler is None else scaler
        schedulers = {"scheduler": scheduler}
        if isinstance(scheduler, (list, tuple)):
            schedulers = {f"scheduler_{index}": member for index, member in enumerate(scheduler)}
        parts = {"model": model, "optimizer": optimizer, "scaler": self._scaler, **schedulers}
        self._controls = as_controls(controls) or remade_later(
            TorchControls(**parts), TorchControls, **parts
        )
        self.undo: ExitStack | None = None

    def __enter__(self) -> TrackerHook:
        if self.undo is not None:
            raise RuntimeError("this hook is already attached; enter it once")
        self._step = coming_step(self.tracker)
        self._checks = LoopChecks(self.tracker, self._inner, self._criterion is not None)
        self.tracker.native = self._optimizer
        updates = UpdateWatcher(self._inner, self._scaler, self._begin_step, self._record_step)
        self._updates, self._passes = updates, Passes(self._inner)
        with ExitStack() as undo:
            # It forms a reference cycle with the hook, which would keep the model alive.
            undo.callback(delattr, self, "_updates")
            self.tracker.begin("train", controls=self._controls)
            undo.push(lambda kind, error, traceback: self.tracker.end(error))
            undo.push(self._checks.at_exit)
            updates.attach(undo)
            watch_others = torch.compiler.disable(self._after_any_update)
            undo.enter_context(register_optimizer_step_post_hook(watch_others))
            AdditionFilter.of(self.tracker).ignore_while(lambda: updates.searching, undo)
            self._step.screen_loss = self._passes.screen
            undo.callback(setattr, self._step, "screen_loss", None)
            self._backward_hooks_on_cpu = undo.enter_context(ExitStack())
            if self._criterion is not None:
                # PyTorch 2.3 can compile the call of a function here, but not that of a method.
                listener = _NotCopied(lambda *call: self._after_criterion(*call))
                undo.enter_context(self._criterion.register_forward_hook(listener))
                self._hold_losses_in_backward(undo)
            self.undo = undo.pop_all()
        return self

    def __exit__(self, *details: Any) -> None:
        undo, self.undo = self.undo, None
        if undo is not None:
            undo.__exit__(*details)

    @torch.compiler.disable
    def add(self, __mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Add values as `Tracker.add` does, but always to the coming training step.

        ``loss`` replaces the criterion's loss, and must be one number.
        """
        if self.undo is None:
            raise RuntimeError("add() was called outside the hook's `with` block")
        if self._updates.searching:
            return
        values = flatten({} if __mapping is None else __mapping, values)
        if "loss" in values:
            values["loss"] = _checked_loss(values["loss"], "the added loss")
        with _REPLICAS:
            self._step.add(*hold_row(values))

    def _after_criterion(self, criterion: Any, inputs: Any, output: Any) -> None:
        """Take the criterion's output as a micro-batch's loss, unless the user adds a loss."""
        if (
            torch.is_grad_enabled()
            and not self._updates.searching
            and self.tracker.phase == "train"
        ):
            eval_mode = self._model is not None and not self._model.training
            loss = _checked_loss(output, "the criterion's output")
            if torch.compiler.is_compiling() and isinstance(loss, torch.Tensor):
                # A plain clone can be traced, unlike `hold_value`.
                self._step.add_fallback_loss(loss.detach().clone(), eval_mode)
            else:
                with _REPLICAS:
                    held = self._passes.screen(hold_value(loss), eval_mode)
                    self._step.add_fallback_loss(held, eval_mode)

    def _hold_losses_in_backward(self, undo: ExitStack) -> None:
        """Hook the backward pass, to hold the losses that compiled code has produced.

        Such a loss may lie in a CUDA graph's memory, which is reused after the backward pass. On
        the CPU only `Passes` needs that moment, and so only a loop with several losses a step.
        """
        weights = [
            weight
            for weight in tensors_of(self._inner)
            if weight.requires_grad and weight.is_leaf and not is_lazy(weight)
        ]
        hold = torch.compiler.disable(lambda weight: self._step.hold_fallback_losses())
        for weight in {*weights[:1], *weights[-1:]}:
            hooks = self._backward_hooks_on_cpu if weight.is_cpu else undo
            hooks.enter_context(weight.register_post_accumulate_grad_hook(hold))

    def _begin_step(self, has_closure: bool) -> None:
        weights = self._inner.param_groups[0]["params"]
        if weights and not weights[0].is_cpu and is_capturing(weights[0].device):
            raise RuntimeError(f"TrackerHook cannot count an update that is {CAPTURED}")
        if self.tracker.phase == "train":
            self._passes.before_update(has_closure)
            self.tracker.begin_step()

    def _record_step(self) -> None:
        if self.tracker.phase != "train":
            return
        self._checks.before_record()
        if self._updates.has_seen_scaler:
            WeightCheck.of(self.tracker).note_loss_scaler()
        if self._passes.is_first_step and not self._passes.has_seen_several:
            self._backward_hooks_on_cpu.close()
        self._passes.end_step()
        self.tracker.record()
        self._checks.after_record()

    def _after_any_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        is_part_of_ours = optimizer in self._updates.optimizers or self._updates.is_under_way
        if not is_part_of_ours and self.tracker.phase == "train":
            self._checks.after_other_update(optimizer)
            self._passes.after_other_update()


def _checked_loss(loss: Any, source: str) -> Any:
    if isinstance(loss, torch.Tensor):
        if loss.numel() == 1:
            return loss.reshape(()) if loss.ndim else loss
        got = f"shape {tuple(loss.shape)}"
    elif isinstance(loss, numbers.Real):
        return float(loss)
    else:
        got = type(loss).__name__
    raise TypeError(
        f"{source} must be one number, got {got}; reduce it, and pass it to "
        "hook.add(loss=...) of a hook that has no criterion"
    )
