"""Resolves the paths that users give, and shortens paths for messages."""

from __future__ import annotations

import os
import re
from itertools import count

# A pathlib.Path drops a URL's second slash, and on Windows turns the first into a backslash.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]")


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def absolute(path: str | os.PathLike[str]) -> str:
    """Return the path with ``~`` expanded, and unaffected by a later ``os.chdir``."""
    text = os.fspath(path)
    if is_url(text):
        raise ValueError(
            f"{text} is a URL; give a path on a local or mounted file system, and copy from there"
        )
    return os.path.join(os.getcwd(), os.path.expanduser(text))


def kept_name(path: str) -> str:
    """Return an unused name for a file or folder that must be moved away from ``path``."""
    names = (f"{path}.kept-{number}" for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def shown(path: str) -> str:
    """Return a path for a message: relative if it lies below the working directory."""
    try:
        here = os.path.join(os.getcwd(), "")
    except OSError:
        return path
    return path[len(here) :] if path.startswith(here) else path
