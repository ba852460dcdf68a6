"""Collects the errors of clean-ups that must all run, and adds paths to errors of writes."""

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
    """Add ``path`` to an error, because a failed write, as on a full disk, names no file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno is not None:
            error.filename = error.filename or path
        elif len(error.args) == 1 and isinstance(error.args[0], str):  # from NumPy or PyTorch
            error.args = (f"{error.args[0]} (while writing {path})",)
        raise


def raise_first(errors: Sequence[BaseException], unless: BaseException | None = None) -> None:
    """Raise the first error and log the others.

    If ``unless`` is an error that is already on its way, log them all so that none hides it.
    """
    if not errors:
        return
    # An interrupt goes first: a loop that catches a callback's error must still see Ctrl-C.
    first = unless or min(errors, key=lambda error: isinstance(error, Exception))
    for error in errors:
        if error is not first:
            logger.error("a further error, besides %r", first, exc_info=error)
    if unless is None:
        raise first
