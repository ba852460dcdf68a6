"""Where one open phase stands in its epoch and in its pass over the data."""

from __future__ import annotations


class Phase:
    """A step changes ``recorded`` alone; whatever else moves with it is derived."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.trains = int(name == "train")  # what a record adds to the tracker's step
        self.depth = 0  # how many `begin` calls are still to be ended
        self.recorded = 0  # steps or batches; it only grows
        self.step_begun_at: int | None = None
        self.in_epoch = False
        self._pass_ended_at: int | None = None
        self.planned_epochs: int | None = None
        self.pass_size: int | None = None
        self.start_pass(0)

    def start_pass(self, done: int) -> None:
        self.resume_at = done  # what `skip_done` passes over; only one pass may use it
        self.iterated = False  # whether `Tracker.steps` drives this pass
        self.pass_complete = False
        self.pass_start = (done, self.recorded)
        self.set_batch(done, holding_item=False)

    def set_batch(self, done: int, holding_item: bool) -> None:
        self._done = (done, self.recorded, holding_item)

    @property
    def between_passes(self) -> bool:
        """`Tracker.steps` has run out, and nothing has trained since."""
        return self._pass_ended_at == self.recorded

    @between_passes.setter
    def between_passes(self, ended: bool) -> None:
        self._pass_ended_at = self.recorded if ended else None

    @property
    def batch(self) -> int:
        done, recorded_then, holding_item = self._done
        since = self.recorded - recorded_then
        return done + (min(since, 1) if holding_item else since)

    @property
    def unfinished_batch(self) -> int:
        """The items that a run which went on from here would not train on again."""
        finished = self.pass_complete and self.batch >= (self.pass_size or 0)
        return 0 if finished and not self.in_epoch else self.batch

    def steps_left(self, epoch: int) -> int | None:
        """Estimate the steps that ``epochs`` has yet to run, from this pass's steps per item."""
        items, steps = self.batch - self.pass_start[0], self.recorded - self.pass_start[1]
        if self.planned_epochs is None or self.pass_size is None or not (items and steps):
            return None
        items_left = (self.planned_epochs - epoch) * self.pass_size - self.batch
        return max(0, round(items_left * steps / items))
