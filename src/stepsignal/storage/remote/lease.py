"""Lets one live run at a time write at a URL, whichever machines the runs are on.

A store has no locks, so the writer keeps a small file there, which it renews every few seconds.
Another run that finds the file watches it. If it changes, that run is refused. If it stays the same
for a while, its writer is taken for dead. Should that writer have only lost its connection, it
finds out when it checks the file, which it does before it replaces or deletes anything.
"""

from __future__ import annotations

import json
import os
import platform
import threading
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep, time
from typing import Any

from stepsignal.process.identity import new_run_id
from stepsignal.storage.remote import store
from stepsignal.storage.remote.patience import PATIENCE
from stepsignal.storage.remote.repeating import Repeating
from stepsignal.support.errors import logger
from stepsignal.support.system import is_alive

RENEW_SECONDS = 10.0
WATCH_SECONDS = 25.0
#: A lease of this age needs no watching. S3 itself refuses a clock that is 15 minutes off.
_STALE_SECONDS = 30 * 60
_LOOKS_PER_RENEWAL = 10

#: The ids of the leases that this process holds.
_HELD: set[str] = set()
#: The processes whose leases this one has watched in vain, so that it waits only once for each.
_GONE: set[tuple[Any, Any]] = set()


def read_lease(url: str) -> dict[str, Any]:
    return _decoded(store.read(url))


def _decoded(content: bytes | None) -> dict[str, Any]:
    with suppress(ValueError):
        found = json.loads(content or b"")
        if isinstance(found, dict):
            return found
    return {}


def _machine() -> str:
    """Return a name that processes share only if they see each other's process ids."""
    with suppress(OSError):  # containers and cloned machines may share a host name
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return platform.node()


def _is_known_to_be_gone(holder: dict[str, Any]) -> bool:
    """Return whether the holder of a lease, which is none of this process's runs, is dead."""
    machine, pid = holder.get("machine"), holder.get("pid", 0)
    if machine == _machine() and (pid == os.getpid() or not is_alive(pid)):
        return True
    return (machine, pid) in _GONE or time() > holder.get("time", 0) + _STALE_SECONDS


class Lease:
    """The right to write ``what``, from construction until `release`. ``url`` is of its file."""

    def __init__(self, url: str, what: str) -> None:
        self._url, self._what, self._id = url, what, new_run_id()
        self._lock = threading.Lock()
        self._is_used = False
        PATIENCE.restore()
        try:
            self._acquire()
        except store.StoreError as error:
            advice = "check the URL, the store's address, and the credentials and their rights"
            raise store.StoreError(f"{what} cannot be used; {advice}. The cause: {error}") from None
        _HELD.add(self._id)
        self._renewals = Repeating("lease", self._try_renewing, RENEW_SECONDS)

    def _acquire(self) -> None:
        store.check_bucket(self._url)
        self._original = self._wait_until_free()
        #: What the writers keep in the file for readers. The next `renew` stores a change.
        self.notes: list[Any] = _decoded(self._original).get("notes", [])
        store.write(f"{self._url}.probe", b"")  # a missing permission is an error now, not later
        store.remove(f"{self._url}.probe")
        self._write(is_held=True)

    def _wait_until_free(self) -> bytes | None:
        """Return the file's content once no live run holds it, or raise if one does."""
        first = latest = store.read(self._url)
        holder = _decoded(first)
        if holder.get("id") in _HELD:
            raise self._in_use(holder)
        if not holder.get("is_held") or _is_known_to_be_gone(holder):
            return first
        message = "watching %s for up to %.0f s, to see whether the run that wrote it is alive"
        logger.warning(message, self._what, WATCH_SECONDS)
        deadline = monotonic() + WATCH_SECONDS
        while latest == first and monotonic() < deadline:
            sleep(RENEW_SECONDS / _LOOKS_PER_RENEWAL)
            latest = store.read(self._url)
        if latest != first and _decoded(latest).get("is_held"):
            raise self._in_use(_decoded(latest))
        if latest == first:
            _GONE.add((holder.get("machine"), holder.get("pid")))
        return latest

    def _in_use(self, holder: dict[str, Any]) -> RuntimeError:
        return RuntimeError(
            f"another run is writing {self._what}, as process {holder.get('pid')} on "
            f"{holder.get('host')}; give each run its own URL, and the ranks of one run a group, "
            "or {rank} in the URL"
        )

    def check(self) -> None:
        """Raise a ``RuntimeError`` if another run has taken over. Call it before each change."""
        with self._lock:
            self._check()
            self._is_used = True

    def renew(self) -> None:
        with self._lock:
            self._check()
            self._write(is_held=True)

    def _check(self) -> None:
        if self._id not in _HELD:
            raise RuntimeError(f"this run no longer writes {self._what}")
        holder = read_lease(self._url)
        if holder.get("id", self._id) != self._id:
            raise self._in_use(holder)

    def _try_renewing(self) -> None:
        with suppress(OSError, RuntimeError):  # the next upload meets the same error
            self.renew()

    def _write(self, is_held: bool) -> None:
        holder = {
            "id": self._id,
            "host": platform.node(),
            "machine": _machine(),
            "pid": os.getpid(),
        }
        content = {**holder, "time": time(), "is_held": is_held, "notes": self.notes}
        store.write(self._url, json.dumps(content).encode())

    def release(self) -> None:
        """Let the next run in at once. A run that has changed nothing leaves no trace."""
        self._renewals.stop()
        try:
            if not PATIENCE.has_run_out:
                with self._lock, suppress(
                    OSError, RuntimeError
                ):  # the next run then has to watch it
                    self._check()
                    _HELD.discard(self._id)
                    if self._is_used:
                        self._write(is_held=False)
                    elif self._original is None:
                        store.remove(self._url)
                    else:
                        store.write(self._url, self._original)
        finally:
            _HELD.discard(self._id)
