"""What happens when a callback or a trigger raises."""

from __future__ import annotations

import sys
from collections import Counter

from stepsignal.core.callback import Callback, Sink
from stepsignal.core.protocols import label_of
from stepsignal.support import checks
from stepsignal.support.errors import logger

_ATTRIBUTED = "stepsignal_attributed"


class StuckSink(BaseException):
    """Raised into a sink's call from outside, to abandon that call.

    It is not an `Exception`, so that a client's retry loop does not catch it.
    """


class ErrorPolicy:
    """Decides whether an error is raised, logged or held back, and notes who raised it."""

    def __init__(self, on_sink_error: str) -> None:
        self._forgive_sinks = (
            checks.one_of("on_sink_error", on_sink_error, ("raise", "warn")) == "warn"
        )
        self._sink_failures: Counter[int] = Counter()
        self._holds_sink_errors = False
        #: The first error of a sink since `hold_sink_errors`, until it is taken.
        self.held: BaseException | None = None

    def handle(self, owner: object, stage: str, error: BaseException) -> list[BaseException]:
        """Log or annotate an error, and return it in a list if it is still to be raised."""
        # A callback that flushes sees the errors of others, and of the device, pass through it.
        if _ATTRIBUTED in vars(error) or not isinstance(error, Exception):
            return [error]
        label = label_of(owner) if isinstance(owner, Callback) else type(owner).__name__
        is_held = self._holds_sink_errors and isinstance(owner, Sink)
        if isinstance(owner, Sink) and (self._forgive_sinks or (is_held and self.held)):
            self._sink_failures[id(owner)] += 1
            count = self._sink_failures[id(owner)]
            if count & (count - 1) == 0:  # 1, 2, 4, 8...: a dead sink must not flood the log
                message = "%s failed in %s (failure %d); training goes on for now"
                logger.warning(message, label, stage, count, exc_info=error)
            return []
        note = f"raised by stepsignal's callback {label} in {stage}"
        vars(error).setdefault("__notes__", []).append(note)
        if sys.version_info < (3, 11):  # older tracebacks do not print notes
            logger.error("%r was %s", error, note)
        if is_held:
            self.held = attributed(error)
            return []
        return [attributed(error)]

    def hold_sink_errors(self) -> None:
        """Start keeping a sink's error in `held`, to be raised at a better moment."""
        self._holds_sink_errors = True

    def stop_holding(self) -> list[BaseException]:
        """Undo `hold_sink_errors`, and return the result of `take_held`."""
        self._holds_sink_errors = False
        return self.take_held()

    def take_held(self) -> list[BaseException]:
        """Return the sink's error that has been held back, in a list, and forget it."""
        held, self.held = self.held, None
        return [] if held is None else [held]


def attributed(error: BaseException) -> BaseException:
    """Mark an error, so that no callback that it passes through is blamed or forgiven for it."""
    vars(error)[_ATTRIBUTED] = True
    return error
