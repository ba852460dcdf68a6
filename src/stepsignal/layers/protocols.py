"""What the layers ask of built-in callbacks, triggers and controls, besides the public API.

None of it is promised to users. core/protocols.py has what the core asks.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable, ContextManager, Iterable, NamedTuple

from stepsignal.core.calls import Call
from stepsignal.core.dispatch import Dispatcher


class UsesControls:
    """A callback that works on the model. It has four more stages."""

    def on_controls(self, tracker: Any) -> None:
        """An adapter has brought controls to a training phase that was already open."""

    def on_first_step(self, tracker: Any) -> None:
        """Training takes its first step, or ends without one. No controls will come now."""

    def on_late_safe_point(self, tracker: Any) -> None:
        """The loop declares a safe point at a step whose ``record`` was taken for one."""

    def on_training_succeeded(self, tracker: Any) -> None:
        """A training with these controls ends cleanly. Another may follow in the same run."""


def call_controls_users(tracker: Any, stage: str) -> None:
    """Call one of the stages of `UsesControls` on the callbacks that have it."""
    dispatcher = Dispatcher.of(tracker)
    users = [
        one for one in dispatcher.entered if isinstance(dispatcher.callbacks[one], UsesControls)
    ]
    dispatcher.run_calls(stage, [Call(owner, stage) for owner in users], tracker)


class SavesRun:
    """A callback that saves snapshots, which must not be lost to a sink's trouble."""

    #: Whether a score decides what it saves.
    saves_best = False


class Work:
    """Work on snapshots of which the ranks tell each other in their exchanges."""

    #: Whether it is of a sharded model, and rank 0 has yet to hear that all parts are written.
    awaits_parts = False

    def is_busy(self) -> bool:
        """Return whether this process has yet to finish something that it would report."""
        raise NotImplementedError

    def join_parts(self) -> None:
        """On all ranks, wait for this rank's part, and have rank 0 begin to commit."""
        raise NotImplementedError


class Saved(NamedTuple):
    """A snapshot that is whole."""

    path: str
    step: int


class PendingSave(Work):
    """A save whose state has been captured, as layers/saves.py sees it."""

    has_score: bool

    def start(self, in_background: bool) -> None:
        """Begin to write, on a worker or else in this thread."""
        raise NotImplementedError

    def wait(self, gives_up: Callable[[], bool] = lambda: False) -> None:
        """Wait for this process's worker, unless that function returns True first."""
        raise NotImplementedError

    def wait_on_all_ranks(self) -> None:
        """On all ranks, wait until the save is over, and learn from rank 0 how it has gone."""
        raise NotImplementedError

    def conclude(self) -> Saved | None:
        """After that, raise its error, or return the snapshot if it is whole."""
        raise NotImplementedError


class PendingUploads(Work):
    """The saves that are over, except that their snapshots have yet to arrive at their URLs."""

    @property
    def are_awaited(self) -> bool:
        """Whether there are any. This is the same on all ranks."""
        raise NotImplementedError

    @property
    def is_failing(self) -> bool:
        """Whether the store has failed this process's latest try."""
        raise NotImplementedError

    def take_news(self, errors: list[BaseException]) -> list[Saved]:
        """On all ranks, return those that have arrived, and add any lasting error."""
        raise NotImplementedError

    def wait_for_scores(self) -> None:
        """Wait for those that have a score, or have the snapshot that is being taken wait."""
        raise NotImplementedError

    def wait_on_all_ranks(self, is_final: bool, gives_up: Callable[[], bool]) -> str | None:
        """On all ranks, wait until all have arrived. Return the cause if some have not."""
        raise NotImplementedError

    def give_up(self, cause: str) -> Exception | None:
        """Keep the local copies of those that have not arrived, and return an error naming them."""
        raise NotImplementedError


class WorksInBackground:
    """A sink that does its work on another thread."""

    def wait_until_idle(self) -> None:
        """Wait until what was handed over is done, unless it is stuck."""
        raise NotImplementedError


class WaitsForScore:
    """A trigger that compares scores. Validations that never bring its score are an error."""

    name: str

    @property
    def has_had_score(self) -> bool:
        raise NotImplementedError


class FollowsWeights:
    """A trigger whose state is about the weights, so that a rollback must take it back too."""

    def follow_weights(self, state: dict[str, Any] | None) -> None:
        """The model is as it was when this trigger had ``state``, if it had one."""
        raise NotImplementedError


class KnowsWeights:
    """Controls that can tell whether they are of the same model as others."""

    def weight_objects(self) -> Iterable[object]:
        """Return objects that belong to this model alone, and that allow weak references."""
        raise NotImplementedError


class Position(NamedTuple):
    """Where in its run a snapshot was saved."""

    step: int
    epoch: int
    #: How many batches of that epoch were done.
    batch: int
    has_epochs: bool
    #: Whether the script has yet to reach that stage, and so may have other optimizers for now.
    is_in_later_stage: bool


class ExpectsPosition:
    """Controls that need a snapshot's position to place a schedule which the snapshot lacks."""

    def expect_position(self, position: Position) -> None:
        """Note the position of the snapshot that `Resume` loads next."""
        raise NotImplementedError


class Branches:
    """Controls whose snapshots hold something that a branch must not inherit, such as patience."""

    def branch(self, path: str) -> None:
        """Do what `load` does, for a new run that begins from another run's snapshot.

        Best scores, patience and schedules must stay the script's. `set_optimizer_settings` is
        called next, with all of the script's settings.
        """
        raise NotImplementedError


class TrainerState:
    """Something of a trainer's that belongs in a snapshot, whoever's controls save the model.

    An adapter gives these to `Adapter.begin_training`. ``path`` is what the controls are given, and
    the state goes into files beside it.
    """

    def saving(self, path: str) -> ContextManager[Callable[[], object] | None]:
        """Return a context in which the controls save or copy their state.

        It may write small files before or after them. For a large one it gives a function that
        writes from a copy, and which the worker calls later.
        """
        return nullcontext()

    def restore(self, operation: str, path: str) -> None:
        """Follow the controls, which have just run "load", "load_weights" or "roll_back".

        The operation is "branch" if a new run begins from another's snapshot. That is a "load",
        except that the trainer's best scores, patience and schedules must stay the script's.
        """

    def check_decay(self, name: str) -> None:
        """Raise a ``ValueError`` if the trainer would overwrite a change of this setting."""


class ChecksCompleteness:
    """Controls that can notice something which a snapshot needs, and which they were not given."""

    def check_complete(self) -> None:
        """Raise a ``ValueError`` that names it. This may be slow."""
        raise NotImplementedError


# A built-in class says yes to each of the following by a class attribute of the same name, with a
# leading underscore.


def may_be_added_later(callback: object) -> bool:
    """Return whether a loaded state may lack this callback without a warning."""
    return getattr(callback, "_may_be_added_later", False)


def keeps_run_state(callback: object) -> bool:
    """Return whether its state is about one run, as that of every trigger and monitor is."""
    return getattr(callback, "_keeps_run_state", False)


def lets_rollback_wait(action: object) -> bool:
    """Return whether it may act while a rollback waits. Other actions make that happen first."""
    return getattr(action, "_lets_rollback_wait", False)


def rolls_back_training(callback: object) -> bool:
    """Return whether, once a row has fired it, no row steers until the weights are replaced."""
    return getattr(callback, "_rolls_back_training", False)
