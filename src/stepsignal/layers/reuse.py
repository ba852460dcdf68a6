"""Keeps what was learned in one experiment, such as a best score, from steering the next.

A sweep or a cross-validation often makes its triggers and monitors once, or even its tracker. So a
trigger or a monitor, here called a *learner*, has a separate state with each tracker. A tracker
that has trained one model and is then given another is refused, since it cannot know whether it
should count on or start afresh.
"""

from __future__ import annotations

import copy
import weakref
from contextlib import suppress
from typing import Any, NamedTuple, Sequence

from stepsignal.core.layer import Layer, Opener
from stepsignal.core.monitor import Monitor
from stepsignal.core.progress import Progress
from stepsignal.core.protocols import FiresByClock, label_of
from stepsignal.layers.protocols import KnowsWeights, SavesRun, keeps_run_state

#: The attribute in which a learner keeps its `_Loan`.
_LOAN = "_stepsignal_loan"


class _Borrower:
    """Stands for a tracker, without keeping it alive."""

    def __init__(self) -> None:
        self.is_open = False
        #: By their ids, this tracker's states of the learners that another tracker has taken.
        self.put_away: dict[int, Any] = {}


class _Loan(NamedTuple):
    #: The tracker whose state the learner now has.
    borrower: _Borrower
    #: The state that the learner was made with, from which each new tracker starts.
    first_state: Any


class Reuse(Layer):
    def __init__(
        self, progress: Progress, callbacks: Sequence[Any], triggers: Sequence[Any]
    ) -> None:
        self._progress = progress
        learning = (one for one in callbacks if isinstance(one, Monitor) or keeps_run_state(one))
        self._learners: list[Any] = [*triggers, *learning]
        self._has_snapshots = any(isinstance(one, SavesRun) for one in callbacks)
        self._borrower = _Borrower()
        #: The weights of the last training that ended cleanly, or None if there was none. The list
        #: is empty if the controls could not tell.
        self._weights: list[weakref.ref[Any]] | None = None

    def borrow_learners(self) -> None:
        """Give the triggers and monitors the state that they have with this tracker."""
        for learner in self._learners:
            loan = vars(learner).get(_LOAN)
            if loan is None:
                loan = _Loan(self._borrower, _state_of(learner))
            elif loan.borrower is not self._borrower and loan.first_state:
                if loan.borrower.is_open:
                    raise ValueError(
                        f"{label_of(learner)} is in use by another open tracker, and would mix the "
                        "values of both; give each tracker its own"
                    )
                loan.borrower.put_away[id(learner)] = _state_of(learner)
                state = self._borrower.put_away.pop(id(learner), loan.first_state)
                learner.load_state_dict(copy.deepcopy(state))
            vars(learner)[_LOAN] = loan._replace(borrower=self._borrower)

    def forget_model(self) -> None:
        self._weights = None

    def check_same_experiment(self, controls: Any, starts_again: bool) -> None:
        """Raise if a trainer brings another model than the one that this tracker has trained.

        Where the controls cannot tell, ``starts_again`` decides: the trainer goes back to step 0.
        """
        self.borrow_learners()
        earlier = self._weights
        if earlier is None:
            return
        now = set(map(id, _weights_of(controls)))
        if earlier and now:
            is_other = now.isdisjoint(id(reference()) for reference in earlier)
        else:
            is_other = starts_again
        if is_other and (self._has_snapshots or any(map(_has_learned, self._learners))):
            raise ValueError(
                "this tracker has already trained another model, whose scores and snapshots would "
                "steer this one; make a new Tracker with its own folder for each experiment. "
                "To go on with the first one, call new.load_state_dict(old.state_dict())"
            )

    # Hooks

    def run_opening(self, tracker: Any, phase_name: str, opener: Opener) -> None:
        self.borrow_learners()
        self._borrower.is_open = True

    def training_succeeded(self, tracker: Any) -> None:
        if tracker.controls is not None and self._progress.steps_of_this_training:
            self._weights = [weakref.ref(weight) for weight in _weights_of(tracker.controls)]

    def training_ended(self, succeeded: bool) -> None:
        if not succeeded:
            self.forget_model()  # a script may well build its model anew to try again

    def run_closed(self, errors: list[BaseException], error: BaseException | None) -> None:
        self._borrower.is_open = False


def _weights_of(controls: Any) -> list[object]:
    return list(controls.weight_objects()) if isinstance(controls, KnowsWeights) else []


def _state_of(learner: Any) -> Any:
    with suppress(Exception):  # a user's class may have no state before training begins
        return copy.deepcopy(learner.state_dict())
    return None


def _has_learned(learner: Any) -> bool:
    """Return whether its state has changed since it was made. Time that has passed is no change."""
    loan = vars(learner).get(_LOAN)
    if loan is None or isinstance(learner, FiresByClock):
        return False
    return repr(_state_of(learner)) != repr(loan.first_state)
