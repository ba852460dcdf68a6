"""Runs a script on two forked ranks, with a toy model that is whole or sharded."""

import errno
import json
import multiprocessing
import os
import signal
import threading
import traceback
from pathlib import Path

import stepsignal as ss
from faults import PipeGroup
from slow_writes import Gates, ToyCopying


class Group(PipeGroup):
    def exchange(self, message, merge):
        assert threading.current_thread() is threading.main_thread(), "a worker has exchanged"
        return super().exchange(message, merge)


class Model(ToyCopying):
    weight = 0
    #: The weight whose write fails.
    failing = None

    def dump(self):
        return json.dumps(self.weight)

    def write(self, path, text):
        if json.loads(text) == self.failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().write(path, text)

    def load(self, path):
        self.weight = json.loads(self.read(path))

    load_weights = roll_back = load


class Rank(ss.Callback):
    """One rank's script. Its workers begin only when they are awaited, or at ``gates.finish``."""

    def __init__(self, group, model):
        self.group, self.number, self.model = group, group.rank, model
        self.gates, self.heard, self.tracker = Gates(), [], None

    def on_snapshot(self, tracker, path):
        self.heard.append([tracker.step, Path(path).name])

    def train(self, callbacks, last, at=None, **options):
        """The weight is the step, plus 100 on rank 1 of a sharded model. Return any error."""
        options = {"controls": self.model, "group": self.group, "flush_every": 1, **options}
        tracker = self.tracker = ss.Tracker([*callbacks, self], **options)
        try:
            with tracker:
                for _ in tracker.steps(range(last - tracker.step), skip_done=False):
                    offset = 100 * self.number * self.model.is_sharded()
                    self.model.weight = tracker.step + 1 + offset
                    tracker.record(loss=1.0)
                    (at or {}).get(tracker.step, lambda: None)()
        except (OSError, RuntimeError, KeyboardInterrupt) as error:
            return repr(error)


def on_ranks(script, is_sharded=True, model=Model):
    """Call a function with each `Rank` in a process of its own, and return the two results."""
    ends, children = multiprocessing.Pipe(), []
    for rank in range(2):
        children.append(os.fork())
        if not children[-1]:
            try:
                ends[1 - rank].close()
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(50)  # ranks that have parted ways would wait for each other forever
                result = script(Rank(Group(rank, ends[rank]), model(rank, is_sharded)))
                Path(f"result-{rank}").write_text(json.dumps(result))
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
    for end in ends:
        end.close()
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]
    return [json.loads(Path(f"result-{rank}").read_text()) for rank in range(2)]
