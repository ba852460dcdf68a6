"""Makes the layers of a tracker, from the lowest to the highest.

Each is given only parts that were made before it, and the core calls their hooks in this order.
"""

from __future__ import annotations

from typing import Any, TypeVar

from stepsignal.controls import Controls
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layer, Layers
from stepsignal.core.progress import Progress
from stepsignal.core.trigger import Trigger
from stepsignal.core.windows import Windows
from stepsignal.layers.attached import Attached
from stepsignal.layers.callback_states import CallbackStates
from stepsignal.layers.config import Config
from stepsignal.layers.data import DataPosition
from stepsignal.layers.drivers import Drivers
from stepsignal.layers.emergency import EmergencySaves
from stepsignal.layers.epochs import EpochPlan
from stepsignal.layers.forced import ForcedEnd
from stepsignal.layers.health import WeightCheck
from stepsignal.layers.identity import RunIdentity
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.loops import Loops
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.passes import PassOpener
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.repeats import Repeats
from stepsignal.layers.rest import Rest
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.reuse import Reuse
from stepsignal.layers.safe_points import SafePoints
from stepsignal.layers.saved import SavedState
from stepsignal.layers.saves import Saves
from stepsignal.layers.scores import Scores
from stepsignal.layers.signals import Signals
from stepsignal.layers.stages import Stages
from stepsignal.layers.startup import Startup
from stepsignal.layers.stopping import StopRequests
from stepsignal.layers.unfinished import UnfinishedCalls
from stepsignal.layers.validations import Validations
from stepsignal.layers.waiting import WaitingWork
from stepsignal.layers.weights import WeightHistory
from stepsignal.process.guard import Guard
from stepsignal.replay.replay import Replay
from stepsignal.support.checks import overrides
from stepsignal.support.part import Part

_Part = TypeVar("_Part", bound=Part)


def add_layers(
    tracker: Any, controls: Controls | None, handle_signals: Any, grace_seconds: float | None
) -> None:
    progress, dispatcher = Progress.of(tracker), Dispatcher.of(tracker)
    schedule, stopwatch = Windows.of(tracker).schedule, Windows.of(tracker).stopwatch
    layers: list[Layer] = []

    def add(part: _Part) -> _Part:
        if isinstance(part, Layer):
            layers.append(part)
        return part.add_to(tracker)

    # What the run is, and what it has been given.
    add(Reuse(progress, dispatcher.callbacks, dispatcher.triggers))
    add(Attached(controls))
    add(Config())
    identity = add(RunIdentity())

    # Where it stands. These layers only remember, and call no callback.
    resumes = add(Resumes(progress))
    interruptions = add(Interruptions(progress, resumes))
    add(Stages(progress, interruptions))
    validations = add(Validations(progress))
    drivers = add(Drivers(progress, resumes))
    data = add(DataPosition(progress, drivers))
    epochs = add(EpochPlan(progress, resumes, interruptions, drivers, data.cursor))
    repeats = add(Repeats(progress, resumes, drivers, epochs))
    add(WeightHistory())
    add(WeightCheck(interruptions))
    outcome = add(RunOutcome(progress, interruptions, data.cursor, epochs))
    add(Scores(progress, dispatcher.triggers, validations, outcome))

    # Signals, other ranks, and the work that waits for a safe point.
    acts_at_end = any(overrides(trigger, Trigger, "at_end") for trigger in dispatcher.triggers)
    signals = add(Signals(Guard(handle_signals, grace_seconds, acts_at_end), dispatcher.policy))
    rest = add(Rest(dispatcher, interruptions))
    unfinished = add(UnfinishedCalls(dispatcher, interruptions, rest))
    waiting = add(WaitingWork(dispatcher, signals))
    ranks = add(Ranks(progress, schedule, identity, signals, waiting))
    add(StopRequests(dispatcher, outcome, ranks))
    saves = add(Saves(progress, dispatcher, schedule, interruptions, signals, waiting, ranks))
    emergency = add(
        EmergencySaves(
            progress,
            dispatcher,
            resumes,
            interruptions,
            drivers,
            data,
            signals,
            waiting,
            ranks,
            saves,
        )
    )
    safe_points = add(
        SafePoints(
            progress,
            dispatcher,
            schedule,
            stopwatch,
            interruptions,
            drivers,
            data.cursor,
            repeats,
            waiting,
            emergency,
        )
    )

    # Driving the loop.
    passes = PassOpener(progress, resumes, data, epochs, ranks, add(Replay()))
    add(Startup(dispatcher, resumes, data, unfinished, waiting, passes))
    add(
        Loops(
            progress,
            stopwatch,
            resumes,
            drivers,
            data,
            epochs,
            repeats,
            signals,
            ranks,
            emergency,
            safe_points,
            passes,
        )
    )

    # Saving all of that, and closing it from outside.
    add(CallbackStates(dispatcher))
    add(SavedState())
    add(ForcedEnd(progress, dispatcher, interruptions, signals, ranks, saves))
    Layers.of(tracker).use(layers, peers=ranks, protection=signals)
