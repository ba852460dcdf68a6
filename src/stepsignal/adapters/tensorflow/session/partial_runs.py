"""Handles runs that train without moving the step.

These are micro-batches, skipped updates, first passes as in SAM, and other optimizers' updates.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from stepsignal.adapters.base import coming_step
from stepsignal.adapters.tensorflow.session.plan import Plan, Planner
from stepsignal.adapters.tensorflow.session.reads import GATE
from stepsignal.core.progress import Warner
from stepsignal.rows.rules import combine, why_uncombinable
from stepsignal.tracker import Tracker


class PartialRuns:
    """The runs since the last step that have trained without moving the step.

    They wait for the step's own run, because only that run shows which values the gates have when
    the step moves.
    """

    def __init__(self, tracker: Tracker, planner: Planner) -> None:
        self._tracker = tracker
        self._planner = planner
        self.clear()

    def clear(self) -> None:
        self.waiting: list[tuple[Plan, dict[Any, Any]]] = []
        self._latest: dict[int, dict[Any, Any]] = {}  # each plan's latest values, by the plan's id

    def add(self, plan: Plan, values: dict[Any, Any]) -> None:
        earlier = self._latest.get(id(plan), {})
        for key in [key for key in earlier if key != "loss" and np.ndim(earlier[key])]:
            del earlier[key]  # only the last array is recorded, and there may be many runs
        self._latest[id(plan)] = values
        self.waiting.append((plan, values))

    def merge_into(self, plan: Plan, values: dict[Any, Any]) -> None:
        """Merge the waiting runs into the step's ``values`` and loss, and remove the gates."""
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
                micro_batches.clear()  # their gradients were discarded with that update
            elif not run[0].trains_others:
                micro_batches.append(run[1])
        self._take_from_others(others, plan, values)
        losses = [batch["loss"] for batch in micro_batches if "loss" in batch]
        unperturbed = [fetched["loss"] for _, fetched in first_passes if "loss" in fetched]
        if unperturbed:  # as in SAM, where every later loss is that of perturbed weights
            losses = unperturbed
            values.pop("loss", None)
        if losses and "loss" in values:
            losses.append(values.pop("loss"))
        for loss in losses:
            coming_step(self._tracker).add_fallback_loss(loss)

    def _was_skipped(self, values: dict[Any, Any], when_stepping: dict[Any, Any]) -> bool:
        """Return whether a run of the train op was a skipped update, and not a micro-batch.

        It was skipped if the gates that count say that its update was due. Where there are no such
        gates, it was skipped if a check on values refused it.
        """
        # For the gates that count, then those that check values: is each as in the step's run?
        same: tuple[list[bool], list[bool]] = ([], [])
        for key, value in when_stepping.items():
            if key in values:
                gate = self._planner.ops.gates[key[1]]
                same[gate.checks_values].append(np.array_equal(values[key], value))
        counts, checks = same
        return all(counts) if counts else not all(checks)

    def _take_from_others(
        self, runs: list[tuple[Plan, dict[Any, Any]]], plan: Plan, values: dict[Any, Any]
    ) -> None:
        """Give the step the values that belong to the runs of other optimizers.

        A tensor belongs to the update that leaves the fewest of its ops to compute.
        """
        is_any_seen, distance = False, self._planner.distance
        for name in self._planner.sources if runs else ():
            found = [
                (distance(other, name), fetched[name]) for other, fetched in runs if name in fetched
            ]
            if not found or not self._planner.is_computed(name):
                continue
            least = min(gap for gap, _ in found)
            steps_distance = distance(plan, name) if name in values else least + 1
            is_any_seen |= least <= steps_distance
            if least < steps_distance:
                nearest_values = [value for gap, value in found if gap == least]
                rule = self._tracker.rule_for(name)
                has_rule = isinstance(rule, str) and not why_uncombinable(nearest_values[0], 1)
                values[name] = (
                    combine(str(rule), nearest_values)
                    if has_rule
                    else _mean_or_last(nearest_values)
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
    is_float = all(
        np.shape(value) == () and np.asarray(value).dtype.kind == "f" for value in values
    )
    return np.mean(values, dtype=np.float64) if is_float else values[-1]
