"""Keeps what was learned in one experiment, such as a best score, from steering the next.

A sweep or a cross-validation often makes its triggers and monitors once, or even its tracker.
Triggers and monitors get a state for each tracker. A tracker that has trained one model and is
then given another is refused, since it cannot know whether it should count on or start afresh.
"""

from __future__ import annotations

import copy
import weakref
from contextlib import suppress
from typing import Any, NamedTuple, Sequence

from stepsignal.core.monitor import Monitor
from stepsignal.core.protocols import KeepsRunState, KnowsWeights, SavesRun, Timed, label_of

_LOAN = "_stepsignal_loan"


class _Borrower:
    """Stands for a tracker, without keeping it alive."""

    def __init__(self) -> None:
        self.is_open = False
        #: The states of the triggers and monitors that another tracker has taken, by their ids.
        self.put_away: dict[int, Any] = {}


class _Loan(NamedTuple):
    borrower: _Borrower
    first_state: Any


class Reuse:
    def __init__(self, callbacks: Sequence[Any], triggers: Sequence[Any]) -> None:
        learning = (one for one in callbacks if isinstance(one, (Monitor, KeepsRunState)))
        self._parts: list[Any] = [*triggers, *learning]
        self._has_snapshots = any(isinstance(one, SavesRun) for one in callbacks)
        self._self = _Borrower()
        #: Of the last training that ended cleanly. It is empty if the controls could not tell.
        self._weights: list[weakref.ref[Any]] | None = None

    def take_parts(self) -> None:
        """Give the triggers and monitors the state that they have with this tracker."""
        for part in self._parts:
            loan = vars(part).get(_LOAN)
            if loan is None:
                loan = _Loan(self._self, _state_of(part))
            elif loan.borrower is not self._self and loan.first_state:
                if loan.borrower.is_open:
                    raise ValueError(
                        f"{label_of(part)} is in use by another open tracker, and would mix the "
                        "values of both; give each tracker its own"
                    )
                loan.borrower.put_away[id(part)] = _state_of(part)
                state = self._self.put_away.pop(id(part), loan.first_state)
                part.load_state_dict(copy.deepcopy(state))
            vars(part)[_LOAN] = loan._replace(borrower=self._self)

    def set_open(self, is_open: bool) -> None:
        self._self.is_open = is_open

    def note_trained(self, controls: Any) -> None:
        self._weights = [weakref.ref(one) for one in _weights_of(controls)]

    def forget_model(self) -> None:
        self._weights = None

    def check_same_experiment(self, controls: Any, starts_again: bool) -> None:
        """``starts_again`` says that a trainer is taking the tracker back to step 0."""
        earlier = self._weights
        if earlier is None:
            return
        now = set(map(id, _weights_of(controls)))
        if earlier and now:
            is_other = now.isdisjoint(id(reference()) for reference in earlier)
        else:
            is_other = starts_again
        if is_other and (self._has_snapshots or any(map(_has_learned, self._parts))):
            raise ValueError(
                "this tracker has already trained another model, whose scores and snapshots would "
                "steer this one; make a new Tracker with its own folder for each experiment. "
                "To go on with the first one, call new.load_state_dict(old.state_dict())"
            )


def _weights_of(controls: Any) -> list[object]:
    return list(controls.weight_objects()) if isinstance(controls, KnowsWeights) else []


def _state_of(part: Any) -> Any:
    with suppress(Exception):  # a user's may have no state before training begins
        return copy.deepcopy(part.state_dict())
    return None


def _has_learned(part: Any) -> bool:
    """A clock's state does not count."""
    loan = vars(part).get(_LOAN)
    if loan is None or isinstance(part, Timed):
        return False
    return repr(_state_of(part)) != repr(loan.first_state)
