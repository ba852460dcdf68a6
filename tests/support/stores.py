"""A toy object store in a folder, and a way to watch or disturb the calls to any store."""

import os
import shutil
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest

from s3_server import S3Server
from stepsignal.storage.remote import patience, store


class ToyStore(fsspec.AbstractFileSystem):
    """Like S3, it has buckets, writes a file whole, and has no rename and no empty folder."""

    protocol = "toy"
    root = None
    #: If this is a dict, a folder's listing is that of its first time, as a stale one would be.
    listings = None

    def _file(self, path):
        return Path(self.root, self._strip_protocol(path))

    def info(self, path, **options):
        path, file = self._strip_protocol(path), self._file(path)
        kind = "file" if file.is_file() else "directory"
        return {"name": path, "type": kind, "size": file.stat().st_size}

    def ls(self, path, detail=True, **options):
        if self.listings is not None and path in self.listings:
            return self.listings[path]
        found, file = [], self._file(path)
        for one in sorted(file.iterdir()) if file.is_dir() else ():
            if one.is_file() or any(inner.is_file() for inner in one.rglob("*")):
                found.append(self.info(f"{path}/{one.name}"))
        if self.listings is not None:
            self.listings[path] = found
        return found

    def cat_file(self, path, start=None, end=None, **options):
        if not self._file(path).is_file():
            raise FileNotFoundError(path)
        return self._file(path).read_bytes()[start:end]

    def pipe_file(self, path, value, **options):
        self.info(path.partition("/")[0])
        partial = Path(self.root, uuid.uuid4().hex)
        partial.write_bytes(value)
        self._file(path).parent.mkdir(parents=True, exist_ok=True)
        partial.replace(self._file(path))

    def put_file(self, lpath, rpath, **options):
        self.pipe_file(rpath, Path(lpath).read_bytes())

    def get_file(self, rpath, lpath, **options):
        Path(lpath).write_bytes(self.cat_file(rpath))

    def rm_file(self, path):
        self._file(path).unlink()


fsspec.register_implementation("toy", ToyStore, clobber=True)


class Calls:
    """Notes each call to a store as (verb, URL), and first passes it to ``before``."""

    def __init__(self, patch=setattr):
        self.seen, self.before = [], lambda verb, url: None
        self.is_down = False
        calling, lock = store._calling, threading.Lock()

        @contextmanager
        def watched(verb, url):
            with calling(verb, url) as system_and_path:
                with lock:
                    self.seen.append((verb, url))
                self.before(verb, url)
                if self.is_down:
                    raise ConnectionError("the store is down")
                yield system_and_path

        patch(store, "_calling", watched)

    def urls(self, verb, ending=""):
        return [url for own, url in self.seen if own == verb and url.endswith(ending)]


def join_toy_store():
    """Return the URL of a bucket that all ranks in this working folder reach through fsspec."""
    ToyStore.root = Path("toy").absolute()
    (ToyStore.root / "bucket").mkdir(parents=True, exist_ok=True)
    return "toy://bucket"


def files_at(url):
    """Return the files below a URL or a folder with their bytes, by relative path."""
    system, path = fsspec.core.url_to_fs(str(url))
    system.invalidate_cache()
    return {name[len(path) + 1 :]: system.cat_file(name) for name in system.find(path)}


def put(url, content):
    store.write(url, content)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    pytest.importorskip("s3fs")
    if not S3Server.is_installed():
        message = "the S3 server needs rclone, which make test gets with micromamba"
        pytest.fail(message) if os.environ.get("CI") == "true" else pytest.skip(message)
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def url_in(request, tmp_path, monkeypatch):
    """Returns a function that makes an empty place in a store of some kind."""
    monkeypatch.setattr(patience, "FIRST_PAUSE_SECONDS", 0.002)
    monkeypatch.setattr(patience, "LONGEST_PAUSE_SECONDS", 0.02)
    monkeypatch.setattr(patience.PATIENCE, "_ran_out_at", float("-inf"))
    monkeypatch.setattr(ToyStore, "root", tmp_path / "toy")

    def make(kind):
        name = uuid.uuid4().hex[:12]
        if kind == "s3":
            return request.getfixturevalue("s3").bucket(name)
        if kind == "memory":
            return f"memory://{name}"
        (ToyStore.root / name).mkdir(parents=True)
        return f"toy://{name}" if kind == "toy" else str(ToyStore.root / name)

    yield make
    shutil.rmtree(ToyStore.root, ignore_errors=True)
