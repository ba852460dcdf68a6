"""Tells one optimizer update from the several hook calls that PyTorch may make for it."""

from __future__ import annotations

import functools
import sys
from contextlib import ExitStack
from typing import Any, Callable

import torch

from stepsignal.adapters.hooking import replace
from stepsignal.support.callers import stack

_OPTIMIZER_SOURCE = sys.modules[torch.optim.Optimizer.__module__].__file__


def closure_in(args: Any, kwargs: Any) -> Any:
    """Return the closure among the arguments that an optimizer's hook is given, or None."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    return closure if callable(closure) else None


def with_closure(closure: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Return the arguments of a step that has a closure, with this closure in its place."""
    if len(args) > 1:
        return (args[0], closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure}


class UpdateWatcher:
    """Calls ``before`` and ``after`` once per update, even if it is skipped or nested.

    ``before`` is told whether the update has a closure.
    """

    def __init__(
        self, optimizer: Any, scaler: Any, before: Callable[[bool], None], after: Callable[[], None]
    ) -> None:
        #: The optimizer, and any that it wraps: the loop may update through a method of its own.
        self.optimizers = [optimizer] + [
            inner
            for inner in vars(optimizer).values()
            if isinstance(inner, torch.optim.Optimizer)
            and inner.param_groups is optimizer.param_groups
        ]
        self._scaler = scaler
        self._before, self._after = before, after
        self._depth = 0  # a subclass that calls super().step() runs the hooks twice
        self._in_scaler = False
        #: True while a closure runs again, at trial weights, as in the line search of LBFGS.
        self.searching = False
        self.has_seen_scaler = False

    @property
    def is_under_way(self) -> bool:
        return self._depth > 0

    def attach(self, undo: ExitStack) -> None:
        """Hook the optimizer, and patch the scaler's ``step`` to see the updates that it skips.

        If no scaler was given, the loop may still use one, so the class ``GradScaler`` is patched.
        """
        eager = torch.compiler.disable
        undo.callback(self.optimizers.clear)  # another hook's patch may go on calling this one's
        for optimizer in self.optimizers:
            undo.enter_context(optimizer.register_step_pre_hook(eager(self._before_step)))
            undo.enter_context(optimizer.register_step_post_hook(eager(self._after_step)))
        owner, index = (torch.amp.GradScaler, 1) if self._scaler is None else (self._scaler, 0)
        replace(undo, owner, "step", self._watching(owner.step, index))

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self._depth and not _inside_another_step():
            self._depth = 0  # the last step raised, so its post hook never ran
        closure = None if self._depth else closure_in(args, kwargs)
        if self._depth == 0 and not self._in_scaler:
            self._before(closure is not None)
        self._depth += 1
        if closure is None:
            return None
        return with_closure(self._first_call_only(closure), args, kwargs)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if self._depth == 0 and not self._in_scaler:
            self._after()

    def _first_call_only(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the closure so that ``searching`` is true during every call of it but the first."""
        called = False

        def watched(*args: Any, **kwargs: Any) -> Any:
            nonlocal called
            self.searching, called = called, True
            try:
                return closure(*args, **kwargs)
            finally:
                self.searching = False

        return watched

    def _watching(self, step: Callable[..., Any], index: int) -> Any:
        """Wrap a scaler's ``step``. ``index`` is the optimizer's position among its arguments."""

        @functools.wraps(step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            optimizer = args[index] if len(args) > index else kwargs.get("optimizer")
            if optimizer not in self.optimizers:
                return step(*args, **kwargs)
            self._before(False)
            self._in_scaler = True
            self.has_seen_scaler |= bool(index and args[0].is_enabled())
            try:
                result = step(*args, **kwargs)
            finally:
                self._in_scaler = False
            self._after()
            return result

        return torch.compiler.disable(watched)


def _inside_another_step() -> bool:
    """Return whether the function that PyTorch puts around each step is on the stack twice."""
    return sum(frame.f_code.co_filename == _OPTIMIZER_SOURCE for frame in stack()) > 1
