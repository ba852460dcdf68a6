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


class UpdateWatcher:
    """Calls ``before`` and ``after`` once per update, even if it is skipped or nested."""

    def __init__(
        self, optimizer: Any, scaler: Any, before: Callable[[], None], after: Callable[[], None]
    ) -> None:
        self._optimizer = optimizer
        self._scaler = scaler
        self._before, self._after = before, after
        self._depth = 0  # a subclass that calls super().step() runs the hooks twice
        self._in_scaler = self._is_attached = False
        #: True while a closure runs again, at trial weights, as in the line search of LBFGS.
        self.searching = False
        self.has_seen_scaler = False

    @property
    def is_under_way(self) -> bool:
        return self._depth > 0

    def attach(self, undo: ExitStack) -> None:
        eager = torch.compiler.disable
        self._is_attached = True
        undo.callback(setattr, self, "_is_attached", False)
        undo.enter_context(self._optimizer.register_step_pre_hook(eager(self._before_step)))
        undo.enter_context(self._optimizer.register_step_post_hook(eager(self._after_step)))
        self._wrap_scaler(undo)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if self._depth and not _inside_another_step():
            self._depth = 0  # the last step raised, so its post hook never ran
        if self._depth == 0 and not self._in_scaler:
            self._before()
        self._depth += 1
        if self._depth == 1 and len(args) > 1 and callable(args[1]):
            args = (args[0], self._first_call_only(args[1]), *args[2:])
        elif self._depth == 1 and callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self._first_call_only(kwargs["closure"])}
        return args, kwargs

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

    def _wrap_scaler(self, undo: ExitStack) -> None:
        """Patch the scaler's ``step``, so that an update that it skips is still seen.

        A scaler has no hooks, and does not run the optimizer's hooks when a gradient overflows. If
        no scaler was given, the loop may still use one, so the class ``GradScaler`` is patched.
        """
        if self._scaler is not None:
            replace(undo, self._scaler, "step", self._watching(self._scaler.step, index=0))
            return
        kind = torch.amp.GradScaler
        undo.callback(setattr, kind, "step", kind.step)
        kind.step = self._watching(kind.step, index=1)

    def _watching(self, step: Callable[..., Any], index: int) -> Any:
        """Wrap a scaler's ``step``. ``index`` is the optimizer's position among its arguments."""

        @functools.wraps(step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            optimizer = args[index] if len(args) > index else kwargs.get("optimizer")
            if optimizer is not self._optimizer or not self._is_attached:
                return step(*args, **kwargs)
            self._before()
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
    codes = (frame.f_code for frame in stack())
    steps = [
        code
        for code in codes
        if code.co_filename == _OPTIMIZER_SOURCE and "wrapper" in code.co_name
    ]
    return len(steps) > 1
