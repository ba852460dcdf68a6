"""What the adapters for trainers have in common."""

from __future__ import annotations

import warnings
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator, Mapping, TypeVar

from stepsignal.core import checks
from stepsignal.core.failures import attempt, raise_first
from stepsignal.core.group import Group
from stepsignal.core.tracker import Tracker
from stepsignal.core.values import RESERVED, Values, flatten, hold_values

_Self = TypeVar("_Self", bound="Adapter")


def record_steps(tracker: Tracker, count: int, last: Mapping[str, Any]) -> None:
    """Record ``count`` steps of which the framework shows only the last one's values."""
    if count == 1:
        tracker.record(last)  # the same, and cheaper
    else:
        tracker.record_loop(count, last=last)


class Adapter:
    """Keeps count of the phases that it has begun, and as a context manager ends them."""

    def __init__(self, tracker: Tracker) -> None:
        checks.instance("tracker", tracker, Tracker)
        self.tracker = tracker
        self._outer_natives: list[Any] = []  # one for each open phase
        self._open_on_entry: list[int] = []
        self._left_out: set[str] = set()
        self._undo = ExitStack()  # closed with the outermost phase

    def __enter__(self: _Self) -> _Self:
        self._open_on_entry.append(len(self._outer_natives))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end_phases(error, keep=self._open_on_entry.pop())

    @property
    def _is_running(self) -> bool:
        return bool(self._outer_natives)

    def _begin_phase(self, phase: str, native: Any, **position: Any) -> None:
        outer, self.tracker.native = self.tracker.native, native
        self.tracker.begin(phase, **position)
        self._outer_natives.append(outer)

    def _begin_training(self, native: Any, **position: Any) -> bool:
        """Return whether `Resume` has put the run at a position that the trainer must follow."""
        self._begin_phase("train", native, **position)
        return self.tracker._position.is_just_resumed

    def _use_group(self, group: Group) -> None:
        """Unless the tracker has been given one."""
        team = self.tracker._team
        if type(team.group) is Group and group.size > 1:
            if self.tracker.phase is not None:
                raise RuntimeError(
                    "this run was opened before the trainer's processes; let the adapter open "
                    "it, or pass Tracker(group=DistributedGroup())"
                )
            team.group = group

    def _set_batch(self, batches: int, before_record: bool = True) -> None:
        """Make ``tracker.batch`` that many, now or with the coming record."""
        self.tracker._lifecycle.training.set_batch(batches - before_record, before_record)

    @contextmanager
    def _one_boundary(self) -> Iterator[None]:
        """Keep snapshots and SIGTERM from coming between calls that a resume would not repeat."""
        boundary = self.tracker._lifecycle.boundary
        boundary.hold()
        yield
        boundary.reach()

    def _end_phase(self, error: BaseException | None = None) -> None:
        outer = self._outer_natives.pop()
        try:
            self.tracker.end(error)
        finally:
            if self._outer_natives:
                self.tracker.native = outer
            else:
                self._undo.close()

    def _end_phases(self, error: BaseException | None, keep: int = 0) -> None:
        errors: list[BaseException] = []
        while len(self._outer_natives) > keep:
            attempt(errors, self._end_phase, error)
        raise_first(errors)

    def _end_stale_phases(self) -> None:
        """Those of an earlier run that failed without telling us."""
        self._end_phases(RuntimeError("the training before this one did not end"))

    def _report_evaluation(self, metrics: Mapping[str, Any]) -> None:
        self.tracker.report(self._recordable(flatten({"eval": metrics})))

    def _recordable(self, logged: Mapping[str, Any]) -> Values:
        """Hold what a framework has logged. What it took and we cannot must not end the run."""
        values = {f"logged/{name}" if name in RESERVED else name: logged[name] for name in logged}
        try:
            hold_values(values)
        except TypeError:
            for name in list(values):
                self._drop_if_unsupported(name, values)
        return values

    def _drop_if_unsupported(self, name: str, values: Values) -> None:
        try:
            hold_values({name: values[name]})
        except TypeError as problem:
            del values[name]
            if name not in self._left_out:
                self._left_out.add(name)
                warnings.warn(f"{problem}. It is left out.", stacklevel=2)
