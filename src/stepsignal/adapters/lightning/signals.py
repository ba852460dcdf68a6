"""Holds Lightning's signal handlers back until all ranks are between the same two steps.

They save, and call the other ranks, from wherever a signal finds each. Ranks that have all got one
find each other in the job's store. A signal that only some have got travels with the next exchange.
"""

from __future__ import annotations

import signal
import uuid
from contextlib import ExitStack
from functools import partial
from itertools import count
from time import monotonic, sleep
from typing import Any, Callable

from stepsignal.adapters.lightning import internals
from stepsignal.adapters.torch.group import is_distributed
from stepsignal.adapters.torch.internals import default_store
from stepsignal.core.tracker import Tracker

_TRIES, _WAIT_SECONDS, _POLL_SECONDS = 3, 1.0, 0.02


class HeldSignals:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._trainer: Any = None  # while signals are held
        self._meeting: _Meeting | None = None
        #: By a signal's name, in the order of their coming, what it is to do.
        self.waiting: dict[str, Callable[[], object]] = {}
        self._tries: dict[bool, int] = {}  # in a validation, and outside one
        #: Whether all ranks have taken a SIGTERM at one point.
        self.end_together = False

    def intercept(self, undo: ExitStack, trainer: Any) -> None:
        """Before Lightning registers its handlers."""
        internals.wrap_signal_handlers(undo, trainer, self._on_sigterm, self._on_requeue)

    def hold(self, undo: ExitStack, trainer: Any) -> None:
        """Training has begun, on every rank."""
        team, self._meeting, self.end_together = self._tracker.internals.team, None, False
        if trainer.world_size > 1:
            if not (team.is_together and is_distributed()):
                return
            self._meeting = _Meeting(team.broadcast(uuid.uuid4().hex), trainer.world_size)
        self._trainer = trainer
        undo.callback(self._let_go)

    def _let_go(self) -> None:
        """Training is over, so there is nothing left to requeue."""
        trainer, self._trainer = self._trainer, None
        if "SIGTERM" in self.waiting:
            internals.note_sigterm(trainer)
        self.waiting, self._tries, self._tracker.internals.held_signal = {}, {}, None

    def _on_sigterm(self, original: Any, number: int, frame: Any) -> None:
        if self._trainer is None or self._meeting is None:
            original(number, frame)
        elif not (self.end_together or "SIGTERM" in self.waiting):
            self._add(number, self._end)
            if self._trainer.strategy.launcher is not None:
                self._trainer.strategy.launcher.kill(number)  # the ranks that this one has started

    def _on_requeue(self, original: Any, number: int, frame: Any) -> None:
        if self._trainer is None:
            original(number, frame)
        else:
            self._add(number, partial(original, number, None))

    def _add(self, number: int, effect: Callable[[], object]) -> None:
        self.waiting.setdefault(signal.Signals(number).name, effect)
        self._tracker.internals.held_signal = self._first()

    def _first(self) -> str | None:
        """The same on every rank, and a checkpoint before the end."""
        return min(self.waiting, key=lambda name: name == "SIGTERM", default=None)

    def _end(self) -> None:
        self.end_together = True
        internals.note_sigterm(self._trainer)

    def obey(self, place: str, in_validation: bool = False) -> None:
        """Each rank passes ``place``. Unless all have the signal there, they go on for now."""
        name = self._first()
        while name is not None and self._all_have(name, place, in_validation):
            effect, self._tries = self.waiting.pop(name), {}
            name = self._tracker.internals.held_signal = self._first()
            effect()

    def _all_have(self, name: str, place: str, in_validation: bool) -> bool:
        # Ranks may differ in their validation's batches, so there each must be seen to come.
        is_agreed = self._tracker.internals.team.agreed_signal == name and not in_validation
        if self._meeting is None or is_agreed:
            return True
        tries = self._tries[in_validation] = self._tries.get(in_validation, 0) + 1
        return tries <= _TRIES and self._meeting.all_come(f"{name}/{place}")


class _Meeting:
    def __init__(self, token: str, size: int) -> None:
        default_store()  # if it has moved, that shows now, and not when a signal comes
        self._prefix, self._size = f"stepsignal/{token}", size

    def all_come(self, place: str) -> bool:
        """The last to come, or the first to tire of waiting, decides for all."""
        store, keys = default_store(), (f"{self._prefix}/{place}/{number}" for number in count())
        verdict = next(key for key in keys if not store.check([key]))
        is_last = store.add(f"{verdict}/ranks", 1) == self._size
        deadline = monotonic() + _WAIT_SECONDS
        while not (is_last or store.check([verdict])) and monotonic() < deadline:
            sleep(_POLL_SECONDS)
        return bool(store.compare_set(verdict, "", "all" if is_last else "some") == b"all")
