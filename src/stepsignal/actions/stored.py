"""The base classes and the shared state of the actions that write or read snapshots."""

from __future__ import annotations

import os
from functools import partial

from stepsignal.actions.action import Action
from stepsignal.actions.arrivals import Arrivals
from stepsignal.actions.experiment import Experiments
from stepsignal.controls import Controls
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.progress import Progress
from stepsignal.groups.process_group import SingleProcess
from stepsignal.layers.attached import Attached
from stepsignal.layers.identity import RunIdentity
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.protocols import Branches, ChecksCompleteness
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.saves import Saves
from stepsignal.layers.stages import Stages
from stepsignal.process.rank import process_rank
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.replay.replay import Replay
from stepsignal.staging.buffers import HostBuffers
from stepsignal.storage.remote.uploads import Uploads
from stepsignal.storage.snapshots.finding import Finder
from stepsignal.storage.snapshots.folder import ALONE, Folder, Reader
from stepsignal.storage.snapshots.opening import clear_pending_stop, storage_for
from stepsignal.storage.snapshots.request import Owner
from stepsignal.storage.snapshots.saver import Saver
from stepsignal.storage.snapshots.template import Template
from stepsignal.storage.snapshots.worker import wait_for_saves
from stepsignal.support.part import LazyPart
from stepsignal.tracker import Tracker


class SnapshotManager(LazyPart):
    """The state that all of a tracker's actions on snapshots share."""

    def __init__(self) -> None:
        #: Each `Snapshot`'s saver, by its path template. Only rank 0 has any, during a run.
        self.savers: dict[str, Saver] = {}
        #: What follows the uploads, during a run that saves to a URL.
        self.arrivals: Arrivals | None = None
        #: The memory that holds the copy of a save in the background. It is empty between runs.
        self.buffers = HostBuffers()
        #: The bytes of the last snapshot, as an estimate of what the next copy will take.
        self.last_size: int | None = None
        #: The snapshots that this process has written, or whose checksums it has compared.
        self.verified: set[str] = set()
        #: Up to this step, the weights of the last rollback may yet turn out to be ruined.
        self.unproven_until = -1
        self.experiments = Experiments()
        #: The moment, stage and controls of the last `check_complete`.
        self.completeness_checked_at: object = None
        #: What an adapter that comes after a `Resume` must pass to `TrainerState.restore`.
        self.resumed_from: tuple[str, str] | None = None

    def open_uploads(self, tracker: Tracker) -> Uploads:
        """Return the one queue of the run's uploads, which all its templates share."""
        if self.arrivals is None:
            self.arrivals = Saves.of(tracker).uploads = Arrivals(Ranks.of(tracker))
        return self.arrivals.uploads

    def close_uploads(self) -> None:
        arrivals, self.arrivals = self.arrivals, None
        if arrivals is not None:
            arrivals.close()


class _RankReader(Reader):
    """A rank that loads a snapshot together with the others of its group."""

    def __init__(self, processes: SingleProcess, size: int) -> None:
        self._processes, self.rank, self.size = processes, processes.rank, size

    def agree(self, folder: Folder | None, damage: str | None) -> str | None:
        position = None if folder is None else folder.position
        what = "the snapshot that they see (step, epoch), so its path must be shared, or a URL"
        self._processes.check_same(position, what)
        first = next(filter(None, self._processes.gather(damage)), None)
        return self._processes.broadcast(first)  # type: ignore[no-any-return]


def reader_of(tracker: Tracker) -> Reader:
    ranks = Ranks.of(tracker)
    return _RankReader(ranks.processes, ranks.size) if ranks.is_together else ALONE


def owner_of(tracker: Tracker) -> Owner:
    identity = RunIdentity.of(tracker)
    return Owner(identity.run_id, identity.inherits)


class StoreAction(Action):
    """An action on the snapshots at one path template, such as ``run/step-{step}``."""

    #: Whether it looks for what this very run has saved, and not for what a restart would find.
    _reads_own_saves = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._template = Template(path)

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        self._manager = SnapshotManager.of(tracker)
        # A group has one snapshot, which is rank 0's.
        self._template.use_rank(0 if Ranks.of(tracker).size > 1 else process_rank())

    def _others_on_template(self, tracker: Tracker, kind: type) -> list[object]:
        """Return the tracker's other callbacks of a kind that have the same path."""
        template = self._template
        return [
            other
            for other in Dispatcher.of(tracker).callbacks
            if isinstance(other, StoreAction)
            and isinstance(other, kind)
            and other is not self
            and template.is_same(other._template)  # noqa: SLF001
        ]

    def _finder(self, tracker: Tracker) -> Finder:
        """Wait until no snapshot is being written, and return what searches this path."""
        saver = self._manager.savers.get(self._template.key)
        if saver is not None and self._reads_own_saves and Ranks.of(tracker).size == 1:
            # This storage knows the snapshots that have yet to be uploaded.
            Saves.of(tracker).settle(tracker, with_uploads=False)
            return Finder(saver.storage)
        Saves.of(tracker).settle(tracker)
        wait_for_saves(self._template.full_text)  # those of other trackers
        # After an error, rank 0 may have been writing for longer than the others have waited.
        Ranks.of(tracker).processes.check_same(None, "waiting for the snapshots")
        is_mid_run = self._reads_own_saves and self._manager.arrivals is not None
        uploads = partial(self._manager.open_uploads, tracker) if is_mid_run else None
        return Finder(storage_for(self._template, uploads), reader_of(tracker))

    @staticmethod
    def _load_model(tracker: Tracker, controls: Controls, operation: str, folder: Folder) -> None:
        """Run the controls' "load", "load_weights" or "roll_back", and let the trainer follow.

        The operation "branch" is a "load" for controls that have no method for it.
        """
        is_plain_load = operation == "branch" and not isinstance(controls, Branches)
        getattr(controls, "load" if is_plain_load else operation)(folder.model_path)
        for state in Attached.of(tracker).trainer_states:
            state.restore(operation, folder.model_path)


class SavingAction(StoreAction):
    """The base of `Snapshot` and `Resume`, which need to know how the script has set things up."""

    _reads_own_saves = False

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
