"""What the actions on snapshots have in common."""

from __future__ import annotations

import os

from stepsignal.actions.action import Action
from stepsignal.actions.experiment import Experiments
from stepsignal.controls import Controls
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.progress import Progress
from stepsignal.layers.identity import RunIdentity
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.protocols import ChecksCompleteness
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.stages import Stages
from stepsignal.process.rank import process_rank
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.replay.replay import Replay
from stepsignal.storage.snapshots.folder import Folder, clear_pending_stop
from stepsignal.storage.snapshots.retention import RetainedSnapshots
from stepsignal.storage.snapshots.store import Store
from stepsignal.support.part import LazyPart
from stepsignal.tracker import Tracker


class SnapshotManager(LazyPart):
    """What the snapshots of one tracker share."""

    def __init__(self) -> None:
        #: By template, on rank 0 and during a run.
        self.retained: dict[str, RetainedSnapshots] = {}
        #: The snapshots that this process has written, or whose checksums it has compared.
        self.verified: set[str] = set()
        #: Up to this step, the weights of the last rollback may yet turn out to be ruined.
        self.unproven_until = -1
        self.experiments = Experiments()
        self.checked_at: object = None
        #: The path that `Resume` last gave to `Controls.load`, for an adapter that comes later.
        self.resumed_from: str | None = None


class StoreAction(Action):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._store = Store(path)

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        self._identity = RunIdentity.of(tracker)
        self._manager = SnapshotManager.of(tracker)
        # A group has one snapshot, which is rank 0's.
        self._store.template.use_rank(0 if Ranks.of(tracker).size > 1 else process_rank())

    def _others_on_template(self, tracker: Tracker, kind: type) -> list[object]:
        """Return the tracker's other callbacks of a kind that have the same path."""
        callbacks = (
            one for one in Dispatcher.of(tracker).callbacks if isinstance(one, StoreAction)
        )
        template = self._store.template
        return [
            one
            for one in callbacks
            if isinstance(one, kind) and one is not self and template.is_same(one._store.template)  # noqa: SLF001
        ]

    def _is_own(self, folder: Folder) -> bool:
        return self._identity.owns(folder.run_id)

    @staticmethod
    def _check_all_ranks_found(folder: Folder | None, tracker: Tracker) -> None:
        what = "the snapshot that they see (step, epoch), so its folder must be a shared one"
        Ranks.of(tracker).processes.check_same(folder and folder.position, what)


class SavingAction(StoreAction):
    """The base of `Snapshot` and `Resume`, which need to know how the script has set things up."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._stopping: list[str] = []  # the folders that hold this run's pending stop

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        super().prepare(tracker, controls)
        self._interruptions = Interruptions.of(tracker)
        Replay.of(tracker).keep_host_state()
        self._manager.experiments.of_script(tracker, controls)
        self._check_complete(tracker, "begin")

    def on_first_step(self, tracker: Tracker) -> None:
        super().on_first_step(tracker)
        if tracker.controls is not None and not (
            Progress.of(tracker).is_closing or RunOutcome.of(tracker).is_refused
        ):
            self._check_complete(tracker, "first step")  # a scheduler may be new

    def _check_complete(self, tracker: Tracker, moment: str) -> None:
        """Once at each moment, however many callbacks save."""
        controls = tracker.controls
        now = moment, Stages.of(tracker).number, id(controls)
        if isinstance(controls, ChecksCompleteness) and self._manager.checked_at != now:
            self._manager.checked_at = now
            controls.check_complete()

    def on_release(self, tracker: Tracker) -> None:
        manager = SnapshotManager.find(tracker)
        if manager is not None and tracker.controls is not None:
            manager.experiments.note_end_of_training(tracker.controls)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Without ``keep_stop``, a stop outlasts a restart only until the run has ended."""
        paths, self._stopping = self._stopping, []
        if paths and error is None and not (SHUTDOWN.requested or self._interruptions.signal):
            for path in paths:
                clear_pending_stop(path)
