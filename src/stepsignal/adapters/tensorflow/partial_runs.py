"""Sorts the runs that train without moving the step: micro-batches, skips, other optimizers."""

from __future__ import annotations

from typing import Any

import numpy as np

from stepsignal.adapters.base import coming_step
from stepsignal.adapters.tensorflow.plan import GATE, Plan, Planner
from stepsignal.core.progress import Warner
from stepsignal.rows.rules import combine, why_uncombinable
from stepsignal.tracker import Tracker


class PartialRuns:
    """They wait for the step's own run, since only that shows what its conditions must be."""

    def __init__(self, tracker: Tracker, planner: Planner) -> None:
        self._tracker, self._planner = tracker, planner
        self.clear()

    def clear(self) -> None:
        self.waiting: list[tuple[Plan, dict[Any, Any]]] = []
        self._latest: dict[int, dict[Any, Any]] = {}  # by the plan's id

    def add(self, plan: Plan, values: dict[Any, Any]) -> None:
        earlier = self._latest.get(id(plan), {})
        for key in [key for key in earlier if key != "loss" and np.ndim(earlier[key])]:
            del earlier[key]  # only the last array is recorded, and there may be many runs
        self._latest[id(plan)] = values
        self.waiting.append((plan, values))

    def merge_into(self, plan: Plan, values: dict[Any, Any]) -> None:
        """Give the step what belongs to it, and take the gates out of its ``values``."""
        runs = self.waiting
        self.clear()
        gates = {key: values.pop(key) for key in list(values) if _is_gate(key)}
        others: list[tuple[Plan, dict[Any, Any]]] = []
        first_passes: list[tuple[Plan, dict[Any, Any]]] = []
        for run in runs:
            if run[0].trains_others:
                (first_passes if self._planner.is_first_pass(run[0], plan) else others).append(run)
        micro_batches: list[dict[Any, Any]] = []
        for run in runs:
            if run[0].is_step and self._was_skipped(run[1], gates):
                micro_batches.clear()  # their gradients went with it
            elif not run[0].trains_others:
                micro_batches.append(run[1])
        self._take_from_others(others, plan, values)
        losses = [one["loss"] for one in micro_batches if "loss" in one]
        unperturbed = [own["loss"] for _, own in first_passes if "loss" in own]
        if unperturbed:  # as in SAM, where every later loss is that of perturbed weights
            losses = unperturbed
            values.pop("loss", None)
        if losses and "loss" in values:
            losses.append(values.pop("loss"))
        for loss in losses:
            coming_step(self._tracker).add_fallback_loss(loss)

    def _was_skipped(self, values: dict[Any, Any], when_stepping: dict[Any, Any]) -> bool:
        """Of a run of the train op: either its update was due by count, or a check refused it."""
        same: tuple[list[bool], list[bool]] = ([], [])
        for key, value in when_stepping.items():
            if key in values:
                gate = self._planner.gates[key[1]]
                same[gate.checks_values].append(np.array_equal(values[key], value))
        counts, checks = same
        return all(counts) if counts else not all(checks)

    def _take_from_others(
        self, runs: list[tuple[Plan, dict[Any, Any]]], plan: Plan, values: dict[Any, Any]
    ) -> None:
        """A tensor belongs to the update that leaves the least of it to compute."""
        is_any_seen, distance = False, self._planner.distance
        for name in self._planner.sources if runs else ():
            found = [(distance(one, name), own[name]) for one, own in runs if name in own]
            if not found or not self._planner.is_computed(name):
                continue
            least = min(far for far, _ in found)
            steps_own = distance(plan, name) if name in values else least + 1
            is_any_seen |= least <= steps_own
            if least < steps_own:
                own_values = [value for far, value in found if far == least]
                rule = self._tracker.rule_for(name)
                has_rule = isinstance(rule, str) and not why_uncombinable(own_values[0], 1)
                values[name] = (
                    combine(str(rule), own_values) if has_rule else _mean_or_last(own_values)
                )
        if runs and self._planner.sources and plan.is_micro_batch and not is_any_seen:
            Warner.of(self._tracker).warn_once(
                "other optimizer",
                "an optimizer runs without moving the global step, and its loss is not recorded; "
                "name each, as in tensors={'loss/G': g_loss, 'loss/D': d_loss}",
            )


def _is_gate(key: Any) -> bool:
    return type(key) is tuple and key[0] == GATE


def _mean_or_last(values: list[Any]) -> Any:
    is_float = all(np.shape(one) == () and np.asarray(one).dtype.kind == "f" for one in values)
    return np.mean(values, dtype=np.float64) if is_float else values[-1]
