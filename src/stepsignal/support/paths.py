"""Resolves the paths and URLs that users give, and shortens paths for messages."""

from __future__ import annotations

import os
import posixpath
import re
from itertools import count

from stepsignal.support.masking import masked

# A pathlib.Path drops a URL's second slash, and on Windows turns the first into a backslash.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::[\w:]+)?:[/\\]")


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def absolute(path: str | os.PathLike[str]) -> str:
    """Return the path with ``~`` expanded, and unaffected by a later ``os.chdir``; or the URL."""
    text = local_or_url(path)
    return text if is_url(text) else os.path.join(os.getcwd(), os.path.expanduser(text))


def local_or_url(path: str | os.PathLike[str]) -> str:
    """Return a local path as it is, and a URL in its usual spelling.

    Every URL passes through here, and one with a credential is refused. So any path may be shown.
    """
    text = os.fspath(path)
    if not is_url(text):
        return text
    scheme, _, rest = text.replace("\\", "/").partition(":")
    if scheme == "file":
        return re.sub(r"^(//)?(/(?=[A-Za-z]:))?", "", rest)
    host, _, below = rest.lstrip("/").partition("/")
    user = host.rpartition("@")[0]
    has_password = ":" in user or (":" in host and "@" in below)  # it may hold a slash
    if "::" in re.sub(r"\[[\w:]*\]", "", text):  # an IPv6 address has two colons as well
        raise ValueError(f"{masked(text)} is a chain of URLs; give the store's own URL")
    if has_password or "?" in rest or (user and scheme.startswith("http")):
        raise ValueError(
            f"{masked(f'{scheme}://{host}/{below}')} has a password or a query, which could end up "
            "in logs; give credentials in the environment, or in fsspec's configuration"
        )
    slashes = "///" if rest.startswith("///") else "//"
    return f"{scheme}:{slashes}{posixpath.normpath(f'{host}/{below}')}"


def resolved(path: str | os.PathLike[str]) -> str:
    """Return a text that is the same for every spelling of a path or a URL."""
    text = local_or_url(path)
    return text if is_url(text) else os.path.realpath(text)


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
