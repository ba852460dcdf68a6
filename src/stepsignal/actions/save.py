"""One save, from the moment that the state has been captured until all ranks know how it went.

For a model that each rank has whole, rank 0's worker does everything in one job: it checks the copy
for NaN, writes it, and has the `Saver` commit and prune.

A sharded model takes two jobs. In the first, every rank checks, writes and checksums its own part.
The training threads then send the results to rank 0 (`Save.join_parts`), whose second job commits.
So no worker ever talks to another rank.
"""

from __future__ import annotations

import warnings
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from time import sleep
from typing import Callable, NamedTuple

from stepsignal.actions.room import Commit, Room
from stepsignal.layers.protocols import PendingSave, Saved
from stepsignal.layers.ranks import Ranks
from stepsignal.staging.controls import Staged, WrittenPart
from stepsignal.storage.local import RefusedError
from stepsignal.storage.snapshots.folder import Fingerprints, sync_and_fingerprint
from stepsignal.storage.snapshots.retention import Replacement
from stepsignal.storage.snapshots.space import NoSpaceError
from stepsignal.storage.snapshots.storage import Storage
from stepsignal.storage.snapshots.worker import SAVES_UNDER_WAY, Job, UnderWay
from stepsignal.support.errors import logger, naming_path
from stepsignal.support.paths import resolved, shown

_POLL_SECONDS = 0.01


class Target(NamedTuple):
    """Where a snapshot goes."""

    storage: Storage
    path: str
    step: int
    #: The folder in which this rank writes it, and the model's path in that.
    staging: str
    model_path: str

    def is_read_at(self, path: str) -> bool:
        """Return whether a reader of that folder or template would look for this snapshot."""
        return resolved(path) in map(resolved, (self.path, self.storage.template.full_text))

    def still_written_error(self) -> RuntimeError:
        return RuntimeError(
            f"the ranks are still writing {shown(self.path)}; load it in on_snapshot or "
            "after training, or give its Snapshot background=False"
        )


class Writing(NamedTuple):
    """What a rank has to write."""

    staged: Staged
    #: Returns why the state must not be saved after all, or None.
    find_obstacle: Callable[[], str | None] | None = None


class Result(NamedTuple):
    """How a job has gone. At most one of the first three fields is set."""

    #: Where the snapshot is, now that it is whole.
    path: str | None = None
    #: Why it is not saved, if training can continue.
    obstacle: str | None = None
    #: The text of an error.
    failure: str | None = None
    #: The bytes of the whole snapshot.
    size: int | None = None
    #: What this rank has written of a sharded model. See `WrittenPart`.
    files: Fingerprints = {}
    note: bytes = b""
    on_demand: tuple[str, ...] = ()
    #: Whether a full disk is the cause. With an obstacle, room has been made for another try.
    lacks_room: bool = False

    @property
    def is_to_be_repeated(self) -> bool:
        return self.lacks_room and self.obstacle is not None


#: This stands for a job's result while it runs, and stays if it is interrupted or cannot start.
_CUT_OFF = Result(obstacle="its write was cut off")
_MADE_ROOM = Result(
    obstacle="the disk was full; it is saved again, now that there is room", lacks_room=True
)


def why_refused(error: RefusedError) -> str:
    return f"the system refuses it for now: {error}"


class Save(PendingSave, UnderWay):
    """Every rank makes one of these for each save.

    Args:
        writing: None on a rank that writes nothing.
        commit: Only rank 0 has one.
        on_result: Is called in the training thread, before an error is raised.
    """

    def __init__(
        self,
        target: Target,
        ranks: Ranks,
        is_sharded: bool,
        writing: Writing | None,
        commit: Commit | None,
        room: Room,
        on_result: Callable[[Target, Result], object],
    ) -> None:
        self.target, self._ranks, self._commit, self._room = target, ranks, commit, room
        self._writing, self._on_result = writing, on_result
        self._finish_parts = None if writing is None else writing.staged.finish
        self.awaits_parts = is_sharded
        self.has_score = commit is not None and bool(commit.request.scores)
        #: Where the snapshot is, once `conclude` has found it committed.
        self.saved_path: str | None = None
        #: Whether `conclude` has found that the disk was full, and has room now.
        self.is_to_be_repeated = False
        self._in_background = False
        self._job: Job | None = None
        self._result = Result()
        self._error: BaseException | None = None

    # The training thread

    def start(self, in_background: bool) -> None:
        self._in_background = in_background
        SAVES_UNDER_WAY.append(self)
        writing, self._writing = self._writing, None
        if writing is not None:
            self._run(partial(self._write_part if self.awaits_parts else self._write, writing))

    def _run(self, work: Callable[[], Result]) -> None:
        self._result = _CUT_OFF
        if self._in_background:
            self._job = Job(partial(self._attempt, work, BaseException))
            self._job.start()
        else:
            self._attempt(work, Exception)

    def is_busy(self) -> bool:
        return self._job is not None and self._job.is_busy

    def wait(self, gives_up: Callable[[], bool] = lambda: False) -> None:
        if self._job is not None:
            self._job.wait(gives_up)

    def join_parts(self) -> None:
        self.wait()
        if self._ranks.is_together:
            parts = self._ranks.processes.gather(self._result)
            self.awaits_parts = False
            if self._commit is not None:
                self._run(partial(self._commit_parts, parts))
        else:
            # Other ranks may still be writing, so the next start deletes the parts.
            self.awaits_parts = False
            self._result = Result(obstacle="training has failed before all ranks had written it")

    def wait_on_all_ranks(self) -> None:
        if self.awaits_parts:
            self.join_parts()
        self.wait()
        self._result = self._ranks.processes.broadcast(self._result)

    def conclude(self) -> Saved | None:
        self._leave_list()
        self._finish_parts = None  # it may hold the copy, and the next save makes another
        result, error, self._error = self._result, self._error, None
        self._on_result(self.target, result)
        for message in self._job.warnings if self._job else ():
            warnings.warn(message, stacklevel=2)
        self.is_to_be_repeated = result.is_to_be_repeated
        if (error is not None and not result.is_to_be_repeated) or result.failure is not None:
            raise error or RuntimeError(result.failure)
        self.saved_path = result.path
        if result.path is None or self.target.storage.commits_later:
            return None
        return Saved(result.path, self.target.step)

    def close_after(self, close: Callable[[], object]) -> None:
        """End a save that may not have been concluded, and call ``close`` once the worker is done.

        If training has stopped waiting for the worker, that happens in the background.
        """

        def end(job: Job | None) -> None:
            try:
                if job is not None:
                    job.wait()
                if self._error is not None:
                    logger.error("%s", self._result.failure, exc_info=self._error)
                close()
            finally:
                self._leave_list()

        self.awaits_parts = False
        if self.is_busy():
            logger.warning("%s is still being written", shown(self.target.path))
            self._job = Job(partial(end, self._job))
            self._job.start()
        else:
            end(None)

    def _leave_list(self) -> None:
        with suppress(ValueError):
            SAVES_UNDER_WAY.remove(self)

    # A reader, in any thread

    def wait_until_readable(self, path: str, is_on_all_ranks: Callable[[], bool]) -> None:
        target = self.target
        if self.awaits_parts:
            if not target.is_read_at(path):
                return
            if not is_on_all_ranks():
                raise target.still_written_error()
            self.join_parts()
        self.wait()
        # Another rank cannot ask rank 0, but it sees the folder go when the snapshot is committed.
        is_other_rank = self._commit is None and self._ranks.is_together
        while is_other_rank and target.storage.is_staged(target.staging):
            sleep(_POLL_SECONDS)

    # The worker

    def _attempt(self, work: Callable[[], Result], caught: type[BaseException]) -> None:
        try:
            self._result = work()
        except RefusedError as error:
            self._result = Result(obstacle=why_refused(error))
        except caught as error:
            self._error = error
            rank, path = self._ranks.rank, shown(self.target.path)
            failure = f"rank {rank} could not write {path}: {error!r}"
            lacks_room = isinstance(error, NoSpaceError) and error.is_disk_full
            self._result = Result(failure=failure, lacks_room=lacks_room)

    def _write(self, writing: Writing) -> Result:
        try:
            result = self._write_part(writing)
        except BaseException:
            self.target.storage.discard(self.target.path)
            raise
        return self._commit_parts([result])

    def _write_part(self, writing: Writing) -> Result:
        obstacle = None if writing.find_obstacle is None else writing.find_obstacle()
        if obstacle is not None:
            return Result(obstacle=obstacle)
        with naming_path(self.target.path):
            return self._room.write(partial(self._write_files, writing.staged))

    def _write_files(self, staged: Staged) -> Result:
        target, rank = self.target, self._ranks.rank
        written = staged.write(target.model_path)
        part = written if isinstance(written, WrittenPart) else WrittenPart(())
        files = sync_and_fingerprint(target.staging, part.files)
        on_demand = tuple(
            Path(one).relative_to(target.staging).as_posix() for one in part.on_demand
        )
        if rank:
            files = target.storage.add_part(target.path, target.staging, files, rank)
        return Result(files=files, note=part.note, on_demand=on_demand)

    def _commit_parts(self, parts: list[Result]) -> Result:
        assert self._commit is not None
        commit, target = self._commit, self.target
        failed = [part for part in parts if part.failure] or [one for one in parts if one.obstacle]
        plan = None
        try:
            if not failed:
                plan = self._seal(commit, parts)
        finally:
            if plan is None:
                target.storage.discard(target.path)
        if plan is not None:
            folder = commit.saver.commit(commit.request, plan)
            return Result(folder.path, size=folder.size)
        if failed and all(part.lacks_room for part in failed) and commit.make_room():
            return _MADE_ROOM
        return failed[0] if failed else Result()

    def _seal(self, commit: Commit, parts: list[Result]) -> Replacement | None:
        target, room = self.target, self._room._replace(make_room=commit.make_room)
        files, on_demand = [part.files for part in parts], [part.on_demand for part in parts]
        fields = {"on_demand": sorted(chain(*on_demand))} if any(on_demand) else {}
        with naming_path(target.path):
            if self._finish_parts is not None:
                notes = [part.note for part in parts]
                room.write(partial(self._finish_parts, target.model_path, notes))
            return room.write(
                partial(commit.saver.seal, commit.request, target.staging, files, **fields)
            )
