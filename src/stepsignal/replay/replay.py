"""Opens each training pass over the data, and keeps what it takes to open it again."""

from __future__ import annotations

import warnings
from collections import deque
from enum import Enum
from typing import Any, Iterable, Iterator, Mapping

from stepsignal.replay import loaders
from stepsignal.replay.randomness import PassRandomness, host_state, set_host_state
from stepsignal.support.part import Part

_NOT_REWOUND = (
    "the epochs draw from one iterator, whose position is not restored; give the controls a "
    "loader that has state_dict, or start the iterator at tracker.step"
)
_SHUFFLED = (
    "the order of this shuffled dataset is not restored; give the controls one iterator for the "
    "whole run, and loop over that"
)
_OTHER_ORDER = (
    "the resumed pass has another order than before, so some items are trained twice and others "
    "never; draw the order from a generator that nothing else uses, and give that to the controls"
)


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
        self._parts: dict[str, Any] = {}  # of the data, that have `set_epoch`
        self._epochs_at_pass: dict[str, int | None] = {}
        self._loaded_epochs: dict[str, Any] = {}
        self._loaded_seeds: dict[str, int] = {}
        self._source: Any = None  # of the last pass, if it was a slice of an iterator
        self._order: list[int] = []  # how the last pass began, if it was one of indices
        self._shares_source = self._is_past_an_epoch = False

    def keep_host_state(self) -> PassRandomness:
        """Only a run that has snapshots pays for it."""
        self._host = self._host or PassRandomness(host_state, set_host_state)
        return self._host

    def save(self) -> dict[str, Any]:
        epochs = {
            path: [self._epochs_at_pass[path], loaders.epoch_of(part)]
            for path, part in self._parts.items()
        }
        return {
            "random": self.keep_host_state().save(),
            "epochs": self._loaded_epochs or epochs,
            "seeds": self._loaded_seeds or loaders.seeds_of(self._parts),
            "shares_source": self._shares_source,
            "order": self._order,
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        self.keep_host_state().load(saved["random"])
        self._loaded_epochs = saved["epochs"]
        self._loaded_seeds = saved.get("seeds", {})
        self._shares_source = saved.get("shares_source", False)
        self._order = saved.get("order", [])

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
        """Return the items after the first ``done``."""
        self._restore_epochs(data, epoch, done > 0)
        if is_resumed and (done or epoch) and loaders.is_shuffled_out_of_reach(data):
            warnings.warn(_SHUFFLED, stacklevel=2)
        if self._host is not None and skipping is not Skipping.IN_PLACE:
            self._check_source(data, is_resumed and epoch > 0)
            earlier, self._order = self._order, loaders.first_indices(data)
            if done and earlier and self._order and earlier != self._order:
                warnings.warn(_OTHER_ORDER, stacklevel=2)
        is_plain = loaders.is_plain_data_loader(data)
        is_persistent = is_plain and getattr(data, "persistent_workers", False)
        is_reused = is_persistent and is_resumed and epoch > 0
        if skipping is Skipping.REWIND:
            deque(data, maxlen=0)
        self.before_pass(controls, skipping=done > 0)
        if is_reused:
            loaders.start_workers(data)
        if skipping is Skipping.IN_PLACE:
            items = loaders.whole_pass(data) if is_resumed and not done else iter(data)
        elif skipping is Skipping.FAST and is_plain and done:
            items = loaders.after_without_loading(data, done, is_reused)
            if is_persistent and not is_reused:
                loaders.start_workers(data)
        else:
            items = loaders.after(data, done)
        if done:
            self.after_skipping(controls)
        return items

    def _check_source(self, data: Any, is_resumed_in_later_epoch: bool) -> None:
        earlier, self._source = self._source, loaders.sliced_iterator(data)
        self._shares_source |= earlier is not None and earlier is self._source
        self._is_past_an_epoch |= is_resumed_in_later_epoch
        if self._shares_source and self._is_past_an_epoch and self._source is not None:
            self._is_past_an_epoch = False
            warnings.warn(_NOT_REWOUND, stacklevel=2)

    def _restore_epochs(self, data: Any, epoch: int, skipping: bool) -> None:
        loaded, self._loaded_epochs = self._loaded_epochs, {}
        seeds, self._loaded_seeds = self._loaded_seeds, {}
        self._parts = loaders.parts_with_epochs(data) if self._host is not None else {}
        for path, part in self._parts.items():
            if path in seeds:
                part.initial_seed = seeds[path]
            if path in loaded and not loaders.epoch_of(part):  # or the loop has set it
                at_pass, now = loaded[path]
                wanted = at_pass if skipping else max(now, epoch) if at_pass else now
                part.set_epoch(epoch if wanted is None else wanted)
        self._epochs_at_pass = {path: loaders.epoch_of(one) for path, one in self._parts.items()}
