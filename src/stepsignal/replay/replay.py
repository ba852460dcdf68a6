"""Opens each training pass over the data, and keeps what it takes to open it again."""

from __future__ import annotations

from collections import deque
from enum import Enum
from typing import Any, Iterable, Iterator, Mapping

from stepsignal.replay.loaders import Loaders, loaders_in_use
from stepsignal.replay.order import OrderCheck, warn_if_shuffled
from stepsignal.replay.randomness import PassRandomness, host_state, set_host_state
from stepsignal.support.part import Part


class Skipping(Enum):
    """How a pass gets past the items that were trained on before a resume."""

    NONE = "it starts at the data's first item"
    DRAW = "the finished items are drawn and thrown away"
    FAST = "a loader passes over their indices without loading them, if it can"
    IN_PLACE = "the data is already at the right item"
    REWIND = "the data has kept its position, but must start again because it has changed"

    @classmethod
    def from_argument(cls, skip_done: object) -> Skipping:
        """Return what the argument of `Tracker.steps` asks for."""
        if not isinstance(skip_done, str):
            return cls.DRAW if skip_done else cls.NONE
        if skip_done != "fast":
            raise ValueError(f"skip_done must be False, True or 'fast', got {skip_done!r}")
        return cls.FAST


class Replay(Part):
    """The controls keep their framework's random state. Python's and NumPy's are kept here."""

    def __init__(self) -> None:
        self._host: PassRandomness | None = None
        #: The parts of the last pass's data that have ``set_epoch``, by their paths.
        self._parts: dict[str, Any] = {}
        #: The epoch that each of those had when that pass began.
        self._epochs_at_pass: dict[str, int | None] = {}
        # These wait here from `load` until the next pass shows its data.
        self._loaded_epochs: dict[str, Any] = {}
        self._loaded_seeds: dict[str, int] = {}
        self._order = OrderCheck()

    def keep_host_state(self) -> PassRandomness:
        """Keep Python's and NumPy's random state from now on. Only a run that saves needs it."""
        self._host = self._host or PassRandomness(host_state, set_host_state)
        return self._host

    def save(self) -> dict[str, Any]:
        loaders, epochs, seeds = loaders_in_use(), {}, {}
        for path, part in self._parts.items():
            epochs[path] = [self._epochs_at_pass[path], loaders.epoch_of(part)]
            if loaders.seed_of(part) is not None:
                seeds[path] = loaders.seed_of(part)
        return {
            "random": self.keep_host_state().save(),
            "epochs": self._loaded_epochs or epochs,
            "seeds": self._loaded_seeds or seeds,
            **self._order.save(),
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        self.keep_host_state().load(saved["random"])
        self._loaded_epochs = saved["epochs"]
        self._loaded_seeds = saved.get("seeds", {})
        self._order.load(saved)

    # The three moments of a pass at which random state matters. `Controls` explains each.

    def before_epoch(self, controls: Any, skipping: bool) -> None:
        for keeper in self._keepers_of_random_state(controls):
            keeper.before_epoch(skipping)

    def before_pass(self, controls: Any, skipping: bool) -> None:
        for keeper in self._keepers_of_random_state(controls):
            keeper.before_pass(skipping)

    def after_skipping(self, controls: Any) -> None:
        for keeper in self._keepers_of_random_state(controls):
            keeper.after_skipping()

    def _keepers_of_random_state(self, controls: Any) -> list[Any]:
        return [keeper for keeper in (controls, self._host) if keeper is not None]

    def open_pass(
        self,
        data: Iterable[Any],
        controls: Any,
        *,
        done: int,
        skipping: Skipping,
        epoch: int,
        is_resumed: bool,
    ) -> Iterator[Any]:
        """Return the items after the first ``done``. ``is_resumed`` is for a resume's first."""
        loaders, is_in_later_epoch = loaders_in_use(), is_resumed and epoch > 0
        self._restore_epochs(loaders, data, epoch, is_in_mid_pass=done > 0)
        if is_resumed and (done or epoch):
            warn_if_shuffled(data)
        if self._host is not None and skipping is not Skipping.IN_PLACE:
            self._order.check(data, done, is_in_later_epoch)
        if skipping is Skipping.REWIND:
            deque(data, maxlen=0)  # this draws the rest of the old pass
        self.before_pass(controls, skipping=done > 0)
        if is_in_later_epoch:
            loaders.resume_in_later_epoch(data)
        if skipping is not Skipping.IN_PLACE:
            items = loaders.items_after(data, done, skipping is Skipping.FAST, is_in_later_epoch)
        elif is_resumed and not done:
            items = loaders.whole_pass(data)
        else:
            items = iter(data)
        if done:
            self.after_skipping(controls)
        return items

    def _restore_epochs(
        self, loaders: Loaders, data: Any, epoch: int, is_in_mid_pass: bool
    ) -> None:
        """Give the data's parts the seeds and the epochs that they would have had by now."""
        loaded, self._loaded_epochs = self._loaded_epochs, {}
        seeds, self._loaded_seeds = self._loaded_seeds, {}
        self._parts = loaders.parts_with_epochs(data) if self._host is not None else {}
        for path, part in self._parts.items():
            if path in seeds:
                loaders.set_seed(part, seeds[path])
            if path not in loaded or loaders.epoch_of(part):
                continue  # nothing is known of it, or the loop has set its epoch
            at_pass, at_save = loaded[path]
            if is_in_mid_pass:
                wanted = at_pass
            elif at_pass:  # something moves it on for each pass, and may not have done so yet
                wanted = max(at_save, epoch)
            else:
                wanted = at_save
            part.set_epoch(epoch if wanted is None else wanted)
        self._epochs_at_pass = {path: loaders.epoch_of(part) for path, part in self._parts.items()}
