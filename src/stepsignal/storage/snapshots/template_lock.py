"""Lets one live run at a time on this machine write a template's snapshots."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile

from stepsignal.storage import lock
from stepsignal.storage.snapshots.template import Template


class TemplateLock:
    """The lock on a template's snapshots, held from construction until `release`.

    Its file lies in the temporary folder, so that a kill leaves none among the snapshots.
    """

    def __init__(self, template: Template) -> None:
        user = os.getuid() if hasattr(os, "getuid") else ""
        digest = hashlib.sha256(os.fsencode(f"{user} {template.key}")).hexdigest()[:32]
        self._path = os.path.join(tempfile.gettempdir(), f"stepsignal-{digest}.lock")
        try:
            self._file = lock.open_exclusively(self._path)
        except RuntimeError:
            raise in_use_error(template) from None

    def release(self) -> None:
        if self._file.closed:  # as it is in a forked child
            return
        try:
            os.remove(self._path)  # before unlocking, after which it might be the next run's
        except OSError:
            lock.release(self._file)
            with contextlib.suppress(OSError):
                os.remove(self._path)  # Windows removes only a file that nobody has open
        lock.release(self._file)


def in_use_error(template: Template) -> RuntimeError:
    return RuntimeError(
        f"another run is saving snapshots at {template.text}; give each run its own path, and "
        "the ranks of one run a group, or {rank} in the path"
    )
