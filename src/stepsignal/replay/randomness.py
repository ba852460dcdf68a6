"""Saves and restores random state, so that a resumed pass over the data has the same order."""

from __future__ import annotations

import sys
from typing import Any, Callable, Mapping

import numpy as np


class PassRandomness:
    """Keeps the random state of three moments: the epoch's start, the pass's start, and the save.

    A resumed pass is given the first two, so that it draws the same order of data again. Once the
    items that were trained on have been skipped, training continues from the third.

    ``get`` returns the state of the generators, and ``put`` sets it.
    """

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self._get, self._put = get, put
        self._at_epoch: Any = None
        self._at_pass: Any = None
        #: What `load` was given, until training has reached the position at which it was saved.
        self._loaded: dict[str, Any] | None = None
        #: Whether the generators have been set to an earlier state than the loaded "now".
        self._is_rewound = False

    def save(self) -> dict[str, Any]:
        if self._loaded is not None and self._is_rewound:
            return self._loaded
        return {"now": self._get(), "at_epoch": self._at_epoch, "at_pass": self._at_pass}

    def load(self, saved: Mapping[str, Any]) -> None:
        self._loaded, self._is_rewound = dict(saved), False
        self._at_epoch, self._at_pass = saved.get("at_epoch") or saved["now"], saved["at_pass"]
        self._put(saved["now"])

    def before_epoch(self, skipping: bool) -> None:
        """Note the state at an epoch's start, or rewind to it if that epoch is being resumed."""
        loaded = self._loaded
        if loaded is not None and skipping:
            if loaded["at_pass"] is not None and loaded.get("at_epoch") is not None:
                self._put(loaded["at_epoch"])
                self._is_rewound = True
            return
        if loaded is not None and loaded.get("at_epoch") is not None:
            self._put(loaded["now"])  # undo whatever the script has drawn since the load
        self._at_epoch, self._at_pass, self._loaded = self._get(), None, None

    def before_pass(self, skipping: bool) -> None:
        """Note the state at a pass's start, after rewinding to it if that pass is being resumed."""
        loaded = self._loaded
        if loaded is not None and skipping and loaded["at_pass"] is not None:
            self._put(loaded["at_pass"])
            self._is_rewound = True
        elif loaded is not None and not skipping:
            if self._is_rewound:
                self._put(loaded["now"])
            self._loaded = None
        self._at_pass = self._get()

    def after_skipping(self) -> None:
        """Restore the state of the save, since the data is back at the position of the save."""
        if self._loaded is not None:
            self._put(self._loaded["now"])
        self._loaded = None


def is_generator(value: Any) -> bool:
    """Return whether this is a random generator of Python or NumPy, or the module of either."""
    random = sys.modules.get("random")
    kinds = (np.random.Generator, np.random.RandomState, *([random.Random] if random else []))
    return (
        isinstance(value, kinds) or value is np.random or (random is not None and value is random)
    )


def generator_state(generator: Any) -> Any:
    """Return a generator's state as JSON-safe data."""
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return [version, list(words), gauss]
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    return _without_arrays(generator.get_state(legacy=False))


def set_generator_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, (np.ndarray, np.generic)) else state


def host_state() -> dict[str, Any]:
    """Return the state of the global generators of Python and NumPy."""
    import random  # here, to keep our own import quick

    return {"python": generator_state(random), "numpy": generator_state(np.random)}


def set_host_state(state: Mapping[str, Any]) -> None:
    import random

    set_generator_state(random, state["python"])
    set_generator_state(np.random, state["numpy"])
