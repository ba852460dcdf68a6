"""Finds the other hooks of a session, and any Estimator that runs it."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from stepsignal.adapters.tensorflow import internals
from stepsignal.adapters.tensorflow.graph import v1

_SAVER, _RESULTS = v1.train.CheckpointSaverHook, v1.train.FinalOpsHook


class Relay(tf.compat.v1.train.SessionRunHook):
    """A stand-in hook, through which some methods of ours are called elsewhere in the list."""

    def __init__(self, **methods: Callable[..., Any]) -> None:
        for name, method in methods.items():
            setattr(self, name, method)


class Neighbours:
    """The other hooks of a session, and the arguments of any Estimator that runs it.

    Make it in a hook's ``begin``. Outside a monitored session it finds no hooks.
    """

    def __init__(self, hook: Any) -> None:
        self._hook = hook
        #: The arguments are those of the Estimator's method, by name, and otherwise empty.
        self.monitored, self.estimator_arguments = internals.starting_session()
        #: Why the hooks cannot be seen, or None.
        self.lack = self.monitored and internals.lack_for_hooks(self.monitored)
        self.hooks = internals.hooks_of(self.monitored) if self.monitored and not self.lack else []
        self.saver = next(map(internals.SaverHook, self.of_kind(_SAVER)), None)
        self.has_early_relay = False
        self.has_late_relay = False

    def is_of_same_session(self, other: Neighbours) -> bool:
        return self.monitored is not None and self.monitored is other.monitored

    def of_kind(self, kind: type) -> list[Any]:
        return [hook for hook in self.hooks if isinstance(hook, kind)]

    def _indices_of(self, *kinds: type) -> list[int]:
        return [index for index, hook in enumerate(self.hooks) if isinstance(hook, kinds)]

    def _own_index(self) -> int:
        """Return our hook's index in the list, or -1 if another hook calls ours."""
        return next((index for index, hook in enumerate(self.hooks) if hook is self._hook), -1)

    def relay_early(self, relay: Relay) -> None:
        """Put the relay first, if an earlier hook may evaluate or raise before ours sees a run."""
        indices = self._indices_of(_SAVER, v1.train.NanTensorHook)
        if indices and indices[0] < self._own_index():
            self.has_early_relay = True
            self._insert(0, relay)

    def relay_late(self, relay: Relay) -> None:
        """Add the relay after any hook that saves, or fetches final results, after our ``end``."""
        indices = self._indices_of(_SAVER, _RESULTS)
        own_index = self._own_index()
        if indices and indices[-1] > own_index:
            self.has_late_relay = True
            self._insert(len(self.hooks) if own_index < 0 else indices[-1] + 1, relay)

    def _insert(self, index: int, relay: Relay) -> None:
        self.hooks = [*self.hooks[:index], relay, *self.hooks[index:]]
        internals.set_hooks(self.monitored, self.hooks)

    def number_of(self, tracker: object) -> int:
        """Return the tracker's number among those of this session's hooks, counting from 1."""
        trackers = dict.fromkeys(id(hook.tracker) for hook in self.of_kind(type(self._hook)))
        return [*trackers, id(tracker)].index(id(tracker)) + 1

    def is_last_step(self, step: int) -> bool:
        """Return whether ``step`` has reached the limit of a ``StopAtStepHook``.

        That hook itself checks only after a run.
        """
        limits = map(internals.last_step_of, self.of_kind(v1.train.StopAtStepHook))
        return any(limit is not None and step >= limit for limit in limits)
