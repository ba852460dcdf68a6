"""What each of two ranks runs for the group contract, whatever the transport."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import stepsignal as ss
from helpers import DictControls


class Worker:
    def __init__(self, make_group):
        self.make_group, self.rank = make_group, make_group().rank

    def tracker(self, *callbacks, **options):
        return ss.Tracker(callbacks, group=self.make_group(), **{"flush_every": 4, **options})

    def rows(self):
        history, rank = ss.JsonLines("rows.jsonl"), self.rank
        rules = {"tokens": "sum", "overflow": "max", "loss": ss.Weighted("tokens")}
        with self.tracker(history, ss.Total("tokens"), reduce=rules) as tracker:
            for step in tracker.steps(range(6)):
                tokens = (10, 90)[rank]
                tracker.record(loss=step + rank, tokens=tokens, overflow=rank == 1, plain=rank / 2)
            tracker.report({"score": 0.25, "note": "x" * 200_000} if rank == 1 else {})
        return [tracker.latest[name] for name in ("loss", "tokens/total", "score")]

    def stop(self):
        with self.tracker() as tracker:
            for _ in tracker.steps():
                tracker.record()
                if (self.rank, tracker.step) == (1, 6):
                    tracker.request_stop("rank 1 is done")
        return tracker.step, tracker.stop_reason

    def own_path(self):
        with ss.Tracker([ss.JsonLines("own.{rank}.jsonl")]) as tracker:
            tracker.record(rank=self.rank)

    def error_of(self, steps=3, fails=False, **options):
        try:
            with self.tracker(**options) as tracker:
                for _ in range(steps):
                    tracker.record(loss=1 / (not fails or tracker.step < 5))
        except (RuntimeError, ZeroDivisionError) as error:
            return str(error)

    def noisy(self, name, signalled=(), step_seconds=0, path=None, start_from=None, **options):
        """Each rank draws its own noise, so the rows show whether both went on from their state."""
        np.random.seed(self.rank)
        controls, path = DictControls(weight=0), path or f"{name}/last"
        callbacks = (
            ss.JsonLines(f"{name}/run.jsonl"),
            ss.Resume(path, start_from=start_from),
            ss.Snapshot(path, ss.AtEnd()),
        )
        options = {"total_steps": 20, **options}
        with self.tracker(*callbacks, controls=controls, **options) as tracker:
            first = tracker.step
            for _ in tracker.steps():
                controls.state["weight"] += 1
                time.sleep(step_seconds)
                tracker.record(loss=np.random.rand(), weight=controls.state["weight"])
                if tracker.step == 5 + self.rank and self.rank in signalled:
                    os.kill(os.getpid(), signal.SIGTERM)
        return first

    def with_config(self, seed):
        """A config with ``local_rank`` differs between the ranks by design."""
        config, controls = {"local_rank": self.rank, "seed": seed}, DictControls(weight=0)
        try:
            with self.tracker(*ss.defaults("config"), controls=controls, config=config) as tracker:
                tracker.record(loss=1.0)
        except ValueError as error:
            return str(error).splitlines()[1].strip()
        return tracker.step

    def plain(self):
        return {
            "rows": self.rows(),
            "stop": self.stop(),
            "config": [self.with_config(seed) for seed in (1, 1 + self.rank, 2 - self.rank)],
            "own_path": self.own_path(),
            "uneven": self.error_of(steps=2 + self.rank),
            "rules": self.error_of(reduce={"loss": ("max", "min")[self.rank]}),
            "failure": self.error_of(steps=8, fails=self.rank == 1),
            "failure of 0": self.error_of(steps=8, fails=self.rank == 0),
            "resumed": [self.noisy(name) for name in ("whole", "one", "all")],
            "branched": [
                self.noisy("trunk", total_steps=7),
                self.noisy("branch", start_from="trunk/last"),
            ],
        }

    def signal_to_one(self):
        """At this pace the default window would take 20 seconds."""
        return self.noisy("one", [1], step_seconds=0.2, flush_every=None)

    def signal_to_all(self):
        return self.noisy("all", signalled=[0, 1])

    def death(self):
        with self.tracker(ss.JsonLines("death.jsonl")) as tracker:
            for _ in tracker.steps(range(100)):
                tracker.record(loss=float(self.rank))
                if (self.rank, tracker.step) == (1, 6):
                    time.sleep(0.5)  # for rank 0 to write the first window
                    os.kill(os.getpid(), signal.SIGKILL)

    def run(self):
        outcome = getattr(self, sys.argv[1])()
        Path(f"{sys.argv[1]}.{self.rank}.json").write_text(json.dumps(outcome))
