"""Keeps a run file at a URL, with its meta file, its images and its superseded rows.

They are written in a local folder like any others. What is new in them is uploaded about once a
minute, before each snapshot, and when the run closes.
"""

from __future__ import annotations

import os
import posixpath
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Iterable

from stepsignal.process.identity import new_run_id
from stepsignal.storage.remote import scratch, store
from stepsignal.storage.remote.lease import Lease
from stepsignal.storage.remote.patience import patiently
from stepsignal.storage.remote.repeating import Repeating
from stepsignal.storage.runfile import parts
from stepsignal.storage.runfile.format import superseded_path
from stepsignal.storage.runfile.meta import meta_path
from stepsignal.storage.runfile.part_writer import Part, PartWriter
from stepsignal.support.errors import logger

UPLOAD_SECONDS = 60.0

#: The local folder and the parts of the run file that this process has closed last, by its URL. A
#: script that opens a run for each epoch then need not download it each time.
_last_closed: dict[tuple[int, str], tuple[str, list[Part]]] = {}


class Mirror:
    """The only writer of the run file at ``url``, from its construction until `close`."""

    def __init__(self, url: str) -> None:
        self._url, self._lock = url, threading.Lock()
        name = posixpath.basename(url)
        folder, earlier = _last_closed.pop((os.getpid(), url), ("", None))
        if not (folder and os.path.isfile(os.path.join(folder, name))):
            folder, earlier = os.path.realpath(scratch.path_of(f"run-{new_run_id()}")), None
        self._folder = folder
        #: The local run file.
        self.path = os.path.join(folder, name)
        self._images: list[str] = []
        #: The error that no later try will mend, such as that another run has taken over.
        self._fatal: Exception | None = None
        self._is_closed = self._has_warned = False
        self._is_behind = True
        #: Until this is set, the run may yet be refused, and so the thread uploads nothing.
        self._has_begun = False
        with ExitStack() as opened:
            self._lease = Lease(f"{url}{parts.SUFFIX}/lease.json", url)
            opened.callback(self._lease.release)
            self._download(earlier, opened)
            self._thread = Repeating("rows", self._try_uploading, UPLOAD_SECONDS)
            self._opened = opened.pop_all()

    def _download(self, earlier: list[Part] | None, opened: ExitStack) -> None:
        os.makedirs(self._folder, exist_ok=True)
        check = self._lease.check
        self._rows = PartWriter(self._url, self.path, check)
        self._superseded = PartWriter(superseded_path(self._url), superseded_path(self.path), check)
        for writer in (self._rows, self._superseded):
            opened.callback(writer.close)
        self._rows.open(earlier)
        self._superseded.open(with_old_lines=False)
        self._meta = store.read(meta_path(self._url))
        with suppress(FileNotFoundError):
            os.remove(meta_path(self.path))
        if self._meta is not None:
            Path(meta_path(self.path)).write_bytes(self._meta)

    def add_images(self, paths: Iterable[str]) -> None:
        """Note image files that are whole, before any row names them."""
        self._images += paths

    def note_window(self) -> None:
        """Upload the first window at once, so that others find the run. Raise if it is taken."""
        if not self._has_begun:
            self._has_begun = True
            self.upload_soon()
        if self._fatal is not None:
            raise self._fatal

    def upload_soon(self) -> None:
        self._thread.wake()

    def upload(self) -> None:
        """Upload all that the files have now."""
        with self._lock:
            if self._is_closed:
                if self._is_behind:
                    raise RuntimeError(f"{self._url} lacks rows that could not be uploaded")
                return
            self._rows.upload_parts()
            # What those rows name, or have replaced, must be in the store before they are.
            self._superseded.upload_parts()
            self._superseded.commit()
            while self._images:
                with suppress(FileNotFoundError):  # a cleaner of temporary files has removed it
                    self._upload_file(self._images[0])
                self._images.pop(0)
            self._rows.commit(even_if_empty=True)
            self._upload_meta()

    def _upload_file(self, path: str, suffix: str = "") -> None:
        """Copy a file of the local folder to its place in the store."""
        name = os.path.relpath(path, self._folder).replace(os.sep, "/")
        store.upload(path, f"{posixpath.dirname(self._url)}/{name}{suffix}")

    def _upload_meta(self) -> None:
        with suppress(FileNotFoundError):
            content = Path(meta_path(self.path)).read_bytes()
            if content != self._meta:
                self._lease.check()
                for unreadable in Path(self._folder).glob("*.kept-*"):
                    self._upload_file(str(unreadable), suffix=new_run_id()[:8])
                    unreadable.unlink()
                store.write(meta_path(self._url), content)
                self._meta = content

    def _try_uploading(self) -> None:
        if not self._has_begun:
            return
        try:
            self.upload()
            self._has_warned = False
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("%s. The rows wait on this disk, and are uploaded later", error)
        except Exception as error:
            self._fatal = error

    def close(self, is_refused: bool) -> None:
        """Upload the rest, unless the run was refused before it began, and let the next run in."""
        self._thread.stop()
        try:
            if not is_refused:
                self._upload_rest()
        finally:
            self._is_closed = True
            self._opened.close()
            if is_refused:
                scratch.remove(self._folder)
        if not is_refused:
            while _last_closed:
                (pid, _), (folder, _) = _last_closed.popitem()
                if pid == os.getpid():  # a forked child leaves its parent's folder alone
                    scratch.remove(folder)
            _last_closed[os.getpid(), self._url] = self._folder, self._rows.parts

    def _upload_rest(self) -> None:
        scratch.keep(self._folder)  # in case this process is killed while it tries
        try:
            patiently(self.upload)
        except (OSError, RuntimeError) as error:
            message = (
                f"the newest rows of {self._url} are only in {self.path}, because: {error}. "
                "read_run takes that file; delete its folder when you no longer need it"
            )
            raise (OSError if isinstance(error, OSError) else RuntimeError)(message) from None
        self._is_behind = False
        if not os.path.exists(f"{self.path}.unwritten"):  # a log line has named that file
            scratch.let_go(self._folder)
