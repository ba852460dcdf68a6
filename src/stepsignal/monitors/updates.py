"""The monitors that read the optimizer just before each update."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any, Callable

from stepsignal.actions.action import Action
from stepsignal.controls import Controls
from stepsignal.core.monitor import Monitor
from stepsignal.layers.health import WeightCheck
from stepsignal.monitors.columns import checked_names
from stepsignal.rows.finite import are_finite, is_finite
from stepsignal.rows.table import Column
from stepsignal.rows.window import Window
from stepsignal.support import checks
from stepsignal.tracker import Tracker


class _AtUpdates(Monitor, Action):
    """A monitor that notes values before each update, and adds them to the next recorded step."""

    priority = 500  # before a callback changes a setting, or flushes the step's row away

    def __init__(self) -> None:
        self._stop_watching: Callable[[], object] | None = None
        self._stop()

    def _read_before_update(self, tracker: Tracker, controls: Controls, optimizer: str) -> None:
        """Put what is wanted of this optimizer into ``_noted``."""
        raise NotImplementedError

    def _values_of_step(self, controls: Controls, noted: dict[str, Any]) -> dict[str, Any]:
        """Return the values to add to a step, given what was noted before its updates."""
        raise NotImplementedError

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        self._stop()
        self._stop_watching = controls.watch_updates(partial(self._before_update, tracker))

    def _stop(self) -> None:
        if self._stop_watching is not None:
            self._stop_watching()
        self._stop_watching = None
        self._noted: dict[str, Any] = {}
        self._is_late: dict[str, bool] = {}  # by optimizer: whether it updates after `record`
        self._steps, self._hears_step_begin = 0, False

    def on_step_begin(self, tracker: Tracker) -> None:
        self._hears_step_begin = True

    def _before_update(self, tracker: Tracker, optimizer: str) -> None:
        if tracker.phase != "train" or tracker.controls is None:
            return
        if optimizer not in self._is_late:
            self._is_late[optimizer] = False
            # Find out whether this optimizer updates after `record`. A loop without `steps` has
            # its safe point inside `record`, so there only the count of recorded steps can tell.
            if self._steps == 1 and not self._hears_step_begin:
                self._check_order(optimizer, self._steps)
            else:
                tracker.at_safe_point(partial(self._check_order, optimizer, self._steps))
        if not self._is_late[optimizer]:
            self._read_before_update(tracker, tracker.controls, optimizer)

    def _check_order(self, optimizer: str, steps_at_update: int) -> None:
        """Treat the optimizer as late if no step has been recorded since its first update."""
        if self._steps == steps_at_update:
            self._is_late[optimizer], self._noted = True, {}
            self._on_late_updates(optimizer)

    def _on_late_updates(self, optimizer: str) -> None:
        """React to a loop that records each step before this optimizer's update."""

    def on_step_end(self, tracker: Tracker) -> None:
        if tracker.phase == "train" and tracker.controls is not None:
            noted, self._noted, self._steps = self._noted, {}, self._steps + 1
            self.add(tracker, self._values_of_step(tracker.controls, noted))

    def on_end(self, tracker: Tracker) -> None:
        if tracker.phase == "train":
            self._stop()

    def __exit__(self, *details: object) -> None:
        self._stop()


class OptimizerSettings(_AtUpdates):
    """Adds the optimizer settings that each step used, such as "lr" (default) or "critic.lr".

    The value is that of the first parameter group. Call ``record`` after the update. Some controls,
    such as JAX's, are read only at ``record``, so do not change a setting between the update and
    that call.
    """

    needs = ("get",)

    def __init__(self, *names: str) -> None:
        super().__init__()
        self.names = checked_names(self, names or ["lr"])

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        for name in self.names:
            controls.get(name)
        super().prepare(tracker, controls)

    def _read_before_update(self, tracker: Tracker, controls: Controls, optimizer: str) -> None:
        for name in self.names:
            if name not in self._noted and name.rpartition(".")[0] in ("", optimizer):
                self._noted[name] = controls.get(name) * 1  # a copy, if it is a tensor

    def _values_of_step(self, controls: Controls, noted: dict[str, Any]) -> dict[str, Any]:
        return {name: noted[name] if name in noted else controls.get(name) for name in self.names}


class GradientNorms(_AtUpdates):
    """Adds ``grad/norm`` at each ``every``-th step, of the gradients as the optimizer gets them.

    With ``per_layer``, it also adds ``grad/<layer>``.

    The gradients are unscaled, and after any clipping. An update that a loss scaler skips has no
    norm. A layer is a module that owns weights. This monitor is refused under Keras, TensorFlow,
    JAX and MindSpore.
    """

    needs = ("gradient_norms",)

    def __init__(self, every: int = 1, per_layer: bool = False) -> None:
        super().__init__()
        checks.instance("per_layer", per_layer, bool)
        self.every, self.per_layer = checks.whole_number("every", every, 1), per_layer
        self._stride = 1  # Lightning counts each optimizer's update as a step
        self._updated_at: int | None = None
        self._names: set[str] = set()  # all the names that this monitor has added

    def on_step_end(self, tracker: Tracker) -> None:
        if tracker.phase == "train" and self._updated_at is not None:
            self._stride, self._updated_at = max(1, tracker.step - self._updated_at), None
        super().on_step_end(tracker)

    def _read_before_update(self, tracker: Tracker, controls: Controls, optimizer: str) -> None:
        self._updated_at = tracker.step
        if (tracker.step + self._stride) % self.every < self._stride:
            norms = controls.gradient_norms(optimizer, self.per_layer)
            if norms is not None:
                self._noted[optimizer] = norms

    def _values_of_step(self, controls: Controls, noted: dict[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for norm, layers in noted.values():
            # A layer that is called "norm" must not take the name of the total.
            named = {f"grad/{'norm_' if key == 'norm' else key}": layers[key] for key in layers}
            for name, value in (("grad/norm", norm), *named.items()):
                values[name] = (values[name] ** 2 + value**2) ** 0.5 if name in values else value
        self._names.update(values)
        return values

    def measure(self, tracker: Tracker, window: Window) -> None:
        """Drop the norms of updates that a loss scaler skipped.

        This cannot be done sooner, because a fused optimizer decides on its device whether to skip.
        """
        columns = window.table.columns
        norms, rows = columns.get("grad/norm", ((), ()))
        if are_finite(norms) or not WeightCheck.of(tracker).has_finite_weights(tracker.controls):
            return
        skipped = {row for row, norm in zip(rows, norms) if not is_finite(norm)}
        for name in self._names.intersection(columns):
            kept = [(value, row) for value, row in zip(*columns[name]) if row not in skipped]
            if kept:
                columns[name] = Column(*zip(*kept))
            else:
                del columns[name]

    def _on_late_updates(self, optimizer: str) -> None:
        warnings.warn(
            f"GradientNorms leaves out {optimizer!r}, which updates after its step is recorded; "
            "call tracker.record after optimizer.step, or give the hook the one that steps last",
            stacklevel=2,
        )
