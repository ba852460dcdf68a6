"""Follows the snapshots that are committed, and have yet to arrive in their storage.

Only a storage at a URL has any. All ranks keep the same list of them, and hear from rank 0 which
have arrived. layers/saves.py says when.
"""

from __future__ import annotations

import os
from contextlib import suppress
from time import monotonic
from typing import Callable

from stepsignal.actions.save import Target
from stepsignal.layers.protocols import PendingUploads, Saved
from stepsignal.layers.ranks import Ranks
from stepsignal.storage.remote import scratch
from stepsignal.storage.remote.uploads import NotYetError, Uploads
from stepsignal.storage.snapshots.folder import MANIFEST
from stepsignal.storage.snapshots.worker import SAVES_UNDER_WAY, UnderWay
from stepsignal.support.errors import logger
from stepsignal.support.prerequisites import put_off

_SECONDS_UNTIL_KEPT = 5.0


class Arrivals(PendingUploads, UnderWay):
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.uploads = Uploads()
        #: The snapshots that are on their way, by the name of their staged folder.
        self._awaited: dict[str, Target] = {}
        self._has_raised_fatal = self.has_given_up = False

    def close(self) -> None:
        self.uploads.close()
        self._leave_list()

    def _leave_list(self) -> None:
        with suppress(ValueError):
            SAVES_UNDER_WAY.remove(self)

    def expect(self, target: Target) -> None:
        """Note a save that is about to start."""
        self._awaited[os.path.basename(target.staging)] = target
        if self not in SAVES_UNDER_WAY:
            SAVES_UNDER_WAY.append(self)

    def forget(self, target: Target, is_whole: bool = False) -> None:
        """Note that a save has arrived, or never will."""
        was_awaited = self._awaited.pop(os.path.basename(target.staging), None) is not None
        if was_awaited and self._ranks.rank:
            target.storage.leave(target.path, target.staging, is_whole, self._ranks.rank)

    # For layers/saves.py

    @property
    def are_awaited(self) -> bool:
        return bool(self._awaited)

    @property
    def is_failing(self) -> bool:
        failure = self.uploads.failure
        return failure is not None and not isinstance(failure, NotYetError)

    def is_busy(self) -> bool:
        has_news = bool(self.uploads.arrivals) or self._new_fatal() is not None
        return self._ranks.rank == 0 and not has_news

    def _new_fatal(self) -> Exception | None:
        return None if self._has_raised_fatal else self.uploads.fatal

    def take_news(self, errors: list[BaseException]) -> list[Saved]:
        fatal, processes = self._new_fatal(), self._ranks.processes
        self._has_raised_fatal |= fatal is not None
        arrivals = self.uploads.arrivals
        done = [arrivals.pop(0) for _ in range(len(arrivals))]
        news = [(name, is_whole, is_whole and self._stays(name)) for name, is_whole in done]
        failures = processes.gather(None if fatal is None else str(fatal))
        news, failure = processes.broadcast((news, next(filter(None, failures), None)))
        if fatal is not None or failure is not None:
            errors.append(fatal or RuntimeError(failure))
        arrived = []
        for name, is_whole, stays in news:
            target = self._awaited.get(name)
            if target is not None:
                self.forget(target, is_whole)
                arrived += [Saved(target.path, target.step)] if stays else []
        return arrived

    def _stays(self, name: str) -> bool:
        """Return False if a later save has pruned or replaced a snapshot, which may be gone."""
        target = self._awaited.get(name)
        folder = None if target is None else target.storage.find(target.path)
        return folder is not None and folder.data == name

    def wait_for_scores(self) -> None:
        if not put_off(self._wait_for_scores):
            self._wait_for_scores()

    def _wait_for_scores(self) -> None:
        self.uploads.wait(only_for_scores=True)

    def wait_on_all_ranks(self, is_final: bool, gives_up: Callable[[], bool]) -> str | None:
        began = monotonic()

        def looks_out() -> bool:
            # The launcher may kill this process before the wait is over.
            if is_final and (self.is_failing or monotonic() > began + _SECONDS_UNTIL_KEPT):
                self._keep_copies()
            return gives_up()

        def wait() -> str | None:
            if self.uploads.wait(looks_out, is_final=is_final):
                return None
            return str(self.uploads.fatal or self.uploads.failure or "it was cut off")

        # Rank 0 commits a snapshot only after the other ranks' parts, so it waits last.
        processes, is_first = self._ranks.processes, self._ranks.rank == 0
        causes = processes.gather(None if is_first else wait())
        cause = next(filter(None, causes), None) or (wait() if is_first else None)
        return processes.broadcast(cause)  # type: ignore[no-any-return]

    def _keep_copies(self) -> None:
        for target in self._awaited.values():
            if scratch.holds(target.staging) and scratch.keep(target.staging):
                logger.warning(
                    "waiting for the upload of %s, whose copy is in %s", target.path, target.staging
                )

    def give_up(self, cause: str) -> Exception | None:
        self._keep_copies()
        awaited, self._awaited = list(self._awaited.values()), {}
        is_first_time, self.has_given_up = not self.has_given_up, True
        if not awaited:
            if is_first_time:
                logger.warning("older snapshots stay until the next start prunes them: %s", cause)
            return None
        lines = [f"the upload has failed: {cause}"]
        for target in awaited:
            whose = "" if scratch.holds(target.staging) else "rank 0's "
            lines.append(f"  {target.path} is kept in {whose}{target.staging}")
        lines.append(
            "load_snapshot and start_from take such a folder, and it stays until you delete it. "
            "Of a sharded model, each rank has its own files."
        )
        if self.uploads.fatal is None:  # otherwise the URL may be another run's by now
            lines.append(f"To resume from it, copy its files to its URL, with {MANIFEST} last.")
        return OSError("\n".join(lines))

    # A reader, in any thread

    def wait_until_readable(self, path: str, is_on_all_ranks: Callable[[], bool]) -> None:
        target = next((one for one in list(self._awaited.values()) if one.is_read_at(path)), None)
        if target is None:
            return
        for save in list(SAVES_UNDER_WAY):  # its worker may have yet to queue the upload
            if not isinstance(save, Arrivals):
                save.wait_until_readable(path, is_on_all_ranks)
        if self._ranks.is_together and is_on_all_ranks():
            cause = self.wait_on_all_ranks(is_final=False, gives_up=lambda: False)
        elif self._ranks.rank == 0:
            cause = None if self.uploads.wait() else str(self.uploads.fatal or self.uploads.failure)
        else:
            raise target.still_written_error()
        if cause is not None:
            raise OSError(f"{target.path} has yet to be uploaded: {cause}")
