"""Several things that must all happen, even if one of them fails."""

from __future__ import annotations

import logging
from typing import Any, Callable, Sequence

logger = logging.getLogger("stepsignal")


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
