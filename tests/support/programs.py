"""Ordinary training scripts on a toy model, in which any skipped or repeated work shows.

Each has `ss.defaults`, and no option that is there for safety's sake.
"""

import json
import random
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import stepsignal as ss
from slow_writes import ToyCopying, ToyWriting
from stepsignal.storage.runfile.reader import iter_rows
from stores import ToyStore

SCORES = (5, 3, 4, 2, 6, 7, 1, 8, 9, 9)


@dataclass(frozen=True)
class Program:
    loop: str = "epochs"
    batches: int = 3
    epochs: int = 3
    total_steps: int = 0  # 0 leaves it to the data
    updates: int = 1  # in a pass of the loop's body
    micro_batches: int = 1
    flush_every: int = 0  # 0 leaves it to the tracker
    overlap: bool = False
    is_stream: bool = False  # the data is a generator, which has no length
    schedules: bool = True  # steps a scheduler after each record, and after each pass
    validations: tuple = ()  # any of PLACES
    validate_every: int = 2
    decays: tuple = ("stalled",)
    stops: tuple = ()
    saves: tuple = ()  # when to save besides the start and the end
    save_every: int = 2
    background: bool = False
    spike_at: int = 0  # the step that is rolled back, if any
    ranks: int = 1
    is_sharded: bool = False
    copies: bool = True  # the controls can copy their state, and so need not write it in the loop
    is_at_url: bool = False  # its folder is then a bucket of the toy store
    write_steps: int = 2  # how many steps a write in the background takes, unless it is awaited

    @property
    def last_step(self):
        return self.total_steps or self.batches * self.epochs


PLACES = ("before the step", "body", "callback", "epoch's body", "epoch's callback", "end")


class Model(ToyWriting):
    """It shuffles and drops out with a generator of its own, as a framework does."""

    def __init__(self, program, rank):
        super().__init__(rank, program.is_sharded)
        self.state = {"weight": 0.3, "velocity": 0.0, "lr": 1.0, "schedule": 0}
        self.gradient, self.random = 0.0, random.Random(0)
        self.at_pass = self.loaded = None

    def backward(self, x):
        self.gradient += x + self.random.random()

    def update(self):
        state, gradient, self.gradient = self.state, self.gradient, 0.0
        state["velocity"] = 0.5 * state["velocity"] + gradient
        state["weight"] = (state["weight"] + state["lr"] * state["velocity"]) % 1
        return state["weight"]

    def schedule(self):
        self.state["schedule"] += 1
        self.state["lr"] *= 0.99

    def shuffled(self, size):
        yield from self.random.sample(range(size), size)

    def scale(self, name, factor):
        self.state[name] *= factor

    def roll_back(self, path):
        saved = json.loads(self.read(path))[0]
        self.state.update(weight=saved["weight"], velocity=saved["velocity"])

    def rank_state(self):
        return json.dumps([self.random.getstate(), self.at_pass]).encode()

    def load_rank_state(self, state):
        self.loaded, self.at_pass = json.loads(state)
        self.after_skipping()

    def dump(self):
        return json.dumps([self.state, self.random.getstate(), self.at_pass])

    def load(self, path):
        self.state, self.loaded, self.at_pass = json.loads(self.read(path))
        self.after_skipping()

    def before_pass(self, skipping):
        if skipping:
            self._set_random(self.at_pass)
        self.at_pass = self.random.getstate()

    def after_skipping(self):
        self._set_random(self.loaded)

    def _set_random(self, state):
        self.random.setstate((state[0], tuple(state[1]), state[2]))


class CopyingModel(ToyCopying, Model):
    pass


class Loader:
    def __init__(self, model, size):
        self.model, self.size = model, size

    def __len__(self):
        return self.size

    def __iter__(self):
        return self.model.shuffled(self.size)


class Script:
    def __init__(self, program, folder, *more_callbacks, group=None):
        model = (CopyingModel if program.copies else Model)(program, group.rank if group else 0)
        if program.is_at_url:
            ToyStore.root, folder = folder.parent, Path(f"toy://{folder.name}")
        self.program, self.folder, self.model = program, folder, model
        self.tracker = ss.Tracker(
            [*self.callbacks(), *more_callbacks],
            controls=self.model,
            total_steps=program.total_steps or None,
            flush_every=program.flush_every or None,
            overlap=program.overlap,
            group=group,
        )

    def callbacks(self):
        program, folder = self.program, self.folder
        if "callback" in program.validations:
            yield ss.when(ss.Every(program.validate_every))(self.validate)
        if "epoch's callback" in program.validations:
            yield ss.when((1, "epoch"))(self.validate)
        triggers = {
            "stalled": lambda: ss.Stalled("val", mode="min"),
            "patience": lambda: ss.Stalled("val", 2, mode="min"),
            "score": lambda: ss.Improved("val", mode="min"),
            "low loss": lambda: ss.Below("loss", 0.15),
            "rising loss": lambda: ss.Stalled("loss", 2),
            "step": lambda: ss.Every(program.save_every),
            "step 5": lambda: ss.At(5),
            "epoch": lambda: ss.Every(1, "epoch"),
        }
        yield from (ss.Decay("lr", 0.7, triggers[name]()) for name in program.decays)
        yield from (ss.StopWhen(triggers[name]()) for name in program.stops)
        if program.spike_at:
            yield ss.Snapshot(folder / "sound/{step}", ss.Every(2, at_start=True))
            yield ss.Rollback(folder / "sound/{step}", ss.Above("spike", 0))
        options, saving = {}, ss.Every(10**6, at_start=True) | ss.AtEnd()
        for name in program.saves:
            options["snapshot"] = saving = saving | triggers[name]()
        for usual in ss.defaults(folder, best="val", mode="min", **options):
            is_file = isinstance(usual, ss.JsonLines)
            yield ss.Background(usual) if is_file and program.background else usual

    def run(self):
        with self.tracker:
            getattr(self, f"loop_of_{self.program.loop}")(self.tracker)
            self.validate_in("end")

    def loop_of_epochs(self, tracker):
        for _ in tracker.epochs(self.program.epochs):
            self.loop_of_steps(tracker)
            self.finish_epoch()

    def loop_of_steps(self, tracker):
        size = self.program.micro_batches
        loader = Loader(self.model, self.program.batches * size)
        for x in tracker.steps(iter(loader) if self.program.is_stream else loader):
            if (tracker.batch + 1) % size:
                self.model.backward(x)
            else:
                self.body(x)

    def loop_of_bare_epochs(self, tracker):
        for _ in tracker.epochs(self.program.epochs):
            for x in range(self.program.batches):
                self.body(x)
            self.finish_epoch()

    def loop_of_rollouts(self, tracker):
        tracker.total_steps = self.program.last_step
        for _ in tracker.steps(count()):
            self.body(self.model.random.random())

    def loop_of_while(self, tracker):
        while tracker.step < self.program.last_step and not tracker.stop_requested:
            self.body(1)
            tracker.safe_point()

    def loop_of_while_true(self, tracker):
        while True:
            tracker.safe_point()
            if tracker.step >= self.program.last_step or tracker.stop_requested:
                break
            self.body(1)

    def body(self, x):
        self.validate_in("before the step", self.program.validate_every)
        for _ in range(self.program.updates):
            self.model.backward(x)
            is_spike = self.tracker.step + 1 == self.program.spike_at
            self.tracker.record(loss=self.model.update(), x=x, spike=int(is_spike))
            if self.program.schedules:
                self.model.schedule()
        self.validate_in("body", self.program.validate_every)

    def finish_epoch(self):
        if self.program.schedules:
            self.model.schedule()
        self.validate_in("epoch's body")

    def validate_in(self, place, every=1):
        if place in self.program.validations and self.tracker.step % every == 0:
            self.validate(self.tracker)

    def validate(self, tracker):
        with tracker.run("eval"):  # its flush may roll the weight back
            weight = self.model.state["weight"]
            for x in tracker.steps([1, 2]):
                tracker.record(loss=weight * x)
        tracker.report(val=SCORES[tracker.step // 2 % len(SCORES)] + weight)

    def outcome(self):
        best = []
        with suppress(FileNotFoundError):
            read = ss.Controls(load_weights=lambda path: best.append(Path(path).read_text()))
            ss.load_snapshot(self.folder / "best", read)
        return {
            "model": self.model.state,
            "position": (self.tracker.step, self.tracker.epoch),
            "stop": self.tracker.stop_reason,
            "rows": [timeless(row) for row in iter_rows(self.folder / "run.jsonl")],
            "best": best and json.loads(best[0])[0],
        }


def timeless(row):
    return {name: row[name] for name in row if name != "time" and not name.startswith("speed/")}
