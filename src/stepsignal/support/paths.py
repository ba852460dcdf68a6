"""Paths that users give, fixed at the moment when they give them."""

from __future__ import annotations

import os
import re
from itertools import count

# A Path has dropped the second slash, or turned it.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]")


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def absolute(path: str | os.PathLike[str]) -> str:
    """With ``~`` expanded, and out of reach of a later ``os.chdir``."""
    text = os.fspath(path)
    if is_url(text):
        raise ValueError(
            f"{text} is a URL; give a path on a local or mounted file system, and copy from there"
        )
    return os.path.join(os.getcwd(), os.path.expanduser(text))


def kept_name(path: str) -> str:
    """An unused name for what must make way at ``path``."""
    names = (f"{path}.kept-{number}" for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def shown(path: str) -> str:
    """As short as it can be told from the working directory."""
    try:
        here = os.path.join(os.getcwd(), "")
    except OSError:
        return path
    return path[len(here) :] if path.startswith(here) else path
