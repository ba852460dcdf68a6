"""Several things that must all happen, even if one of them fails."""

from __future__ import annotations

import logging
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Sequence

logger = logging.getLogger("stepsignal")


def attempt(errors: list[BaseException], action: Callable[..., Any], *arguments: Any) -> None:
    """Run one of several clean-ups, so that its failure does not skip the rest."""
    try:
        action(*arguments)
    except BaseException as error:
        errors.append(error)


@contextmanager
def naming_path(path: str) -> Iterator[None]:
    """A write that fails, as on a full disk, does not know its file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno is not None:
            error.filename = error.filename or path
        elif len(error.args) == 1 and isinstance(error.args[0], str):  # as NumPy's and PyTorch's
            error.args = (f"{error.args[0]} (while writing {path})",)
        raise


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
