"""Opens a training pass over the data at the item where it must continue."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, TypeVar

from stepsignal.core.progress import Progress, Warner
from stepsignal.layers.data import DataPosition
from stepsignal.layers.epochs import EpochPlan
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.resumes import Resumes
from stepsignal.replay.counting import starts_at
from stepsignal.replay.replay import Replay, Skipping
from stepsignal.support import checks
from stepsignal.support.errors import logger
from stepsignal.support.lines import log_resume

Item = TypeVar("Item")


class PassOpener:
    def __init__(
        self,
        progress: Progress,
        resumes: Resumes,
        data: DataPosition,
        epochs: EpochPlan,
        ranks: Ranks,
        replay: Replay,
    ) -> None:
        self._progress = progress
        self._resumes = resumes
        self._data = data
        self._epochs = epochs
        self._ranks = ranks
        self._replay = replay

    def before_epoch(self, tracker: Any) -> None:
        """Get the random state ready, since the loop's own code may now draw the data's order."""
        self._replay.before_epoch(tracker.controls, skipping=self._data.resume_point.items > 0)

    def open(
        self, tracker: Any, data: Iterable[Item], skipping: Skipping | None
    ) -> Iterator[Item] | None:
        """Return the items that are left to train on, or None if this pass is left out."""
        progress, point = self._progress, self._data.resume_point
        size, in_epoch = checks.length_or_none(data), progress.training.in_epoch
        if skipping is None:
            skipping = Skipping.DRAW if self._resumes.has_resumed else Skipping.NONE
        # The script may pass only the items that are left, as in `range(tracker.step, n)`.
        saved_size = point.shape.size if point.shape else None
        is_remainder = point.items > 0 and starts_at(data, progress.step, saved_size)
        if is_remainder and size:
            size += point.items
        if is_remainder or (tracker.controls is not None and tracker.controls.keeps_position(data)):
            skipping = Skipping.IN_PLACE
        skips_done = skipping is not Skipping.NONE
        if in_epoch and self._leaves_pass_out(skips_done):
            return None
        # Outside epochs a range only counts steps, so a longer one just means more training.
        only_counts = type(data) is range and not in_epoch
        if skips_done and not (progress.must_end or is_remainder or only_counts):
            is_same_data = self._data.check_pass(size, in_epoch)
            if not is_same_data and skipping is Skipping.IN_PLACE:
                skipping = Skipping.REWIND
        is_resumed = self._resumes.has_resumed and not self._data.passes_begun
        done = self._data.begin_pass(size, skips_done)
        if progress.must_end:
            self._warn_if_no_step_is_left(tracker)
            return None
        if is_resumed and self._ranks.rank == 0:
            places_itself = skipping in (Skipping.IN_PLACE, Skipping.REWIND)
            self._tell_where_pass_begins(0 if places_itself else done)
        return self._replay.open_pass(
            data,
            tracker.controls,
            done=done,
            skipping=skipping,
            epoch=progress.epoch,
            is_resumed=is_resumed,
        )

    def _leaves_pass_out(self, skips_done: bool) -> bool:
        """Return whether this pass of an epoch was finished before a resume, or follows a stop."""
        if (skips_done or self._progress.must_end) and self._data.skip_finished_pass():
            return True
        return self._epochs.is_cut_short

    def _tell_where_pass_begins(self, skipped: int) -> None:
        progress, bare_passes = self._progress, self._data.bare_passes
        if skipped and not self._resumes.is_rerunning_finished:
            log_resume(f"passing over the {skipped} items that this run has already trained on")
        if bare_passes and not progress.training.in_epoch and progress.total_steps is None:
            logger.warning(
                "this run had finished %d passes over its data, and a loop such as `for epoch in "
                "range(n)` now repeats them; loop over tracker.epochs(n), or give total_steps",
                bare_passes,
            )

    def _warn_if_no_step_is_left(self, tracker: Any) -> None:
        """Warn when a notebook's cell is run again. `Tracker.epochs` has a warning of its own."""
        progress, training = self._progress, self._progress.training
        has_trained_before = training.awaits_first_step and training.recorded > 0
        is_rerun = has_trained_before and not self._resumes.has_resumed
        if is_rerun and progress.reached_total and self._epochs.planned is None:
            Warner.of(tracker).warn_once(
                f"none left at {progress.step}",
                f"no steps are left: this tracker has reached total_steps={progress.total_steps}; "
                "set tracker.total_steps higher to train on, or make a new Tracker to start again",
                stacklevel=4,
            )
