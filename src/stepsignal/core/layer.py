"""All that the core offers to the layers that are built on it.

A layer adds one ability to the `Recorder`, such as resuming, by overriding some hooks of `Layer`.
The core calls the hooks without knowing what any layer does. With no layers it is still complete.
"""

from __future__ import annotations

from enum import Enum
from time import monotonic
from typing import Any, Callable, Sequence

from stepsignal.core.calls import Delivery
from stepsignal.core.progress import Phase
from stepsignal.rows.closed import ClosedWindow
from stepsignal.support.checks import overrides
from stepsignal.support.errors import attempt
from stepsignal.support.part import Part


class Opener(Enum):
    """What has begun a phase."""

    BLOCK = "a `with` block"
    CALL = "a call of `begin`"
    TRAINER = "the adapter of a trainer"


class Layer(Part):
    """The hooks of a layer, in the order in which a run meets them.

    Each hook is called on the layers from the lowest to the highest. A layer writes only its own
    fields, and is given the layers below it when it is made. It never keeps the tracker, `Phases`
    or `Windows`: they keep the layers, and such a cycle would keep the user's model alive.
    """

    def run_opening(self, tracker: Any, phase_name: str, opener: Opener) -> None:
        """The outermost phase is about to begin. The callbacks have not been entered yet."""

    def phase_entered(self, tracker: Any, phase: Phase, opener: Opener) -> None:
        """A phase has become the current one. ``on_begin`` comes next."""

    def phase_reentered(self, tracker: Any, phase: Phase, opener: Opener) -> None:
        """The current phase was begun again inside itself. The callbacks do not hear of that."""

    def training_begun(self, tracker: Any) -> None:
        """The callbacks have had the ``on_begin`` of training."""

    def position_set(self, is_other_epoch: bool) -> None:
        """The step or the epoch has been changed, other than by training."""

    def epoch_beginning(self, phase: Phase) -> None:
        """An epoch is about to begin. If ``phase.in_epoch`` is true, the last one was cut short."""

    def first_step(self, tracker: Any) -> None:
        """Training takes its first step, or ends without one."""

    def before_step_end(self, phase: Phase) -> None:
        """A `record` has taken the slow path, and ``on_step_end`` comes next."""

    def window_was_due(self) -> None:
        """That `record` has closed a window on schedule."""

    def after_step_end(self, tracker: Any, phase: Phase, steps: int) -> None:
        """That `record`, which has counted so many ``steps``, is about to return."""

    def screen_windows(self, tracker: Any, windows: list[ClosedWindow]) -> None:
        """These windows have reached the host. The hook may mark them, or remove some."""

    def mutes_triggers(self) -> bool:
        """Return True to keep the next window from the value triggers."""
        return False

    def screen_firings(self, tracker: Any, fired: dict[int, set[int]]) -> None:
        """``fired`` has the indices of the callbacks that each row fires. The hook may drop any."""

    def arrange_deliveries(self, deliveries: list[Delivery]) -> None:
        """These are about to go to the callbacks. The hook may take firings out, or put some in."""

    def skips_updates(self, tracker: Any) -> bool:
        """Return True if values that are not finite are of updates that a loss scaler skipped."""
        return False

    def epochs_done(self) -> float | None:
        """In an epoch of training, return the epochs done with their fraction, if that is known."""
        return None

    def epoch_counted(self, phase: Phase) -> None:
        """A whole epoch has been counted. ``on_epoch_end`` comes next."""

    def training_closing(self, error: BaseException | None) -> None:
        """Training has begun to end, cleanly or not. Its last flush comes next."""

    def has_completed_epoch(self) -> bool:
        """Return True if training ends in an epoch that is whole, and is still to be counted."""
        return False

    def training_finishing(self, tracker: Any) -> None:
        """Training ends cleanly, and its rows are delivered. ``on_end`` comes next."""

    def mutes_end_triggers(self) -> bool:
        """Return True to keep triggers such as `AtEnd` from firing at this end of training."""
        return False

    def training_succeeded(self, tracker: Any) -> None:
        """Training has ended without an error, or so has one that was begun inside it."""

    def training_ended(self, succeeded: bool) -> None:
        """The callbacks have had the ``on_end`` of training, whether it failed or not."""

    def phase_ending(self, tracker: Any, phase: Phase, error: BaseException | None) -> None:
        """The callbacks have had a phase's ``on_end``, and its last rows."""

    def was_interrupted(self) -> bool:
        """Return True if training was cut off, so that a missing name may not have been due yet."""
        return False

    def check_training(self, tracker: Any) -> None:
        """Training has succeeded. The hook may warn or raise if something never came."""

    def phase_leaving(self, phase: Phase) -> None:
        """The current phase is about to be left. This comes once for each time it was entered."""

    def run_closed(self, errors: list[BaseException], error: BaseException | None) -> None:
        """The callbacks have exited. ``error`` closed the run, and ``errors`` came meanwhile."""


class Peers:
    """The other processes that train the same model. By default there are none."""

    #: Whether training rows must be merged with those of other processes before they are delivered.
    is_together = False

    @property
    def has_sinks(self) -> bool:
        """Whether this is the process that writes the output."""
        return True

    def clock(self) -> float:
        """Return seconds that read the same in every process."""
        return monotonic()

    def merge(self, call: str, windows: list[ClosedWindow]) -> None:
        """Give the windows the other processes' values. All must be in the same ``call``."""


class Protection:
    """Keeps a flush, or the end of a phase, from being cut in two. By default nothing cuts in."""

    def run(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call the function, and let nothing else touch the run until it returns."""
        function(*arguments)

    def wait_for_other_thread(self) -> None:
        """Block while another thread is inside `run`, as when it closes the run for a signal."""


class Layers(Part):
    """The layers of one tracker, as the core sees them."""

    def __init__(self) -> None:
        self.use((), Peers(), Protection())

    def use(self, layers: Sequence[Layer], peers: Peers, protection: Protection) -> None:
        """Build on the core with these layers, which are listed from the lowest to the highest."""
        self.peers, self.protection = peers, protection
        #: By the name of a hook, the methods of the layers that override it.
        self.hooks: dict[str, list[Callable[..., Any]]] = {
            name: [getattr(layer, name) for layer in layers if overrides(layer, Layer, name)]
            for name in vars(Layer)
            if not name.startswith("_")
        }

    def call(self, name: str, *arguments: Any) -> None:
        """Call a hook on every layer. An error skips the remaining layers."""
        for hook in self.hooks[name]:
            hook(*arguments)

    def call_all(self, errors: list[BaseException], name: str, *arguments: Any) -> None:
        """Call a hook on every layer, and collect their errors."""
        for hook in self.hooks[name]:
            attempt(errors, hook, *arguments)

    def ask(self, name: str, *arguments: Any) -> bool:
        """Return whether any layer answers a hook with True."""
        return any(hook(*arguments) for hook in self.hooks[name])
