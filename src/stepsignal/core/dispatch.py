"""Calls the callbacks: by priority, windows in row order, and nobody skipped after an error.

Each stage is a queue of calls. A callback that flushes or reports starts a queue inside its own
call. The outer queue then waits, except that windows are handed over early, to keep their order.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from typing import Any, Callable, Iterable, Sequence

from stepsignal.core.callback import Callback, Sink
from stepsignal.core.failures import ErrorPolicy
from stepsignal.core.listeners import Call, Listeners, Question, find_triggers
from stepsignal.core.protocols import VoidsTraining, label_of
from stepsignal.core.trigger import Every, Trigger
from stepsignal.process.shutdown import StuckSink
from stepsignal.rows.window import Window, row_at
from stepsignal.support.checks import overrides
from stepsignal.support.config import without_addresses
from stepsignal.support.errors import attempt, raise_first

_ROWS, _WAITED, _DUE = "on_window", "at_safe_point", "due"
_LOOP = -1  # the place of what the loop itself has asked for
_FEW_ROWS = 100  # picking one out of a window looks at every name that any row has


class _Queue:
    __slots__ = ("calls", "current", "handed_back", "lasts", "phase", "stage")

    def __init__(
        self, stage: str, calls: Iterable[Call], lasts: bool, phase: str = "train"
    ) -> None:
        self.stage = stage
        self.phase = phase
        self.calls = deque(calls)
        #: The calls that come first, all for the current callback.
        self.handed_back: deque[Call] | None = None
        self.lasts = lasts  # whether a restart would skip the rest of it
        self.current = Call(_LOOP, stage)


class Dispatcher:
    def __init__(self, callbacks: Sequence[Callback], policy: ErrorPolicy) -> None:
        self.callbacks = callbacks
        self.policy = policy
        self._served = find_triggers(callbacks)
        self.triggers = [trigger for trigger, _ in self._served]
        #: Whether some trigger may fire at the end of training.
        self.acts_at_end = any(overrides(one, Trigger, "at_end") for one in self.triggers)
        self.running: list[_Queue] = []
        self.waiting: list[Call] = []
        #: Firings of rows that a signal brought early. They belong to the next window's close.
        self.postponed: list[Call] = []
        self.loaded_due: list[Call] = []
        self.loaded_postponed: list[Call] = []
        self._entered: list[int] = []
        self._find_listeners()

    def enter(self, with_sinks: bool) -> None:
        for place, callback in enumerate(self.callbacks):
            if isinstance(callback, Sink) and not with_sinks:
                continue
            try:
                callback.__enter__()
            except BaseException as error:
                raise_first(self.policy.handle(callback, "__enter__", error))
            else:
                self._entered.append(place)
        self._find_listeners()

    def exit(self, error: BaseException | None) -> None:
        details = (type(error), error, error.__traceback__) if error else (None, None, None)
        errors: list[BaseException] = []
        while self._entered:
            callback = self.callbacks[self._entered.pop()]
            try:
                callback.__exit__(*details)
            except BaseException as failure:
                errors += self.policy.handle(callback, "__exit__", failure)
        self.running, self.waiting, self.postponed = [], [], []
        self._find_listeners()
        raise_first(errors)

    def stage(self, name: str, tracker: Any, ask: tuple[Any, ...] | None = None) -> None:
        """Run one stage. Triggers are asked too, with the arguments ``ask``, if given."""
        errors: list[BaseException] = []
        calls = self._listeners.calls[name]
        questions = self._listeners.questions.get(name)
        fired = questions and ask is not None and self._ask(questions, (tracker, *ask), errors)
        if fired:
            calls = _in_order(calls, [Call(place, "on_trigger") for place in fired])
        if calls:
            lasts = ask is not None and name in ("on_step_end", "on_epoch_end")
            self._run(_Queue(name, calls, lasts, tracker.phase), tracker, errors)
        if errors:
            raise_first(errors)

    def deliver(
        self, tracker: Any, windows: Iterable[tuple[Window, bool]], postpone: bool
    ) -> list[BaseException]:
        """Hand over windows, each with whether the triggers read it, and return the errors."""
        errors: list[BaseException] = []
        calls = [Call(place, _ROWS, one) for place, box in self._inboxes.items() for one in box]
        earlier: list[Call] = []
        is_asked, state = bool(self._listeners.questions[_ROWS]), tracker.internals.state
        if not postpone:
            earlier, self.postponed = self.postponed, []
        for window, steers in windows:
            self._delivered[window.phase] += len(window)
            firings = []
            if steers and is_asked and not state.has_spiked:
                firings = self._firings(tracker, window, errors)
            if firings and any(self._voids(one.place) for one in firings):
                state.note_spike()
            if window.phase != "train":
                calls += earlier
            elif postpone:
                self.postponed += [one for one in firings if not self._is_sinks(one.place)]
                firings = [one for one in firings if self._is_sinks(one.place)]
            else:
                firings = earlier + firings
            earlier = []
            for box in self._inboxes.values():
                box.append(window)
            calls += _in_order([Call(place, _ROWS, window) for place in self._inboxes], firings)
        self._run(_Queue(_ROWS, calls + earlier, lasts=True), tracker, errors)
        return errors

    def fire_at_start(self, tracker: Any) -> None:
        served = (places for one, places in self._served if isinstance(one, Every) and one.at_start)
        places = {place for own in served for place in own}.intersection(self._entered)
        calls = [Call(place, "on_trigger") for place in sorted(places)]
        raise_first(self._run(_Queue("at_start", calls, lasts=False), tracker, []))

    def fire_at_end(self, tracker: Any, only: type = Callback) -> None:
        """Fire the callbacks of one kind as training's end would, while the run stays open."""
        errors: list[BaseException] = []
        wanted = {place for place in self._entered if isinstance(self.callbacks[place], only)}
        questions = [one for one in self._listeners.questions["on_end"] if one.places & wanted]
        places = self._ask(questions, (tracker,), errors) & wanted
        calls = [Call(place, "on_trigger") for place in sorted(places)]
        self._run(_Queue("at_end", calls, lasts=False), tracker, errors)
        attempt(errors, self.run_waiting, tracker)
        raise_first(errors)

    def wait(self, function: Callable[[], object]) -> None:
        """Keep a function for `run_waiting`, in the name of the callback that is running."""
        if all(call.argument != function for call in self.waiting):
            place = self.running[-1].current.place if self.running else _LOOP
            self.waiting.append(Call(place, _WAITED, function))

    def run_waiting(self, tracker: Any) -> None:
        """Also what is asked for meanwhile. A function that asks for itself waits once more."""
        seen = [queue.current.argument for queue in self.running if queue.stage == _WAITED]
        errors: list[BaseException] = []
        while True:
            calls = [call for call in self.waiting if call.argument not in seen]
            if not calls:
                return raise_first(errors)
            self.waiting = [call for call in self.waiting if call.argument in seen]
            seen += [call.argument for call in calls]
            calls.sort(key=lambda one: one.place != _LOOP and -self.callbacks[one.place].priority)
            self._run(_Queue(_WAITED, calls, lasts=False), tracker, errors)

    def catch_up(self, tracker: Any) -> None:
        """Take up what was unfinished when the loaded state was saved."""
        calls = [call for call in self.loaded_due if call.place in self._entered]
        self.postponed += self.loaded_postponed
        self.loaded_due, self.loaded_postponed = [], []
        raise_first(self._run(_Queue(_DUE, calls, lasts=True), tracker, []))

    def unfinished(self) -> list[Call]:
        """The calls that are still to come at this step, and that a restart would not make."""
        queues = (queue for queue in reversed(self.running) if queue.lasts)
        calls = (call for queue in queues for call in (*(queue.handed_back or ()), *queue.calls))
        return [call for call in calls if call.stage != _ROWS] + self.loaded_due

    @property
    def loop_is_in_charge(self) -> bool:
        """False inside a call that a restart would not make again."""
        first = self.running[0] if self.running else None
        return first is None or first.stage.endswith("_begin") or first.phase != "train"

    @property
    def trigger_row(self) -> dict[str, Any] | None:
        current = self.running[-1].current if self.running else None
        return current.argument if current and current.stage == "on_trigger" else None

    def is_in_step_end(self, phase: str) -> bool:
        """False in an evaluation that the stage's callback has begun."""
        queue = self.running[-1] if self.running else None
        if queue is None or queue.phase != phase:
            return False
        return "on_step_end" in (queue.stage, queue.current.stage)

    def running_callback(self) -> Callback | None:
        running = self.running[-1:]  # a copy, because other threads ask too
        place = running[0].current.place if running else _LOOP
        return None if place == _LOOP else self.callbacks[place]

    def sink_call(self) -> object:
        """Return what tells the call of a sink that is under way from any other, or None."""
        running = self.running[-1:]
        is_in_sink = running and isinstance(self.running_callback(), Sink)
        return (running[0], id(running[0].current)) if is_in_sink else None

    def rows_wanted(self, phase: str) -> float:
        """Close the window once it has this many rows."""
        wanted = math.inf
        for size in self._listeners.row_counts:
            wanted = min(wanted, size - self._delivered[phase] % size)
        return wanted

    def _run(self, queue: _Queue, tracker: Any, errors: list[BaseException]) -> list[BaseException]:
        running, calls, depth = self.running, queue.calls, len(self.running)
        try:
            running.append(queue)
            while calls or queue.handed_back:
                place, stage, argument = call = (queue.handed_back or calls).popleft()
                if depth and queue.stage == _ROWS and self._hand_back(call, depth):
                    continue
                queue.current = call
                try:
                    if stage == _WAITED:
                        argument()
                    elif stage != _ROWS:
                        getattr(self.callbacks[place], stage)(tracker)
                    elif self._inboxes.get(place) and self._inboxes[place][0] is argument:
                        self.callbacks[place].on_window(tracker, self._inboxes[place].popleft())
                except StuckSink:
                    errors += self._drop_stuck(place, stage)
                except BaseException as error:
                    errors += self._blame(place, stage, error)
        finally:
            del running[depth:]
        return errors

    def _hand_back(self, call: Call, depth: int) -> bool:
        """A callback that is busy with one window gets its calls for the next when it returns."""
        for outer in self.running[:depth]:
            if outer.stage == _ROWS and outer.current.place == call.place:
                first = outer.handed_back = outer.handed_back or deque()
                while outer.calls and outer.calls[0].place == call.place:
                    first.append(outer.calls.popleft())
                first.append(call)
                return True
        return False

    def _blame(self, place: int, stage: str, error: BaseException) -> list[BaseException]:
        return (
            [error] if place == _LOOP else self.policy.handle(self.callbacks[place], stage, error)
        )

    def _drop_stuck(self, place: int, stage: str) -> list[BaseException]:
        """Leave a sink out for the rest of the run, since each further call would be stuck too."""
        if place in self._entered:
            self._entered.remove(place)
            self._listeners = Listeners(self._entered_by_place(), self._served)
            self._inboxes.pop(place, None)
        return self._blame(place, stage, TimeoutError("the sink was stuck while a signal waited"))

    def _entered_by_place(self) -> dict[int, Callback]:
        return {place: self.callbacks[place] for place in self._entered}

    def _voids(self, place: int) -> bool:
        return isinstance(self.callbacks[place], VoidsTraining)

    def _is_sinks(self, place: int) -> bool:
        return isinstance(self.callbacks[place], Sink)

    def _firings(self, tracker: Any, window: Window, errors: list[BaseException]) -> list[Call]:
        fired: dict[int, set[int]] = defaultdict(set)  # the callbacks' places, by row
        by_row = []
        for question in self._listeners.questions[_ROWS]:
            scanner = self._listeners.scanners.get(id(question.trigger))
            try:
                indices = None if scanner is None else scanner.scan(tracker, window)
            except BaseException as error:
                errors += self.policy.handle(question.trigger, "after_row", error)
                continue
            by_row += [question] if indices is None else []
            for index in indices or ():
                fired[index].update(question.places)
        rows = window.rows() if by_row else []
        for index, row in enumerate(rows):
            fired[index] |= self._ask(by_row, (tracker, row), errors)
        each, last = [], {}
        is_void = False
        for index in sorted(fired):
            places = [place for place in fired[index] if not is_void or self._is_sinks(place)]
            is_void = is_void or any(map(self._voids, places))
            for place in places:
                if place in self._listeners.once_per_window:
                    last[place] = index
                else:
                    each.append((place, index))
        each += last.items()
        wanted = {index for _, index in each}
        if not rows and len(wanted) > _FEW_ROWS:
            rows = window.rows()
        found = {index: rows[index] if rows else row_at(window, index) for index in wanted}
        return [Call(place, "on_trigger", found[index]) for place, index in each]

    def _ask(
        self, questions: list[Question], arguments: tuple[Any, ...], errors: list[BaseException]
    ) -> set[int]:
        """Return the places of the callbacks whose trigger fires."""
        fired: set[int] = set()
        for trigger, name, ask, places in questions:
            try:
                if ask(*arguments):
                    fired.update(places)
            except BaseException as error:
                errors += self.policy.handle(trigger, name, error)
        return fired

    def _find_listeners(self) -> None:
        listeners = self._listeners = Listeners(self._entered_by_place(), self._served)
        self.hears_step_begin = bool(listeners.eager["on_step_begin"])
        #: The step triggers that `record` leaves alone until their step comes.
        self.foreseen = listeners.foreseen
        unforeseen = len(listeners.questions["on_step_end"]) - len(self.foreseen)
        self.hears_step_end = bool(listeners.eager["on_step_end"] or unforeseen)
        self.ticks = listeners.ticks
        self._inboxes: dict[int, deque[Window]] = {
            call.place: deque() for call in listeners.calls[_ROWS]
        }
        self._delivered: Counter[str] = Counter()


def _in_order(calls: list[Call], firings: list[Call]) -> list[Call]:
    """By callback, and for each its stage before its firings."""
    return sorted(calls + firings, key=lambda call: call.place) if firings else calls


def identity_of(callback: Callback) -> str:
    """Return a name that is the same after a restart, unless the callback's trigger has changed."""
    trigger = callback.trigger if isinstance(callback.trigger, (Trigger, tuple)) else ""
    return f"{label_of(callback)}({without_addresses(str(trigger))})"
