"""Remembers the objects that a training validates on, so that a later test can be told apart."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Iterable, Sequence

from stepsignal.core.dispatch import Dispatcher
from stepsignal.layers.protocols import KnowsWeights, SavesRun
from stepsignal.layers.validations import Validations
from stepsignal.support.part import LazyPart
from stepsignal.tracker import Tracker


class _ValidationData(LazyPart):
    """References to the validation data.

    The tracker keeps them, and not an adapter, because a test may come through another adapter.
    """

    def __init__(self) -> None:
        self.references: list[Callable[[], Any]] = []


def remember(tracker: Tracker, data: Sequence[Any]) -> None:
    _ValidationData.of(tracker).references = [_reference_to(source) for source in data]


def phase_of_evaluation(tracker: Tracker, data: Sequence[Any]) -> str:
    """Return "test" after a training that had validations on other data, and otherwise "eval"."""
    if not Validations.of(tracker).follows_validated_training:
        return "eval"
    validated = [reference() for reference in _ValidationData.of(tracker).references]
    is_same = bool(data) and list(map(id, data)) == list(map(id, validated))
    return "eval" if is_same else "test"


def has_best_snapshot(tracker: Tracker) -> bool:
    return any(
        isinstance(callback, SavesRun) and callback.saves_best
        for callback in Dispatcher.of(tracker).callbacks
    )


def is_other_model(tracker: Tracker, weights: Iterable[Any]) -> bool:
    """Return whether these weights, scored after training, belong to another model.

    A best snapshot would then credit the trained model with their score. Without such a snapshot it
    does not matter, and the result is False.
    """
    is_after_training = Validations.of(tracker).follows_training
    controls = tracker.controls if is_after_training and has_best_snapshot(tracker) else None
    if not isinstance(controls, KnowsWeights):
        return False
    scored, trained = list(weights), list(controls.weight_objects())
    return bool(scored and trained) and set(map(id, scored)).isdisjoint(map(id, trained))


def _reference_to(source: Any) -> Callable[[], Any]:
    """Return a weak reference to the data if it allows one, and otherwise a strong one.

    The data may be the model itself, as a Lightning module with its own loaders is, and the tracker
    must not keep the model alive.
    """
    try:
        return weakref.ref(source)
    except TypeError:
        return lambda: source
