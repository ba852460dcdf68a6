"""Reads several runs, ranks them, and chooses the runs and the names that are shown."""

from __future__ import annotations

import math
from typing import Iterable, NamedTuple

from stepsignal.plotting.ranking import Ranking
from stepsignal.plotting.run import Options, Run, by_importance
from stepsignal.storage.runfile.finding import without_superseded
from stepsignal.storage.runfile.many import missing_name_message, read_each
from stepsignal.storage.runfile.meta import read_meta
from stepsignal.storage.runfile.reader import iter_chunks

MOST_RUNS = 50
_BUCKETS_OF_A_RUN = 60_000  # which its curves share, so that many runs fit into the memory


class View(NamedTuple):
    """What one picture or page shows."""

    #: In the order in which they were given.
    runs: list[Run]
    #: The same runs, the best first.
    ranked: list[Run]
    names: list[str]
    #: Sentences that say what was left out.
    notes: list[str]


class Sweep:
    """The runs that were added. Of many files, only the best `MOST_RUNS` stay in memory.

    ``spelling`` says how the user gives the options "name", "x" and "by", for errors.
    """

    def __init__(self, options: Options, spelling: dict[str, str]) -> None:
        self.options, self.spelling = options, spelling
        #: Why some runs are not drawn, or not whole.
        self.problems: list[str] = []
        #: The files that could not be drawn.
        self.failed_paths: set[str] = set()
        self._ranking = Ranking(options)
        # A run is known by its index in these two lists.
        self._paths: list[str] = []
        self._scores: list[dict[str, float]] = []
        self._in_memory: dict[int, Run] = {}
        self._names: set[str] = set()
        #: The files and folders that were given to `read`.
        self.given_paths: list[str] = []

    def read(self, paths: list[str]) -> None:
        """Add the run files at these paths. One that cannot be drawn becomes a problem."""
        self.given_paths += paths
        superseded = set(paths).difference(without_superseded(paths))

        def add_file(path: str) -> None:
            self.failed_paths.add(path)
            self.add(_read_run(path, self.options), is_ranked=path not in superseded)
            self.failed_paths.remove(path)

        self.problems += read_each(paths, add_file)[1]

    def add(self, run: Run, is_ranked: bool = True) -> None:
        """Add a run. Raise a ValueError if nothing that was asked for can be drawn of it."""
        options, where = self.options, run.path or "the run"

        def lacks(option: str, name: str) -> str:
            return missing_name_message(where, name, self.spelling[option], run.names)

        names = {*run.names, *run.slides}
        missing = [lacks("name", name) for name in options.names if name not in names]
        if options.names and len(missing) == len(options.names):
            raise ValueError(missing[0])
        if not names:
            raise ValueError(f"{where} has no training rows or reports to draw")
        if options.x not in ("step", "epoch", "time", *run.names):
            raise ValueError(lacks("x", options.x))
        if options.by is not None and options.by not in run.names:
            missing.append(lacks("by", options.by))
        self.problems += [*missing, run.meta.problem] if run.meta and run.meta.problem else missing
        self._names.update(names.intersection([*options.names, options.by]))
        self._in_memory[len(self._paths)] = run
        self._paths.append(run.path)
        self._scores.append(self._ranking.add(run) if is_ranked else {})
        files = [index for index, one in self._in_memory.items() if one.meta is not None]
        if len(files) > MOST_RUNS:
            del self._in_memory[self._ranked(files)[-1]]

    @property
    def count(self) -> int:
        return len(self._paths)

    @property
    def is_drawable(self) -> bool:
        """Whether there is a run, and each name that was asked for is in one. Else see problems."""
        wanted = {*self.options.names, self.options.by} - {None}
        return self.count > 0 and wanted <= self._names

    @property
    def score(self) -> str | None:
        """The name by which the runs are ranked, if they have any that can rank them."""
        return self._ranking.score

    @property
    def ranking(self) -> str:
        return f"{'highest' if self.options.mode == 'max' else 'lowest'} {self.score}"

    def _ranked(self, indices: Iterable[int]) -> list[int]:
        """Sort runs, the best first. Those that lack the score come last."""
        score = self.score or ""
        return sorted(indices, key=lambda index: self._scores[index].get(score, math.inf))

    def view(self, most_runs: int, most_names: int) -> View:
        """Return the best runs and the most important names, up to these numbers."""
        indices = self._ranked(range(self.count))[:most_runs]
        for index in set(indices).difference(self._in_memory):  # later runs have changed the score
            self._in_memory[index] = _read_run(self._paths[index], self.options)
        best = [self._in_memory[index] for index in indices]
        runs = [self._in_memory[index] for index in sorted(indices)]
        names = self._ordered_names(best)
        shown = [name for name in names if any(name in run.series for run in runs)][:most_names]
        notes = []
        if len(runs) < self.count:
            which = f"with the {self.ranking}" if self.score else "that come first"
            left_out = _counted(self.count - len(runs), "run")
            notes.append(f"These are the {len(runs)} runs {which}. {left_out} left out.")
        if len(shown) < len(names):
            left_out = _counted(len(names) - len(shown), "name")
            notes.append(f"{left_out} left out; use {self.spelling['name']} to choose.")
        return View(runs, best, shown, notes)

    def _ordered_names(self, runs: list[Run]) -> list[str]:
        """Return the names that were asked for, or else all of these runs', by importance."""
        found = dict.fromkeys(name for run in runs for name in run.names)
        if self.options.names:
            return [name for name in self.options.names if name in found]
        reported = {name for run in runs for name, own in run.series.items() if "train" not in own}
        reported_first = sorted(found, key=lambda name: name not in reported)
        return by_importance(reported_first, self.options._replace(by=self.score))


def _read_run(path: str, options: Options) -> Run:
    run = Run(path, options, read_meta(path))
    for tables in iter_chunks(path):
        run.add(tables)
    all_series = run.all_series()
    for series in all_series:
        for curve in (series.raw, series.smoothed):
            curve.shrink(_BUCKETS_OF_A_RUN // len(all_series))
    return run


def _counted(count: int, noun: str) -> str:
    return f"1 {noun} is" if count == 1 else f"{count:,} {noun}s are"
