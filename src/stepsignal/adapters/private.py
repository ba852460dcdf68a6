"""Finds out whether a framework still has the private names that an adapter relies on.

A private name may go with any release. Each is therefore checked only by what needs it:

- If an action needs it, `refuse_actions` raises before the first step, and only if that action is
  in the list of callbacks. Controls say the same through their ``why_unable``.
- If it only makes the record more complete, `warn_of_lack` says what is left out.
- If nothing can be recorded without it, `require_names` raises. The manual lists those few.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

from stepsignal.actions.action import Action, needs_of
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.progress import Warner
from stepsignal.core.protocols import label_of
from stepsignal.tracker import Tracker


def lack_of(framework: ModuleType, tested: str, what: str) -> str:
    """Return the sentence which says that this release of the framework lacks something."""
    return (
        f"stepsignal relies on {what}, which {framework.__name__} {framework.__version__} lacks; "
        f"it is tested with {tested}"
    )


def lacking(framework: ModuleType, tested: str, owner: Any, *names: str) -> str | None:
    """Return a sentence about the first of the names that ``owner`` lacks, or None."""
    for name in names:
        if not hasattr(owner, name):
            where = getattr(owner, "__name__", type(owner).__name__)
            return lack_of(framework, tested, f"{where}.{name}")
    return None


def require_names(framework: ModuleType, tested: str, owner: Any, *names: str) -> None:
    """Raise a ``RuntimeError`` if ``owner`` lacks one of the names."""
    lack = lacking(framework, tested, owner, *names)
    if lack is not None:
        raise RuntimeError(lack)


def actions_needing(tracker: Tracker, *operations: str) -> list[Action]:
    """Return the tracker's actions that need any of these operations of the controls."""
    callbacks = Dispatcher.of(tracker).callbacks
    actions = [callback for callback in callbacks if isinstance(callback, Action)]
    return [action for action in actions if not set(operations).isdisjoint(needs_of(action))]


def refuse_actions(tracker: Tracker, obstacle: str | None, *operations: str) -> None:
    """Raise a ``ValueError`` if there is an obstacle, and an action needs one of the operations.

    Call it before `Adapter.begin_training`, so that nothing has been written.
    """
    actions = [] if obstacle is None else actions_needing(tracker, *operations)
    if actions:
        raise ValueError(f"{label_of(actions[0])} cannot work: {obstacle}")


def warn_of_lack(tracker: Tracker, lack: str, consequence: str) -> None:
    """Warn once that recording goes on without something, which ``consequence`` names."""
    Warner.of(tracker).warn_once(consequence, f"{consequence}: {lack}")
