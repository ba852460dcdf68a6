"""The base classes and the shared state of the actions that write or read snapshots."""

from __future__ import annotations

import os

from stepsignal.actions.action import Action
from stepsignal.actions.experiment import Experiments
from stepsignal.controls import Controls
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.progress import Progress
from stepsignal.layers.attached import Attached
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
    """The state that all of a tracker's actions on snapshots share."""

    def __init__(self) -> None:
        #: Each `Snapshot`'s writer, by its path template. Only rank 0 has any, during a run.
        self.retained: dict[str, RetainedSnapshots] = {}
        #: The snapshots that this process has written, or whose checksums it has compared.
        self.verified: set[str] = set()
        #: Up to this step, the weights of the last rollback may yet turn out to be ruined.
        self.unproven_until = -1
        self.experiments = Experiments()
        #: The moment, stage and controls of the last `check_complete`.
        self.completeness_checked_at: object = None
        #: The path that `Resume` last gave to `Controls.load`, for an adapter that comes later.
        self.resumed_from: str | None = None


class StoreAction(Action):
    """An action on the snapshots at one path template, such as ``run/step-{step}``."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._store = Store(path)

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        self._identity = RunIdentity.of(tracker)
        self._manager = SnapshotManager.of(tracker)
        # A group has one snapshot, which is rank 0's.
        self._store.template.use_rank(0 if Ranks.of(tracker).size > 1 else process_rank())

    def _others_on_template(self, tracker: Tracker, kind: type) -> list[object]:
        """Return the tracker's other callbacks of a kind that have the same path."""
        template = self._store.template
        return [
            other
            for other in Dispatcher.of(tracker).callbacks
            if isinstance(other, StoreAction)
            and isinstance(other, kind)
            and other is not self
            and template.is_same(other._store.template)  # noqa: SLF001
        ]

    def _is_own(self, folder: Folder) -> bool:
        """Return whether a snapshot belongs to this run."""
        return self._identity.owns(folder.run_id)

    @staticmethod
    def _load_model(tracker: Tracker, controls: Controls, operation: str, folder: Folder) -> None:
        """Run the controls' "load", "load_weights" or "roll_back", and let the trainer follow."""
        getattr(controls, operation)(folder.model_path)
        for state in Attached.of(tracker).trainer_states:
            state.restore(operation, folder.model_path)

    @staticmethod
    def _check_all_ranks_found(folder: Folder | None, tracker: Tracker) -> None:
        """Raise unless all ranks have found a snapshot of one position, or all found none."""
        position = None if folder is None else folder.position
        what = "the snapshot that they see (step, epoch), so its folder must be a shared one"
        Ranks.of(tracker).processes.check_same(position, what)


class SavingAction(StoreAction):
    """The base of `Snapshot` and `Resume`, which need to know how the script has set things up."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        #: The snapshots that hold a final stop which this run has yet to carry out.
        self._paths_with_pending_stop: list[str] = []

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        super().prepare(tracker, controls)
        self._interruptions = Interruptions.of(tracker)
        Replay.of(tracker).keep_host_state()
        self._manager.experiments.read_script(tracker, controls)
        self._check_complete(tracker, "begin")

    def on_first_step(self, tracker: Tracker) -> None:
        super().on_first_step(tracker)
        is_over = Progress.of(tracker).is_closing or RunOutcome.of(tracker).is_refused
        if tracker.controls is not None and not is_over:
            # The script may have made a scheduler since `prepare`.
            self._check_complete(tracker, "first step")

    def _check_complete(self, tracker: Tracker, moment: str) -> None:
        """Raise if the controls were not given something that a snapshot needs.

        The check may be slow, so it is made once at each moment, however many callbacks ask.
        """
        controls = tracker.controls
        now = moment, Stages.of(tracker).number, id(controls)
        if (
            isinstance(controls, ChecksCompleteness)
            and self._manager.completeness_checked_at != now
        ):
            self._manager.completeness_checked_at = now
            controls.check_complete()

    def on_training_succeeded(self, tracker: Tracker) -> None:
        manager = SnapshotManager.find(tracker)
        if manager is not None and tracker.controls is not None:
            manager.experiments.note_end_of_training(tracker.controls)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Clear the snapshots' pending stop if the run has ended without an error or a signal.

        After that, a restart obeys the stop only if its `Resume` has ``keep_stop``.
        """
        paths, self._paths_with_pending_stop = self._paths_with_pending_stop, []
        if paths and error is None and not (SHUTDOWN.requested or self._interruptions.signal):
            for path in paths:
                clear_pending_stop(path)
