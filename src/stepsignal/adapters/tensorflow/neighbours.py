"""What a hook needs to know of the other hooks of its session, and of an Estimator behind them."""

from __future__ import annotations

import os
from typing import Any, Callable

import tensorflow as tf

from stepsignal.adapters.tensorflow import internals
from stepsignal.adapters.tensorflow.graph import v1

_SAVER, _RESULTS = v1.train.CheckpointSaverHook, v1.train.FinalOpsHook


class Relay(tf.compat.v1.train.SessionRunHook):
    """Stands for a hook at another place in the list, for the methods that it is given."""

    def __init__(self, **methods: Callable[..., Any]) -> None:
        for name, method in methods.items():
            setattr(self, name, method)


class Neighbours:
    """Made in a hook's ``begin``. Outside a monitored session there are none."""

    def __init__(self, hook: Any) -> None:
        self._hook = hook
        self.monitored, of_estimator = internals.starting_session()
        self.under_estimator = bool(of_estimator)
        folder = str(of_estimator.get("output_dir") or "")
        self.checkpoint = str(of_estimator.get("checkpoint_path") or "")
        #: The Estimator's input function, in a list.
        self.data = [of_estimator["input_fn"]] if "input_fn" in of_estimator else []
        #: The ``name`` that ``Estimator.evaluate`` was given.
        self.evaluation_name = os.path.basename(folder).partition("_")[2]
        self.hooks = [] if self.monitored is None else internals.hooks_of(self.monitored)
        self.saver = next(iter(self.of_kind(_SAVER)), None)
        self.has_gone_first = self.has_gone_last = False

    def is_of_same_session(self, other: Neighbours) -> bool:
        return self.monitored is not None and self.monitored is other.monitored

    def of_kind(self, kind: type) -> list[Any]:
        return [one for one in self.hooks if isinstance(one, kind)]

    def _places(self, *kinds: type) -> list[int]:
        return [place for place, one in enumerate(self.hooks) if isinstance(one, kinds)]

    def _own_place(self) -> int:
        """-1 if another hook calls ours."""
        return next((place for place, one in enumerate(self.hooks) if one is self._hook), -1)

    def go_first(self, relay: Relay) -> None:
        """Add it, if an earlier hook may evaluate or raise before ours has heard of a run."""
        places = self._places(_SAVER, v1.train.NanTensorHook)
        if places and places[0] < self._own_place():
            self.has_gone_first = True
            self._insert(0, relay)

    def go_last(self, relay: Relay) -> None:
        """Add it, if the last checkpoint or an evaluation's results come after our ``end``."""
        places, own = self._places(_SAVER, _RESULTS), self._own_place()
        if places and places[-1] > own:
            self.has_gone_last = True
            self._insert(len(self.hooks) if own < 0 else places[-1] + 1, relay)

    def _insert(self, place: int, relay: Relay) -> None:
        self.hooks = [*self.hooks[:place], relay, *self.hooks[place:]]
        internals.set_hooks(self.monitored, self.hooks)

    def number_of(self, tracker: object) -> int:
        """Its place among the trackers of this session's hooks, from 1."""
        trackers = dict.fromkeys(id(one.tracker) for one in self.of_kind(type(self._hook)))
        return [*trackers, id(tracker)].index(id(tracker)) + 1

    def is_last_step(self, step: int) -> bool:
        """By a ``StopAtStepHook``, which itself looks only after a run."""
        limits = map(internals.last_step_of, self.of_kind(v1.train.StopAtStepHook))
        return any(limit is not None and step >= limit for limit in limits)

    def metrics(self) -> dict[str, Any]:
        """Those that an Estimator's evaluation is about to return."""
        hooks = self.of_kind(_RESULTS) if self.under_estimator else []
        results = dict(hooks[-1].final_ops_values or {}) if hooks else {}
        results.pop(v1.GraphKeys.GLOBAL_STEP, None)
        return results
