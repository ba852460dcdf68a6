"""Fetching for libraries that read arrays one by one."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from stepsignal.arrays.pending import Fetch


def fetch_in_turn(read: Callable[[Any], Any]) -> Fetch:
    def fetch(arrays: Sequence[Any]) -> list[Any]:
        # The newest first: that read waits for the device, and then the others are ready.
        return [np.array(read(array)) for array in reversed(arrays)][::-1]

    return fetch
