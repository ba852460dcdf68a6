"""The saves that one `Snapshot` makes: it begins each of them, and notes how each has gone."""

from __future__ import annotations

from functools import partial
from typing import Callable, Mapping, NamedTuple

from stepsignal.actions.arrivals import Arrivals
from stepsignal.actions.save import Result, Save, Target
from stepsignal.actions.saving import Order, prepare_save
from stepsignal.actions.stored import SnapshotManager
from stepsignal.controls import Controls
from stepsignal.core.progress import Progress
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.saves import Saves
from stepsignal.layers.waiting import do_nothing
from stepsignal.storage.snapshots.opening import storage_for
from stepsignal.storage.snapshots.retention import Retention
from stepsignal.storage.snapshots.saver import Saver
from stepsignal.storage.snapshots.scores import Score
from stepsignal.storage.snapshots.storage import Storage
from stepsignal.storage.snapshots.template import Template
from stepsignal.storage.snapshots.worker import wait_for_saves
from stepsignal.support.errors import logger
from stepsignal.support.paths import shown
from stepsignal.tracker import Tracker
from stepsignal.triggers.values import Improved, Standing


class _Occasion(NamedTuple):
    """How things stood when a save began. Its result may come many steps later."""

    path: str
    #: Each trigger whose score is saved, with the best scores that it had.
    standings: list[tuple[Improved, Standing]]
    #: Whether it is an error if the snapshot is not saved.
    must_succeed: bool
    #: Has the save made again at the next safe point.
    save_again: Callable[[], object]


class Series:
    """The snapshots that one callback saves at one template.

    Args:
        improved: The callback's `Improved` triggers, which must know whether a score was saved.
    """

    def __init__(
        self, template: Template, retention: Retention, improved: Mapping[Score, Improved]
    ) -> None:
        self._template, self._retention, self._improved = template, retention, improved
        #: Whether the model is sharded, so that every rank writes its own part.
        self.is_sharded = False
        # These are set only during a run, and the saver only on rank 0.
        self._storage: Storage | None = None
        self._manager: SnapshotManager | None = None
        self._saver: Saver | None = None
        self._last_save: Save | None = None

    def open(self, tracker: Tracker) -> None:
        """On rank 0, lock the path and read which snapshots it has, once for each run."""
        manager = self._manager = SnapshotManager.of(tracker)
        if self._storage is None:
            self._storage = storage_for(self._template, partial(manager.open_uploads, tracker))
        if Ranks.of(tracker).rank == 0 and self._saver is None:
            wait_for_saves(self._template.full_text)  # a run that was cut off may still write here
            self._saver = Saver(self._storage, self._retention, manager.verified)
            manager.savers[self._template.key] = self._saver

    def close(self) -> None:
        """Give the buffers back, and unlock the path as soon as no worker writes to it."""
        manager, saver, save = self._manager, self._saver, self._last_save
        self._manager = self._storage = self._saver = self._last_save = None
        if manager is not None:
            manager.savers.pop(self._template.key, None)
            manager.buffers.release()
            manager.close_uploads()
        unlock = do_nothing if saver is None else saver.close
        if save is None:
            unlock()
        else:
            save.close_after(unlock)

    def save(
        self,
        tracker: Tracker,
        controls: Controls,
        scores: dict[str, float],
        is_for_score: bool,
        background: bool | None,
        save_again: Callable[[], object],
    ) -> str | None:
        """Begin a save, while no other is under way. Return its path if it is committed already.

        ``save_again`` is called if a save in the background finds the disk full, and has made room.
        """
        self.open(tracker)  # an evaluation between two trainings is a run of its own
        saves, waits_for_upload = Saves.of(tracker), background is False
        if saves.is_last_chance:
            # No step follows, so a copy would gain nothing. The run's end waits for the upload.
            background = waits_for_upload = False
            SnapshotManager.of(tracker).buffers.release()
        assert self._storage is not None
        order = Order(self._storage, self._saver, scores, is_for_score, self.is_sharded, background)
        occasion = self._occasion(tracker, order, do_nothing if background is False else save_again)
        save = self._begin(tracker, controls, order, occasion)
        while save is not None and save.is_to_be_repeated:
            save = self._begin(tracker, controls, order, occasion)
        if waits_for_upload and self._arrivals is not None:
            saves.settle(tracker)
        return None if save is None else save.saved_path

    def _begin(
        self, tracker: Tracker, controls: Controls, order: Order, occasion: _Occasion
    ) -> Save | None:
        try:
            save = prepare_save(tracker, controls, order, partial(self._conclude, occasion))
        except BaseException:
            self.forget(order.scores)
            raise
        if isinstance(save, str):
            self._note_result(occasion, Result(obstacle=save))
            return None
        self._last_save = save
        if self._arrivals is not None:
            self._arrivals.expect(save.target)
        Saves.of(tracker).begin(tracker, save, in_background=order.background is not False)
        return save

    @property
    def has_failed_upload(self) -> bool:
        return self._arrivals is not None and self._arrivals.has_given_up

    @property
    def _arrivals(self) -> Arrivals | None:
        """What follows the uploads, if this template's snapshots need any."""
        manager, storage = self._manager, self._storage
        return manager.arrivals if manager and storage and storage.commits_later else None

    def forget(self, scores: dict[str, float]) -> None:
        """Tell the triggers that their latest scores will not be saved."""
        for trigger in self._triggers_of(scores):
            trigger.note_save(None)

    def _triggers_of(self, scores: dict[str, float]) -> list[Improved]:
        return [trigger for score, trigger in self._improved.items() if score.key in scores]

    def _occasion(
        self, tracker: Tracker, order: Order, save_again: Callable[[], object]
    ) -> _Occasion:
        is_at_end = Progress.of(tracker).is_ending_cleanly
        is_cut_short = RunOutcome.of(tracker).has_diverged or Interruptions.of(tracker).signal
        return _Occasion(
            path=self._template.fill(tracker.step, tracker.epoch),
            standings=[(trigger, trigger.standing) for trigger in self._triggers_of(order.scores)],
            must_succeed=is_at_end and not order.is_for_score and not is_cut_short,
            save_again=save_again,
        )

    def _conclude(self, occasion: _Occasion, target: Target, result: Result) -> None:
        if result.path is None and self._arrivals is not None:
            self._arrivals.forget(target)
        self._note_result(occasion, result)

    def _note_result(self, occasion: _Occasion, result: Result) -> None:
        """Note how a save has gone. Raise if a training that went well would be lost."""
        for trigger, standing in occasion.standings:
            if result.obstacle is None and result.failure is None:
                trigger.note_save(standing)
            elif trigger.standing == standing:  # or else a later score is about to be saved
                trigger.note_save(None)
        if result.size is not None and self._manager is not None:
            self._manager.last_size = result.size
        if result.is_to_be_repeated:
            occasion.save_again()
        if result.obstacle is not None:
            message = f"{shown(occasion.path)} is not saved, because {result.obstacle}"
            if occasion.must_succeed and not result.is_to_be_repeated:
                raise RuntimeError(f"training has ended, but {message}")
            if self._saver is not None:
                logger.warning("%s", message)
