"""Chooses the storage for a path."""

from __future__ import annotations

from contextlib import suppress
from typing import Callable

from stepsignal.storage.remote.uploads import Uploads
from stepsignal.storage.snapshots.folder import ENDED, STOPPING
from stepsignal.storage.snapshots.local import LocalStorage
from stepsignal.storage.snapshots.remote import RemoteStorage
from stepsignal.storage.snapshots.storage import Storage
from stepsignal.storage.snapshots.template import Template
from stepsignal.support.paths import is_url


def storage_for(template: Template, uploads: Callable[[], Uploads] | None = None) -> Storage:
    """Return a template's storage. A writer gives a function that returns its run's queue."""
    if is_url(template.folder):
        return RemoteStorage(template, None if uploads is None else uploads())
    return LocalStorage(template)


def storage_at(path: str) -> Storage:
    """Return the storage of the one snapshot at ``path``, in which a brace is no field."""
    return storage_for(Template(path.replace("{", "{{").replace("}", "}}")))


def clear_pending_stop(path: str) -> None:
    with suppress(OSError):  # it may be pruned, or in a read-only folder
        storage_at(path).set_flag(path, STOPPING, False)


def mark_ended(path: str) -> None:
    with suppress(OSError):  # without the flag, a restart only repeats the end
        storage_at(path).set_flag(path, ENDED, True)
