"""The calls to a store that fsspec reaches by URL.

They assume only what an object store offers: a file is written whole, and can then be read. There
is no rename and no append, and a listing may be out of date. Any failure is a `StoreError`.
"""

from __future__ import annotations

import os
import posixpath
import re
import tempfile
import threading
from contextlib import contextmanager, suppress
from typing import Any, Iterator, Sequence

from stepsignal.support.extras import require
from stepsignal.support.masking import masked
from stepsignal.support.paths import is_url

#: A store that never answers would otherwise be waited for as long as its driver likes.
ANSWER_SECONDS = 20.0
_SLOWEST_BYTES_PER_SECOND = 20_000
_S3_PIECE_BYTES = 8 * 2**20
_MOST_S3_PIECES = 9000


class StoreError(OSError):
    """A call to a store has failed, and may work later. It never means that a file is missing."""


def require_driver(url: str) -> None:
    """Raise an error that names the package to install, unless fsspec can reach such a URL."""
    require("fsspec", extra="remote")
    import fsspec

    scheme = url.partition(":")[0] if is_url(url) else "file"
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise ModuleNotFoundError(f"{url} needs another package: {error}") from error
    except ValueError:
        raise ValueError(f"{url} is of a kind that fsspec does not know, {scheme!r}") from None


@contextmanager
def _calling(verb: str, url: str) -> Iterator[tuple[Any, str]]:
    """Yield the file system of a URL, and its path there."""
    require_driver(url)
    import fsspec

    system = None
    try:
        system, path = fsspec.core.url_to_fs(url)
        system.invalidate_cache()  # it would answer from what it has seen before others wrote
        if system.async_impl and not threading.main_thread().is_alive():
            system.loop.set_default_executor(_executor_without_threads())
        yield system, path
    except Exception as error:
        if system is not None and not system.async_impl:
            system.clear_instance_cache()  # such a driver does not reconnect by itself
        # The driver's own error may show an address with a credential in it, so it is left out.
        cause = masked(f"{error} ({type(error).__name__})".lstrip())
        raise StoreError(f"cannot {verb} {url}: {cause}") from None


@contextmanager
def _unless_missing(system: Any, path: str) -> Iterator[None]:
    """Suppress the error of a call on a missing file, for which some drivers have their own."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        pass
    except Exception:
        if system.async_impl or not _is_missing(system, path):
            raise


def _is_missing(system: Any, path: str) -> bool:
    try:
        system.info(path)  # unlike ``exists``, this raises if the store fails
    except FileNotFoundError:
        return True
    return False


def _deadline(system: Any, size: int = 0) -> dict[str, float]:
    """Return the option that limits the time of a call, for the drivers that have one."""
    seconds = ANSWER_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
    return {"timeout": seconds} if system.async_impl else {}


def _executor_without_threads() -> Any:
    """Return an executor for a run that is closed at exit, when Python's own takes no more work.

    A driver uses it to look up the store's address, for instance.
    """
    from concurrent.futures import Future, ThreadPoolExecutor

    class Inline(ThreadPoolExecutor):
        def submit(self, function: Any, *arguments: Any) -> Any:  # type: ignore[override]
            future: Any = Future()
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)
            return future

    return Inline()


def read(url: str, start: int | None = None, end: int | None = None) -> bytes | None:
    """Return a file's bytes, or None if there is no such file."""
    with _calling("read", url) as (system, path), _unless_missing(system, path):
        return bytes(
            system.cat_file(
                path, start=start, end=end, **_deadline(system, (end or 0) - (start or 0))
            )
        )
    return None


def read_many(urls: Sequence[str]) -> list[bytes | None]:
    """Return what `read` would for each of these files of one store, in parallel if possible."""
    if not urls:
        return []
    with _calling("read", posixpath.dirname(urls[0])) as (system, _):
        if system.async_impl:
            # Unlike ``cat``, this takes no bracket in a name for a pattern.
            found = system.cat_ranges(list(urls), [None] * len(urls), [None] * len(urls))
            for one in found:
                if isinstance(one, Exception) and not isinstance(one, FileNotFoundError):
                    raise one
            return [None if isinstance(one, Exception) else one for one in found]
    return [read(url) for url in urls]


def size_of(url: str) -> int | None:
    """Return a file's size, or None if there is no such file."""
    with _calling("read", url) as (system, path), _unless_missing(system, path):
        info = system.info(path, **_deadline(system))
        return None if info["type"] == "directory" else int(info["size"])
    return None


def list_folder(url: str) -> tuple[list[str], list[str]]:
    """Return the names of the folders and of the files in a folder, which need not exist."""
    entries = []
    with _calling("list", url) as (system, path), _unless_missing(system, path):
        entries = [one for one in system.ls(path, detail=True) if one["name"].rstrip("/") != path]
    folders, files = [], []  # type: list[str], list[str]
    for entry in entries:
        name = posixpath.basename(entry["name"].rstrip("/"))
        (folders if entry["type"] == "directory" else files).append(name)
    return sorted(folders), sorted(files)


def check_bucket(url: str) -> None:
    """Raise if the URL's bucket does not exist, which would otherwise look like an empty one."""
    with _calling("find", url) as (system, path):
        if _has_buckets(path):
            bucket = path.partition("/")[0]
            try:
                system.info(bucket, **_deadline(system))
            except FileNotFoundError:
                raise FileNotFoundError(f"there is no bucket named {bucket!r}") from None
            except PermissionError:
                pass  # a user may have the rights to one folder only


def _has_buckets(path: str) -> bool:
    """Return whether this is the path of an object store. Those of other stores have a root."""
    return not re.match(r"/|\w+:/", path)


def _make_parent(system: Any, path: str) -> None:
    if not _has_buckets(path):  # an object store needs no folders, and would create the bucket
        system.makedirs(posixpath.dirname(path), exist_ok=True)


def write(url: str, content: bytes) -> None:
    with _calling("write", url) as (system, path):
        _make_parent(system, path)
        system.pipe_file(path, content, **_deadline(system, len(content)))


def upload(file: str, url: str) -> None:
    size = os.path.getsize(file)  # a missing local file is not the store's fault
    with _calling("write", url) as (system, path):
        _make_parent(system, path)
        options = _deadline(system, size)
        if "s3" in system.protocol:  # with its own pieces of 50 MB, this driver takes about 1 GB
            options["chunksize"] = max(_S3_PIECE_BYTES, size // _MOST_S3_PIECES)
        system.put_file(file, path, **options)


@contextmanager
def local_file_for(target: str) -> Iterator[str]:
    """Yield a local path to write to. If ``target`` is a URL, upload what was written there."""
    if not is_url(target):
        yield target
        return
    with tempfile.TemporaryDirectory() as folder:
        file = os.path.join(folder, os.path.basename(target))
        yield file
        if os.path.exists(file):
            upload(file, target)


def download(url: str, file: str) -> bool:
    """Copy a file to the local disk. Return False if there is no such file."""
    os.makedirs(os.path.dirname(file), exist_ok=True)
    with _calling("download", url) as (system, path), _unless_missing(system, path):
        if not system.async_impl:
            system.info(path)  # for a missing file, an old fsspec would leave an empty one open
        system.get_file(path, file)
        return True
    return False


def copy(source: str, target: str) -> None:
    """Copy a file within its store, if it exists."""
    with _calling("write", target) as (system, path), suppress(NotImplementedError):
        _make_parent(system, path)
        with _unless_missing(system, _path_of(source)):
            system.cp_file(_path_of(source), path)
        return
    with tempfile.TemporaryDirectory() as folder:
        if download(source, os.path.join(folder, "file")):
            upload(os.path.join(folder, "file"), target)


def _path_of(url: str) -> str:
    with _calling("read", url) as (_, path):
        return path


def remove(url: str) -> None:
    """Delete one file, if it exists."""
    with _calling("delete", url) as (system, path), _unless_missing(system, path):
        system.rm_file(path, **_deadline(system))


def remove_if_empty(url: str) -> None:
    """Delete an empty folder, in a store that has folders."""
    with suppress(StoreError), _calling("delete", url) as (system, path):
        if not _has_buckets(path):
            system.rmdir(path)
