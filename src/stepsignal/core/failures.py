"""What happens when a callback or a trigger raises."""

from __future__ import annotations

import logging
import sys
from collections import Counter
from typing import Any, Callable, Sequence

from stepsignal.core import checks
from stepsignal.core.callback import Callback, Sink

logger = logging.getLogger("stepsignal")

_NOTE = "raised by stepsignal's callback "


class ErrorPolicy:
    def __init__(self, on_sink_error: str) -> None:
        self._forgive_sinks = (
            checks.one_of("on_sink_error", on_sink_error, ("raise", "warn")) == "warn"
        )
        self._sink_failures: Counter[int] = Counter()

    def handle(self, owner: object, stage: str, error: BaseException) -> list[BaseException]:
        """Log or annotate an error, and return it in a list if it is still to be raised."""
        # A callback that flushes sees the errors of the others pass through it.
        attributed = any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ()))
        if attributed or not isinstance(error, Exception):
            return [error]
        label = owner._label() if isinstance(owner, Callback) else type(owner).__name__
        if self._forgive_sinks and isinstance(owner, Sink):
            self._sink_failures[id(owner)] += 1
            count = self._sink_failures[id(owner)]
            if count & (count - 1) == 0:  # 1, 2, 4, 8...: a dead sink must not flood the log
                message = "%s failed in %s (failure %d); training goes on"
                logger.warning(message, label, stage, count, exc_info=error)
            return []
        _add_note(error, f"{_NOTE}{label} in {stage}")
        return [error]


def _add_note(error: BaseException, note: str) -> None:
    vars(error).setdefault("__notes__", []).append(note)
    if sys.version_info < (3, 11):  # older tracebacks do not print notes
        logger.error("%r was %s", error, note)


def attempt(errors: list[BaseException], action: Callable[..., Any], *arguments: Any) -> None:
    """Run one of several clean-ups, so that its failure does not skip the rest."""
    try:
        action(*arguments)
    except BaseException as error:
        errors.append(error)


def raise_first(errors: Sequence[BaseException], unless: BaseException | None = None) -> None:
    """Raise the first error and log the rest; log them all if they would mask ``unless``."""
    if not errors:
        return
    # An interrupt goes first: a loop that catches a callback's error must still see Ctrl-C.
    first = unless or min(errors, key=lambda error: isinstance(error, Exception))
    for error in errors:
        if error is not first:
            logger.error("a further error, besides %r", first, exc_info=error)
    if unless is None:
        raise first
