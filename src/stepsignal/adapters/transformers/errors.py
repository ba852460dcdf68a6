"""Ends the run on an error, of which the Trainer tells its callbacks nothing."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.hooking import replace


def end_phases_on_error(adapter: Adapter, trainer: Any, *paths: str) -> None:
    """Watch those of these methods that there are. Each is the Trainer's, or one of its parts'."""
    running: list[Any] = []

    def watch(original: Any, *args: Any, **kwargs: Any) -> Any:
        running.append(original)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            if len(running) == 1:  # in a nested call, the code in between may still catch it
                adapter.end_phases(error)
            raise
        finally:
            running.pop()

    for part, _, name in (path.rpartition(".") for path in paths):
        owner = getattr(trainer, part) if part else trainer
        original = getattr(owner, name, None)
        if original is not None:
            # `wraps` keeps the attribute that a scheduler sets on `step` and later looks for.
            replace(adapter.undo, owner, name, wraps(original)(partial(watch, original)))
