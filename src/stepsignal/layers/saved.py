"""Gathers the tracker's state from the layers, and hands a loaded one back to them.

This is tracker state version 1, which docs/formats.md describes key by key.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layer, Opener
from stepsignal.core.phases import Phases
from stepsignal.core.progress import Progress
from stepsignal.core.windows import Windows
from stepsignal.layers.callback_states import CallbackStates
from stepsignal.layers.config import Config
from stepsignal.layers.data import DataPosition, PassShape, SavedPosition
from stepsignal.layers.drivers import Drivers
from stepsignal.layers.epochs import EpochPlan
from stepsignal.layers.identity import RunIdentity
from stepsignal.layers.protocols import Position
from stepsignal.layers.repeats import Repeats
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.reuse import Reuse
from stepsignal.layers.saves import Saves
from stepsignal.layers.stages import Stages
from stepsignal.layers.unfinished import UnfinishedCalls
from stepsignal.layers.validations import Validations
from stepsignal.support import checks
from stepsignal.support.json_safe import decode, encode, update_in_place

VERSION = 1
_COUNTERS = ("step", "epoch", "batch")


class SavedState(Layer):
    """It touches nearly every other layer, so it finds them in the tracker."""

    def __init__(self) -> None:
        #: The keys that ``tracker.state`` had when a run began. If one is missing later, the run
        #: has dropped it, and a resume must drop it too, although the script sets it again.
        self._first_keys: set[str] = set()

    def save(self, tracker: Any) -> dict[str, Any]:
        Reuse.of(tracker).borrow_learners()
        Windows.of(tracker).flush(tracker)
        # A state that has a best score must not be stored before the snapshot with that score is.
        Saves.of(tracker).wait_for_worker(only_for_score=True)
        data = DataPosition.of(tracker).save(is_for_score=tracker.trigger_row is not None)
        optional = {
            "run_id": tracker.run_id,
            "inherits": RunIdentity.of(tracker).inherits,
            "pass_size": data.shape.size,
            "ranks": data.shape.ranks,
            "earlier_passes": data.earlier_passes,
            "bare_passes": data.bare_passes,
            "epochs_done": DataPosition.of(tracker).trainers_epochs_done(),
            "stages": dict(Stages.of(tracker).notes),
            "declares_safe_points": Drivers.of(tracker).expects_safe_point_calls,
            "validated_in": Validations.of(tracker).save(),
            "state": encode(tracker.state, "tracker.state"),
            "dropped": sorted(self._first_keys - tracker.state.keys(), key=str),
            "config": Config.of(tracker).save(),
        }
        saved = {
            "version": VERSION,
            "step": tracker.step,
            "epoch": tracker.epoch,
            "batch": data.items,
            **{name: value for name, value in optional.items() if value},
            **CallbackStates.of(tracker).save(),
        }
        midway = _save_midway(tracker)
        return {**saved, "midway": midway} if any(midway.values()) else saved

    def load(self, tracker: Any, saved: Mapping[str, Any]) -> None:
        _check(saved)
        midway = saved.get("midway", {})
        added = decode(midway.get("added", {}))
        Reuse.of(tracker).borrow_learners()
        Reuse.of(tracker).forget_model()
        Phases.of(tracker).move(tracker, int(saved["step"]), int(saved["epoch"]))

        RunIdentity.of(tracker).load(saved.get("run_id"), bool(saved.get("inherits")))
        Resumes.of(tracker).note_load()
        Stages.of(tracker).load(saved.get("stages"))
        Drivers.of(tracker).load(bool(saved.get("declares_safe_points")))
        DataPosition.of(tracker).load(_position_in(saved))
        EpochPlan.of(tracker).load(midway.get("in_epoch", False))
        Repeats.of(tracker).load(midway.get("repeats", []))
        Validations.of(tracker).load(saved.get("validated_in"))
        # The values that were added to the coming step are rank 0's alone.
        Progress.of(tracker).training.added.load({} if added and tracker.group.rank else added)

        for key in saved.get("dropped", ()):
            self._first_keys.add(key)
            tracker.state.pop(key, None)
        update_in_place(tracker.state, decode(saved.get("state", {})))
        Config.of(tracker).load(saved.get("config", {}))

        callbacks, unfinished = CallbackStates.of(tracker), UnfinishedCalls.of(tracker)
        callbacks.load(saved)
        unfinished.load(
            due=callbacks.load_calls(midway.get("due", ())),
            postponed=callbacks.load_calls(midway.get("postponed", ())),
        )
        if tracker.phase == "train" and not Dispatcher.of(tracker).running:
            unfinished.catch_up(tracker)

    # Hooks

    def run_opening(self, tracker: Any, phase_name: str, opener: Opener) -> None:
        self._first_keys.update(tracker.state)


def position_of(saved: Mapping[str, Any], is_in_later_stage: bool) -> Position:
    _check(saved)
    has_epochs = bool(saved["epoch"] or saved.get("midway", {}).get("in_epoch"))
    return Position(saved["step"], saved["epoch"], saved["batch"], has_epochs, is_in_later_stage)


def epochs_done_in(saved: Mapping[str, Any]) -> float | None:
    """Return a state's epochs with their fraction, or None if an epoch's length is not known."""
    if "epochs_done" in saved:
        return float(saved["epochs_done"])
    data = _position_in(saved)
    if data.earlier_passes or not data.items:  # an epoch is measured by its first pass
        return float(saved["epoch"] + bool(data.earlier_passes))
    return saved["epoch"] + min(data.items / data.shape.size, 1) if data.shape.size else None


def state_for_branch(tracker: Any, parent: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state with which a new run begins from another run's state.

    It has that run's position and stages, ``tracker.state`` and monitors. All else is as it is now.
    """
    _check(parent)
    not_inherited = ("inherits", "config", "midway")
    return {
        **{name: value for name, value in parent.items() if name not in not_inherited},
        **CallbackStates.of(tracker).for_branch(parent),
        "run_id": tracker.run_id,
        "midway": {"in_epoch": parent.get("midway", {}).get("in_epoch", False)},
    }


def _save_midway(tracker: Any) -> dict[str, Any]:
    """Return what is unfinished at this moment. At the end of an epoch, all of it is empty."""
    callbacks, unfinished = CallbackStates.of(tracker), UnfinishedCalls.of(tracker)
    midway = {
        "in_epoch": EpochPlan.of(tracker).body_is_unfinished,
        "repeats": Repeats.of(tracker).save(),
        "due": callbacks.save_calls(unfinished.due()),
        "postponed": callbacks.save_calls(unfinished.postponed),
    }
    training = Progress.of(tracker).training
    # A step that has begun is trained again from its start, and adds its values again.
    added = {} if training.is_in_step else training.added.save()
    return {**midway, "added": encode(added, "the step in progress")} if added else midway


def _position_in(saved: Mapping[str, Any]) -> SavedPosition:
    return SavedPosition(
        int(saved["batch"]),
        PassShape(saved.get("pass_size"), saved.get("ranks")),
        saved.get("earlier_passes") or 0,
        saved.get("bare_passes") or 0,
    )


def _check(saved: Any) -> None:
    """Raise unless this is a tracker's state that this release can read."""
    expected = ("version", *_COUNTERS, "callbacks", "triggers")
    if isinstance(saved, Mapping) and saved.get("version", VERSION) != VERSION:
        raise ValueError(
            f"this state has version {saved['version']!r}, and this stepsignal reads "
            f"version {VERSION}; upgrade stepsignal"
        )
    if not isinstance(saved, Mapping) or any(key not in saved for key in expected):
        got = f"the keys {list(saved)}" if isinstance(saved, Mapping) else type(saved).__name__
        raise ValueError(f"expected what Tracker.state_dict() returns, got {got}")
    for name in _COUNTERS:
        checks.whole_number(f"the saved {name}", saved[name], 0)
