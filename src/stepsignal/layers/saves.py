"""Follows the one snapshot that may be under way in the background.

The training thread looks at the worker at each safe point. Once the worker is done, that is where
its error is raised, or else the callbacks get ``on_snapshot``. Whatever needs the snapshots to be
whole calls `Saves.settle`, which waits for that.

The model comes first. If the run is about to be saved for the last time, as at its end or for a
signal, an earlier write's error is *held* until that has been done.

A snapshot at a URL is whole only once it has been uploaded. That may take many more saves, so the
uploads are followed apart from them. A run waits for them after its *last* save, and only there is
a store that is down an error.

The ranks of a group must all do this at the same point. So they go by the last exchange, in which
each has said whether its worker was busy.
"""

from __future__ import annotations

from functools import partial
from types import MethodType
from typing import Any

from stepsignal.core.calls import Call
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layer, Opener
from stepsignal.core.progress import Phase, Progress
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.protocols import PendingSave, PendingUploads, Saved
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.signals import Signals
from stepsignal.layers.waiting import WaitingWork
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.rows.schedule import Schedule
from stepsignal.support.errors import attempt, raise_first

_MOST_SAVED_STEPS = 5000


class Saves(Layer):
    def __init__(
        self,
        progress: Progress,
        dispatcher: Dispatcher,
        schedule: Schedule,
        interruptions: Interruptions,
        signals: Signals,
        waiting: WaitingWork,
        ranks: Ranks,
    ) -> None:
        self._progress = progress
        self._dispatcher = dispatcher
        self._schedule = schedule
        self._interruptions = interruptions
        self._signals = signals
        self._waiting = waiting
        self._ranks = ranks
        self._pending: PendingSave | None = None
        #: It is set during a run that saves to a URL.
        self.uploads: PendingUploads | None = None
        self._held: list[BaseException] = []
        #: The steps of the latest snapshots that have become whole since the run was opened.
        self.saved_steps: tuple[int, ...] = ()

    @property
    def is_last_chance(self) -> bool:
        """Whether training is over or about to be, or must be saved for a signal or a sink."""
        progress = self._progress
        is_ending = not progress.is_training or progress.is_closing or progress.must_end
        return is_ending or self._interruptions.is_emergency or self._ranks.cause is not None

    @property
    def _awaited_uploads(self) -> PendingUploads | None:
        return self.uploads if self.uploads is not None and self.uploads.are_awaited else None

    # Beginning a save

    def begin(self, tracker: Any, save: PendingSave, in_background: bool) -> None:
        """Carry a save out, either now or in the background. No other may be under way."""
        SHUTDOWN.forget_haste()
        if in_background:
            self._signals.run(self._start, tracker, save)  # so that no Ctrl-C orphans the worker
            return
        self._follow(save)
        save.start(in_background=False)
        errors: list[BaseException] = []
        self._finish(tracker, errors)
        if not self._progress.is_training:  # no end of training follows, which would wait for it
            self._finish_uploads(tracker, errors, is_final=True)
        elif self._awaited_uploads is not None:
            self._look_at_next_safe_point(tracker)
        raise_first(errors)

    def _start(self, tracker: Any, save: PendingSave) -> None:
        self._follow(save)
        self._look_at_next_safe_point(tracker)
        save.start(in_background=True)

    def _follow(self, save: PendingSave | None) -> None:
        self._pending = save
        self._ranks.follow_save(save or self._awaited_uploads)

    # Waiting for it

    def settle(self, tracker: Any, with_uploads: bool = True, is_final: bool = False) -> None:
        """Wait until no save is under way, and raise or hold its error. All ranks must call it."""
        self._finish_all(tracker)
        if with_uploads:
            self._finish_uploads(tracker, self._held, is_final)
        self._raise_or_hold(tracker)

    def wait_for_worker(self, only_for_score: bool = False) -> None:
        """Wait for this process's own worker, and leave its result to `settle`."""
        save = self._pending
        if save is not None and (save.has_score or not only_for_score):
            with SHUTDOWN.saving():
                save.wait()
        if only_for_score and self.uploads is not None:
            self.uploads.wait_for_scores()

    def _look_at_next_safe_point(self, tracker: Any) -> None:
        # Methods that are bound alike are equal, so this waits once however often it is added.
        self._waiting.add(MethodType(self._look, tracker))
        self._schedule.slow_path_at_next_step()

    def _look(self, tracker: Any) -> None:
        """At a safe point, finish the save if that needs no wait."""
        if not self._ranks.is_any_worker_busy:
            self._finish(tracker, self._held)
        if self._pending is not None or self._awaited_uploads is not None:
            self._look_at_next_safe_point(tracker)
        self._raise_or_hold(tracker)

    def _raise_or_hold(self, tracker: Any) -> None:
        if self._held and self.is_last_chance:
            self._look_at_next_safe_point(tracker)  # training may continue after all
        else:
            errors, self._held = self._held, []
            raise_first(errors)

    def _finish_all(self, tracker: Any) -> None:
        while self._pending is not None:  # ``on_snapshot`` may begin another save
            self._finish(tracker, self._held)

    def _finish(self, tracker: Any, errors: list[BaseException]) -> None:
        """Wait for the save on all ranks, and add its error or that of a callback to ``errors``."""
        with self._signals.guard.lock:
            save = self._pending
            if save is not None:
                with SHUTDOWN.saving():  # a signal's time limit does not cut the write off
                    save.wait_on_all_ranks()
                self._signals.run(self._conclude, tracker, save, errors)
            if self._pending is None and self._awaited_uploads is not None:
                self._signals.run(self._hear_of_uploads, tracker, errors)

    def _finish_uploads(self, tracker: Any, errors: list[BaseException], is_final: bool) -> None:
        """Wait for the uploads on all ranks. If the store is down, only a final wait fails."""
        uploads = self.uploads
        if uploads is None:
            return
        with self._signals.guard.lock, SHUTDOWN.saving():
            cause = uploads.wait_on_all_ranks(is_final, gives_up=lambda: SHUTDOWN.is_hurried)
        self._signals.run(self._hear_of_uploads, tracker, errors)
        error = uploads.give_up(cause) if is_final and cause is not None else None
        if error is not None:
            errors.append(error)
        elif self._pending is not None:  # ``on_snapshot`` has begun another save
            self._finish_all(tracker)
            self._finish_uploads(tracker, errors, is_final)

    def _hear_of_uploads(self, tracker: Any, errors: list[BaseException]) -> None:
        assert self.uploads is not None
        arrived = self.uploads.take_news(errors)
        self._follow(self._pending)
        for saved in arrived:
            self._announce(tracker, saved, errors)

    def _conclude(self, tracker: Any, save: PendingSave, errors: list[BaseException]) -> None:
        self._follow(None)
        try:
            saved = save.conclude()
        except Exception as error:
            errors.append(error)
        else:
            if saved is not None:
                self._announce(tracker, saved, errors)
        finally:
            self._follow(self._pending)  # a save that has failed leaves no upload to follow

    def _announce(self, tracker: Any, saved: Saved, errors: list[BaseException]) -> None:
        path, step = saved
        if step not in self.saved_steps[-1:]:
            self.saved_steps = (*self.saved_steps[1 - _MOST_SAVED_STEPS :], step)
        if self._interruptions.is_mid_step:
            return
        dispatcher = self._dispatcher
        calls = [
            Call(owner, stage, partial(dispatcher.callbacks[owner].on_snapshot, tracker, path))
            for owner, stage, *_ in dispatcher.listeners.calls["on_snapshot"]
        ]
        try:
            dispatcher.run_calls("on_snapshot", calls, tracker)
        except Exception as error:
            errors.append(error)

    # Hooks

    def run_opening(self, tracker: Any, phase_name: str, opener: Opener) -> None:
        self.saved_steps = ()

    def training_finishing(self, tracker: Any) -> None:
        self.settle(tracker, with_uploads=False)
        uploads = self._awaited_uploads
        if uploads is not None:
            # What follows may read the snapshots. But if the store is down, the final save must
            # not wait for it.
            with SHUTDOWN.saving():
                uploads.wait_on_all_ranks(False, gives_up=lambda: uploads.is_failing)
            self._signals.run(self._hear_of_uploads, tracker, self._held)

    def training_succeeded(self, tracker: Any) -> None:
        if self._progress.is_closing:
            self.settle(tracker, is_final=True)
        else:  # inside ``with tracker:``, this is all that a trainer's end brings
            self.training_finishing(tracker)

    def phase_ending(self, tracker: Any, phase: Phase, error: BaseException | None) -> None:
        if phase.trains:
            attempt(self._held, self._finish_unless_hurried, tracker)
            attempt(self._held, self._finish_last_uploads, tracker)
            self._pending = None
            self._ranks.follow_save(None)
            errors, self._held = self._held, []
            raise_first(errors)

    def run_closed(self, errors: list[BaseException], error: BaseException | None) -> None:
        self.uploads = None

    def _finish_last_uploads(self, tracker: Any) -> None:
        if self._pending is None:
            self._finish_uploads(tracker, self._held, is_final=True)

    def _finish_unless_hurried(self, tracker: Any) -> None:
        """Wait for the worker even after an error, unless a second signal asks for haste."""
        save = self._pending
        if save is not None:
            with SHUTDOWN.saving():
                save.wait(gives_up=lambda: SHUTDOWN.is_hurried)
            if not save.is_busy():
                self._finish_all(tracker)
