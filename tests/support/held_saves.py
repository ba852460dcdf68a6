"""Holds a background snapshot back while training goes on."""

import threading
from contextlib import contextmanager
from unittest import mock

import stepsignal as ss
from stepsignal.storage.snapshots.worker import Job


class HeldUntil(ss.Callback):
    """Lets the worker begin at this step, and notes the model's files that exist by then."""

    def __init__(self, step, folder):
        self.step, self.folder = step, folder
        self.released, self.early_files = threading.Event(), None

    def on_step_end(self, tracker, *_):
        if tracker.step == self.step:
            self.early_files = [path.name for path in self.folder.rglob("model.*")]
            self.released.set()


@contextmanager
def held_until(step, folder):
    """Yield a callback for the tracker. Check that the loop has left the writing to the worker."""
    callback, run = HeldUntil(step, folder), Job.run

    def held_run(job):
        callback.released.wait(60)
        run(job)

    with mock.patch.object(Job, "run", held_run):
        try:
            yield callback
        finally:
            callback.released.set()
    assert callback.early_files == [], callback.early_files


def files_written_by(write, folder, name):
    """Call ``write`` with a path in a new folder, and return the bytes of each file there."""
    folder.mkdir()
    write(str(folder / name))
    return {path.name: path.read_bytes() for path in folder.iterdir()}
