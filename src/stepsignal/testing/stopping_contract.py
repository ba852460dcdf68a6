"""The part of the adapter contract that interrupts a run with `defaults`, and starts it again."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, ClassVar, Iterator

import pytest

from stepsignal.actions.snapshot import Snapshot
from stepsignal.core.callback import Callback, when
from stepsignal.core.trigger import Every, Trigger
from stepsignal.presets import defaults
from stepsignal.storage.runfile.meta import read_status
from stepsignal.testing.contract_base import ContractBase, rows_in
from stepsignal.testing.job import Job
from stepsignal.testing.steering_contract import steering
from stepsignal.tracker import Tracker
from stepsignal.triggers.position import At, AtEnd

_NEEDS_SIGNALS = pytest.mark.skipif(os.name != "posix", reason="signals need a POSIX system")


class _Signalled(BaseException):
    """Stands for the death of the process."""


@contextmanager
def ending_by_sigterm() -> Iterator[None]:
    """Expect SIGTERM to end the block.

    A handler is installed, as a script might do, that raises an error instead of letting the
    signal kill the test process.
    """
    errors = [_Signalled()]
    process = multiprocessing.current_process()

    def die_once(number: int, frame: object) -> None:
        if multiprocessing.current_process() is not process:  # a forked worker has inherited this
            sys.exit()
        if errors:
            raise errors.pop()

    before = signal.signal(signal.SIGTERM, die_once)
    try:
        with pytest.raises(_Signalled):
            yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _send_sigterm(*details: object) -> None:
    os.kill(os.getpid(), signal.SIGTERM)


class _AtReport(Trigger):
    def __init__(self, step: int) -> None:
        self._step = step

    def after_row(self, tracker: Tracker, row: dict[str, Any]) -> bool:
        return bool(row["phase"] == "report" and row["step"] == self._step)


class _InFirstSnapshot(Callback):
    """Calls a function when the snapshot of step 0 asks for its state."""

    def __init__(self, function: Callable[[], object]) -> None:
        self.trigger = Every(10**6, at_start=True)
        self._function = function
        self._is_due = False

    def on_trigger(self, tracker: Tracker) -> None:
        self._is_due = True

    def state_dict(self) -> dict[str, Any]:
        is_due, self._is_due = self._is_due, False
        if is_due:
            self._function()
        return {}


class _Calls(Callback):
    """Notes each beginning and end of an epoch, and each time that `AtEnd` fires."""

    def __init__(self) -> None:
        self.trigger = AtEnd()
        self.seen: list[str] = []

    def on_epoch_begin(self, tracker: Tracker) -> None:
        self.seen.append(f"a pass of {tracker.phase}")

    def on_epoch_end(self, tracker: Tracker) -> None:
        self.seen.append(f"the end of a pass of {tracker.phase}")

    def on_trigger(self, tracker: Tracker) -> None:
        self.seen.append("AtEnd")


class StoppingContract(ContractBase):
    #: Whether `train` loads the data in ``job.workers`` processes of ``multiprocessing``.
    has_loader_workers: ClassVar[bool] = False

    def _start(self, job: Job, name: str, attempt: int, *more: Callback, **changes: Any) -> Tracker:
        """Start or resume the run called ``name``, and return its tracker once training ends."""
        folder = job.folder / name
        # Leave out the snapshots of each epoch, which would hide a failure to save on the signal.
        others = [
            callback
            for callback in steering(folder)
            if not (isinstance(callback, Snapshot) and callback.keep)
        ]
        tracker = Tracker([*more, *defaults(folder), *others])
        self.train(tracker, replace(job, folder=folder / str(attempt), **changes))
        return tracker

    def _check_interruption(
        self, job: Job, sender: Callback, idle: Callback, least_saved: int
    ) -> None:
        """Assert that a run which gets SIGTERM and then resumes equals an uninterrupted one.

        ``sender`` sends the signal, and ``idle`` takes its place in the runs that get none. The
        interrupted run must have saved step ``least_saved`` or a later one.
        """
        with ending_by_sigterm():
            self._start(job, "cut", 1, sender)
        saved = max(map(int, os.listdir(job.folder / "cut/snapshots")))
        last = self._start(job, "whole", 1, idle).step
        assert saved >= least_saved
        assert (
            saved == last or read_status(str(job.folder / "cut/run.jsonl")).state == "interrupted"
        )
        # The second attempt fails if it trains a step before the snapshot once more.
        self._start(job, "cut", 2, idle, fail_at=last - saved + 1)
        assert rows_in(job.folder / "cut/run.jsonl") == rows_in(job.folder / "whole/run.jsonl")

    @_NEEDS_SIGNALS
    @pytest.mark.parametrize(
        ("moment", "step"),
        [(At(5), 5), (At(6), 6), (_AtReport(6), 6), (_AtReport(12), 12)],
        ids=["in mid-epoch", "before a validation", "in a validation", "as the run stops"],
    )
    def test_a_signal_changes_nothing(self, tmp_path: Path, moment: Trigger, step: int) -> None:
        self._needs("controls")
        job = Job(tmp_path, epochs=9, validation=(1.0,), momentum=0.125)
        sender = when(moment)(_with_fixed_name(_send_sigterm))
        idle = when(moment)(_with_fixed_name(id))
        self._check_interruption(job, sender, idle, least_saved=step)

    @_NEEDS_SIGNALS
    def test_nor_does_one_during_the_first_snapshot(self, tmp_path: Path) -> None:
        self._needs("controls")
        job = Job(tmp_path, validation=(1.0,), momentum=0.125)
        sender, idle = _InFirstSnapshot(_send_sigterm), _InFirstSnapshot(dict)
        self._check_interruption(job, sender, idle, least_saved=0)

    @_NEEDS_SIGNALS
    def test_nor_does_one_to_the_whole_job_with_loader_workers(self, tmp_path: Path) -> None:
        self._needs("controls")
        if not self.has_loader_workers:
            pytest.skip("this class does not set has_loader_workers")
        others = set(multiprocessing.active_children())

        def signal_all(tracker: Tracker) -> None:
            """Signal the processes one by one, and the workers first, as a scheduler may."""
            children = set(multiprocessing.active_children()) - others
            workers = [child.pid for child in children if child.pid is not None]
            assert workers, "the data is not loaded in worker processes"
            for worker in workers:
                os.kill(worker, signal.SIGTERM)
            time.sleep(0.1)
            _send_sigterm()
            time.sleep(0.7)  # so that the workers have time to die while the step continues

        job = Job(tmp_path, batches=(1.0, 0.5, 1.5) * 4, momentum=0.125, workers=2)
        job = replace(job, validation=(1.0,))
        sender = when(At(2))(_with_fixed_name(signal_all))
        idle = when(At(2))(_with_fixed_name(id))
        self._check_interruption(job, sender, idle, least_saved=2)

    @pytest.mark.parametrize("epochs", [2, 9], ids=["at its last epoch", "stopped early"])
    def test_a_finished_run_that_is_started_again_calls_nothing_twice(
        self, tmp_path: Path, epochs: int, caplog: pytest.LogCaptureFixture
    ) -> None:
        self._needs("controls")
        job, path = Job(tmp_path, epochs, validation=(1.0,)), tmp_path / "run/run.jsonl"
        first, second = _Calls(), _Calls()
        steps = self._start(job, "run", 1, first).step
        rows = path.read_bytes()
        caplog.clear()
        assert self._start(job, "run", 2, second, fail_at=1).step == steps
        assert (first.seen.count("AtEnd"), second.seen) == (1, [])
        assert (path.read_bytes(), read_status(str(path)).state) == (rows, "finished")
        assert "finished" in caplog.text


def _with_fixed_name(function: Callable[[Tracker], object]) -> Callable[[Tracker], object]:
    """Wrap a function in one whose name is always the same.

    A callback's state is saved under its function's name, which must be the same in all runs.
    """

    def strike(tracker: Tracker) -> None:
        function(tracker)

    return strike
