"""Holds the workers of background saves back, and toy controls that write in each possible way."""

import queue
from contextlib import suppress
from pathlib import Path

from stepsignal.staging.controls import Staged, StagingControls, WrittenPart
from stepsignal.storage.snapshots.worker import Job

#: A worker that nothing releases goes on after this time, so that a test fails and does not hang.
_MOST_SECONDS = 60


class Gates:
    """Keeps each job from beginning until a thread waits for it, or until it is released."""

    def __init__(self, patch=setattr):
        self.jobs, self._gates = [], {}
        start, run, self._wait = Job.start, Job.run, Job.wait

        def start_held(job):
            self.jobs.append(job)
            self._gates[job] = queue.SimpleQueue()  # a Ctrl-C could leave an Event locked
            start(job)

        def run_when_released(job):
            with suppress(queue.Empty):
                self._gates[job].get(timeout=_MOST_SECONDS)
            run(job)

        def wait(job, *arguments):
            self.on_wait(job)
            self._wait(job, *arguments)

        for name, method in (("start", start_held), ("run", run_when_released), ("wait", wait)):
            patch(Job, name, method)

    def on_wait(self, job):
        self.release(job)

    def release(self, job):
        self._gates[job].put(None)

    def finish(self):
        """Let the workers do all that they have, without telling the library."""
        for job in self.jobs:
            self.release(job)
            self._wait(job)

    @property
    def busy(self):
        return sum(job.is_busy for job in self.jobs)


def delay_by_steps(tracker, steps):
    """From here on, have each job begin so many steps late, unless it is awaited."""
    if not steps:
        return
    gates, first_seen, record = Gates(), {}, tracker.record

    def record_and_release(**values):
        for job in gates.jobs:
            if tracker.step + 1 - first_seen.setdefault(job, tracker.step) >= steps:
                gates.release(job)
        record(**values)

    tracker.record = record_and_release


class ToyWriting(StagingControls):
    """Controls that write the text of `dump`. If they are sharded, each rank writes its own."""

    def __init__(self, rank=0, is_sharded=False):
        self.rank, self._is_sharded = rank, is_sharded

    def dump(self):
        raise NotImplementedError

    def is_sharded(self):
        return self._is_sharded

    def file_of(self, path):
        return Path(f"{path}-{self.rank}" if self._is_sharded and self.rank else path)

    def write(self, path, text):
        with self.file_of(path).open("w") as file:
            file.write(text[:10])
            file.flush()  # so that a kill can leave half a file
            file.write(text[10:])
        return WrittenPart([str(self.file_of(path))], b"%d" % self.rank)

    def read(self, path):
        return self.file_of(path).read_text()

    def save(self, path):
        self.write(path, self.dump())

    def save_part(self, path):
        self.write(path, self.dump())


class ToyCopying(ToyWriting):
    def stage(self):
        text = self.dump()

        def write(path):
            self.write(path, text)

        return write

    def begin_save_part(self, path, buffers):
        text = self.dump()
        return Staged(lambda path: self.write(path, text), finish=write_index)


def write_index(path, notes):
    Path(f"{path}.index").write_bytes(b" ".join(notes))
