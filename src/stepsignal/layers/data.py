"""Knows where training stands in its data, and where its next pass over the data must begin.

An epoch has one or more *passes* over the data, and a pass has *items*. A loop without epochs has
*bare* passes. The step, the epoch, the epoch's finished passes and this pass's finished items are
all that a restarted script needs to find its way back.

This is what is saved for data of 10 items:

=====================================================  =====  ==============  ===========
the loop is                                            items  earlier_passes  bare_passes
=====================================================  =====  ==============  ===========
at the end of the 4th item's body                      4      0               0
there, in an epoch's second pass                       4      1               0
past its pass, with the epoch's validation to come     10     0               0
at an epoch's end                                      0      0               0
without epochs, past its first pass                    0      0               1
there, but training ends or a score is saved           10     0               0
=====================================================  =====  ==============  ===========

In the last row the pass may have been the script's only one, so a restart must not begin another.
"""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from typing import Any, Callable, NamedTuple

from stepsignal.core.layer import Layer, Opener
from stepsignal.core.progress import Phase, Progress
from stepsignal.layers.cursor import Cursor
from stepsignal.layers.drivers import Drivers, Steps


class PassShape(NamedTuple):
    """If either of these changes, an item's number no longer means the same examples."""

    size: int | None
    ranks: int | None


class ResumePoint(NamedTuple):
    """What the next pass leaves out, as already trained on. That pass uses the point up."""

    #: The epoch's passes that were finished.
    passes: int = 0
    #: The items that were finished in the pass after those.
    items: int = 0
    #: That pass's shape in the loaded state, until it has been compared with the data.
    shape: PassShape | None = None


class SavedPosition(NamedTuple):
    items: int
    shape: PassShape
    earlier_passes: int
    bare_passes: int


class DataPosition(Layer):
    def __init__(self, progress: Progress, drivers: Drivers) -> None:
        self._progress = progress
        self._drivers = drivers
        #: The cursor of training.
        self.cursor = Cursor(progress.training)
        self._evaluations: dict[Phase, Cursor] = {}
        self.resume_point = ResumePoint()
        #: The passes that this training has begun.
        self.passes_begun = 0
        #: The passes that this epoch had finished before the current one.
        self._earlier_passes = 0
        #: The passes that were finished outside any epoch, before the current one.
        self.bare_passes = 0
        self._ranks = 1
        self._trainers_count: Callable[[], float] | None = None

    def cursor_of(self, phase: Phase) -> Cursor:
        """Return the cursor of an open phase."""
        return self.cursor if phase.trains else self._evaluations[phase]

    @property
    def batch(self) -> int:
        """The items that are done in the current phase, or outside a run in training."""
        phase = self._progress.current
        if phase is None or phase.trains:
            return self.cursor.batch
        # Another thread may ask just as an evaluation begins or ends, when it has no cursor.
        cursor = self._evaluations.get(phase)
        return 0 if cursor is None else cursor.batch

    def set_batch(self, done: int, with_next_record: bool) -> None:
        """Make the count of finished items ``done``: now, or only once the next `record` comes."""
        self.cursor.set(done - 1 if with_next_record else done, has_item_in_hand=with_next_record)

    def count_epochs_with(self, epochs_done: Callable[[], float], undo: ExitStack) -> None:
        """Until ``undo`` closes, take a trainer's word for `epochs_done`."""
        self._trainers_count = epochs_done
        undo.callback(setattr, self, "_trainers_count", None)

    def trainers_epochs_done(self) -> float | None:
        """Return `epochs_done` if a trainer counts it, since the batches then do not tell."""
        epochs = None if self._trainers_count is None else self._trainers_count()
        return None if epochs is None else float(epochs)

    def drop_micro_batches(self) -> None:
        """Count the items since the last step as not done. No snapshot has their gradients."""
        if self.cursor.is_iterated:
            self.cursor.set(self.cursor.items_at_last_step, has_item_in_hand=False)

    # Beginning a pass

    def skip_finished_pass(self) -> bool:
        """Leave out one of the passes that were finished before a resume, if any is left."""
        passes = self.resume_point.passes
        if passes:
            self.resume_point = self.resume_point._replace(passes=passes - 1)
        return passes > 0

    def set_pass_size(self, size: int | None) -> None:
        """Take a new size for this pass, without comparing it with the loaded one."""
        self.resume_point, self.cursor.size = self.resume_point._replace(shape=None), size

    def check_pass(self, size: int | None, in_epoch: bool) -> bool:
        """Return whether the resume point holds for this data. If not, the pass starts again."""
        items, saved = self.resume_point.items, self.resume_point.shape or PassShape(None, None)
        self.set_pass_size(size)
        changes = []
        if size and saved.size and size != saved.size:
            changes.append(f"the data had {saved.size} batches, and now has {size}")
        if saved.ranks and saved.ranks != self._ranks:
            changes.append(f"there were {saved.ranks} ranks, and now there are {self._ranks}")
        if not (changes and items):
            return True
        if items == saved.size and not in_epoch:
            return True  # the pass was finished, and the data has grown since
        if items == saved.size and size:
            self._resume_at(size)  # only the rest of the epoch's body is left
            return True
        self._resume_at(0)
        message = "so this epoch starts again; change those only after an epoch's snapshot"
        warnings.warn(f"{'; '.join(changes)}, {message}", stacklevel=3)
        return False

    def begin_pass(self, size: int | None, skips_done: bool) -> int:
        """Begin a training pass, which uses the resume point up. Return the items to leave out."""
        point, cursor = self.resume_point, self.cursor
        done = point.items if skips_done or self._progress.must_end else 0
        if self._has_finished_bare_pass(self._items_not_to_repeat()):
            self.bare_passes += 1
        if cursor.phase.in_epoch and cursor.is_iterated:
            self._earlier_passes += 1
        # If finished passes are still to be left out, the script has chosen to train them again.
        self._earlier_passes -= point.passes
        self.resume_point = ResumePoint()
        self.passes_begun += 1
        cursor.begin_pass(done, size)
        return done

    def _resume_at(self, items: int) -> None:
        self.resume_point = self.resume_point._replace(items=items)
        self.cursor.restart(items)

    def _items_not_to_repeat(self) -> int:
        """Return the items that a restarted loop should leave out: none after a bare pass."""
        cursor = self.cursor
        is_in_pass = self._drivers.has(Steps) and self._progress.current is not None
        is_finished = cursor.last_item_drawn and cursor.batch >= (cursor.size or 0)
        return 0 if is_finished and not (is_in_pass or cursor.phase.in_epoch) else cursor.batch

    def _has_finished_bare_pass(self, items_to_skip: int) -> bool:
        """Return whether a pass outside any epoch is over, and a restart would begin another."""
        cursor = self.cursor
        return cursor.last_item_drawn and not (cursor.phase.in_epoch or items_to_skip)

    # Saving and loading

    def save(self, is_for_score: bool) -> SavedPosition:
        # After a script's only pass, a restart has nothing left to do. Between passes it has.
        may_be_last = (self._progress.is_ending_cleanly or is_for_score) and self.passes_begun == 1
        items = self.cursor.batch if may_be_last else self._items_not_to_repeat()
        shape = self.resume_point.shape or PassShape(self.cursor.size, self._ranks)
        bare_passes = self.bare_passes + (1 if self._has_finished_bare_pass(items) else 0)
        return SavedPosition(
            items, shape if items else PassShape(None, None), self._earlier_passes, bare_passes
        )

    def load(self, saved: SavedPosition) -> None:
        shape = saved.shape if saved.items else None
        self.resume_point = ResumePoint(saved.earlier_passes, saved.items, shape)
        self.cursor.restart(saved.items)
        self._earlier_passes, self.bare_passes = saved.earlier_passes, saved.bare_passes

    # Hooks

    def phase_entered(self, tracker: Any, phase: Phase, opener: Opener) -> None:
        if not phase.trains:
            self._evaluations[phase] = Cursor(phase)
            return
        # A tracker that trains again continues the pass that it had left, as a resumed one does.
        self._resume_at(self._items_not_to_repeat())
        self.resume_point = self.resume_point._replace(passes=self._earlier_passes)
        self.passes_begun, self._ranks = 0, tracker.group.size

    def position_set(self, is_other_epoch: bool) -> None:
        if is_other_epoch:
            self.epoch_counted(self._progress.training)

    def epoch_beginning(self, phase: Phase) -> None:
        if phase.in_epoch:
            self.epoch_counted(phase)

    def epoch_counted(self, phase: Phase) -> None:
        self.cursor_of(phase).restart(0)
        if phase.trains:
            self._earlier_passes = 0
            self.resume_point = ResumePoint(shape=self.resume_point.shape)

    def epochs_done(self) -> float | None:
        if self._trainers_count is not None:
            return self._trainers_count()
        cursor = self.cursor
        if not (cursor.size and cursor.phase.in_epoch):
            return None
        if self._earlier_passes:  # an epoch with several passes is measured by its first
            return self._progress.epoch + 1
        return self._progress.epoch + min(cursor.batch / cursor.size, 1)

    def has_completed_epoch(self) -> bool:
        return self.cursor.last_item_drawn

    def phase_leaving(self, phase: Phase) -> None:
        if not self._progress.is_reentered:
            self._evaluations.pop(phase, None)
