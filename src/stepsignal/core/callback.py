"""The class that users subclass, and the decorator that makes a callback from a function."""

from __future__ import annotations

from types import TracebackType
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from stepsignal.core.protocols import Labelled, label_of
from stepsignal.core.trigger import TriggerLike, as_trigger
from stepsignal.rows.window import Window
from stepsignal.support import checks
from stepsignal.support.spelling import warn_of_misspelt_stages

if TYPE_CHECKING:
    from stepsignal.tracker import Tracker

_Self = TypeVar("_Self", bound="Callback")


class Callback:
    """A context manager with optional stages, which fire in every phase.

    The stages are the methods whose names begin with ``on_``. One that you leave out costs nothing.
    Callbacks with a higher ``priority`` run first. If you set ``trigger``, `on_trigger` is called
    whenever it fires.

    A stage may call ``tracker.flush``, ``tracker.report`` and ``tracker.run("eval")``. The loop may
    still have work to do on the current step, so save a model through ``tracker.at_safe_point``.
    """

    #: Higher runs first; ties keep list order.
    priority: float = 0
    #: Set this to have `on_trigger` called.
    trigger: TriggerLike | None = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Called when the outermost run is over. The return value is ignored."""

    def on_begin(self, tracker: Tracker) -> None:
        """Called when ``tracker.phase`` begins."""

    def on_epoch_begin(self, tracker: Tracker) -> None:
        """Called when a training epoch or an evaluation pass begins."""

    def on_step_begin(self, tracker: Tracker) -> None:
        """Called when a step, or outside training a batch, is about to run."""

    def on_step_end(self, tracker: Tracker) -> None:
        """Called after ``record`` or ``record_loop``. The values come later, in a window."""

    def on_window(self, tracker: Tracker, window: Window) -> None:
        """Called with rows that have reached the host."""

    def on_trigger(self, tracker: Tracker) -> None:
        """Called when ``self.trigger`` has fired."""

    def on_epoch_end(self, tracker: Tracker) -> None:
        """Called when an epoch is complete, and its windows and reports are delivered."""

    def on_end(self, tracker: Tracker) -> None:
        """Called when ``tracker.phase`` ends, for whatever reason."""

    def on_snapshot(self, tracker: Tracker, path: str) -> None:
        """Called once a snapshot is whole in the folder ``path``, which may be some steps later.

        It is called on every rank, and may come after `on_end`. If the process is killed first, a
        resume does not make up for the call.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs, as dicts, lists, numbers and strings."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""


class Sink(Callback):
    """A callback that only observes, so ``on_sink_error="warn"`` may continue without it."""


class _When(Callback, Labelled):
    def __init__(
        self,
        function: Callable[[Tracker], object],
        trigger: TriggerLike,
        priority: float,
        flush: bool,
    ) -> None:
        checks.function("what `when` decorates", function)
        self.function = function
        self.trigger = trigger
        self.priority = priority
        self._flush = flush

    def on_trigger(self, tracker: Tracker) -> None:
        if self._flush:
            tracker.flush()
        self.function(tracker)

    def state_label(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


def when(
    trigger: TriggerLike, *, priority: float = 0, flush: bool = False
) -> Callable[[Callable[[Tracker], object]], Callback]:
    """Make a callback that calls ``function(tracker)`` each time ``trigger`` fires.

    With ``flush=True`` it waits for the device first, so ``tracker.latest`` is current.
    """
    checked = as_trigger(trigger)
    return lambda function: _When(function, checked, priority, flush)


def checked_callbacks(callbacks: Any) -> list[Callback]:
    """Check the user's callbacks, and return them in the order in which they run."""
    if isinstance(callbacks, type) or not hasattr(callbacks, "__iter__"):
        raise TypeError(f"callbacks must be a list, got {callbacks!r}; put it in brackets")
    found: dict[int, Callback] = {}
    for callback in callbacks:
        if isinstance(callback, type):
            name = callback.__name__
            raise TypeError(f"got the class {name} as a callback; pass an instance: {name}(...)")
        if not isinstance(callback, Callback):
            raise TypeError(
                f"{callback!r} is not a callback; subclass stepsignal.Callback, "
                "or decorate a function with stepsignal.when(trigger)"
            )
        if id(callback) in found:
            raise ValueError(f"the same {label_of(callback)} is in the list twice; remove one")
        checks.finite_number(f"the priority of {label_of(callback)}", callback.priority)
        warn_of_misspelt_stages(callback, Callback)
        found[id(callback)] = callback
    return sorted(found.values(), key=lambda callback: -callback.priority)
