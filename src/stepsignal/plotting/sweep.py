"""Reads several runs, ranks them, and chooses the runs and the names that are shown."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple

from stepsignal.plotting.reading import missing_name_message, read_each
from stepsignal.plotting.run import Options, Run, by_importance
from stepsignal.storage.runfile.meta import read_meta
from stepsignal.storage.runfile.reader import iter_chunks
from stepsignal.support.words import is_lower_better

MOST_RUNS = 50
_BUCKETS_OF_A_RUN = 60_000  # which its curves share, so that many runs fit into the memory


class View(NamedTuple):
    """What one picture or page shows."""

    #: In the order in which they were given.
    runs: list[Run]
    names: list[str]
    #: Sentences that say what was left out.
    notes: list[str]


class Sweep:
    """The best `MOST_RUNS` of the runs that were added.

    ``spelling`` says how the user gives the options "name", "x" and "by", for errors.
    """

    def __init__(self, options: Options, spelling: dict[str, str]) -> None:
        self.options, self.spelling = options, spelling
        self.runs: list[Run] = []
        self.count = 0
        #: Why some runs are not drawn, or not whole.
        self.problems: list[str] = []
        #: The files that could not be drawn.
        self.failed_paths: set[str] = set()
        self._ranks: dict[Run, tuple[Any, ...]] = {}
        self._names: set[str] = set()

    def read(self, paths: list[str]) -> None:
        """Add the run files at these paths. One that cannot be drawn becomes a problem."""
        self.problems += read_each(paths, self._read_file)[1]

    def _read_file(self, path: str) -> None:
        self.failed_paths.add(path)
        meta = read_meta(path)
        run = Run(path, self.options, meta)
        for tables in iter_chunks(path):
            run.add(tables)
        self.add(run)
        self.failed_paths.remove(path)
        self.problems += [meta.problem] if meta.problem else []
        curves = [series for by_phase in run.series.values() for series in by_phase.values()]
        for curve in {one for series in curves for one in (series.raw, series.smoothed)}:
            curve.points(_BUCKETS_OF_A_RUN // len(curves))

    def add(self, run: Run) -> None:
        """Add a run. Raise a ValueError if nothing that was asked for can be drawn of it."""
        options, where = self.options, run.path or "the run"

        def lacks(option: str, name: str) -> str:
            return missing_name_message(where, name, self.spelling[option], run.names)

        missing = [lacks("name", name) for name in options.names if name not in run.names]
        if options.names and len(missing) == len(options.names):
            raise ValueError(missing[0])
        if not (run.names or run.slides):
            raise ValueError(f"{where} has no training rows or reports to draw")
        if options.x not in ("step", "epoch", "time", *run.names):
            raise ValueError(lacks("x", options.x))
        if options.by is not None and options.by not in run.names:
            missing.append(lacks("by", options.by))
        self.problems += missing
        self._names.update(run.names)
        self.count += 1
        self.runs.append(run)
        self._ranks[run] = self._rank(run)
        if len(self.runs) > MOST_RUNS:
            worst = self.ranked(self.runs)[-1]
            self.runs.remove(worst)
            del self._ranks[worst]

    @property
    def is_drawable(self) -> bool:
        """Whether there is a run, and each name that was asked for is in one. Else see problems."""
        wanted = {*self.options.names, self.options.by} - {None}
        return bool(self.runs) and wanted <= self._names

    def _rank(self, run: Run) -> tuple[Any, ...]:
        """Return what sorts a run among the others. Its second item is the score's name.

        Without ``by``, the score is a loss or an error, and one from a report is preferred. A test
        never chooses a run. A run that lacks the others' score comes after them.
        """
        by, mode = self.options.by, self.options.mode
        losses = (name for name in run.series if is_lower_better(name) and name[:5] != "test/")
        ranks = []
        for name in losses if by is None else [by]:
            best = run.best(name, mode)
            if best is not None:
                is_reported = "report" in run.series[name] and name[:6] != "epoch/"
                preference = (not is_reported, name not in ("eval/loss", "loss"))
                ranks.append((preference, name, -best[0] if mode == "max" else best[0]))
        return min(ranks, default=((True, True, True), None, 0))

    def ranked(self, runs: Iterable[Run]) -> list[Run]:
        return sorted(runs, key=self._ranks.__getitem__)

    @property
    def score(self) -> str | None:
        """The name by which the runs are ranked, if they have any that can rank them."""
        return self._ranks[self.ranked(self.runs)[0]][1]  # type: ignore[no-any-return]

    @property
    def ranking(self) -> str:
        return f"{'highest' if self.options.mode == 'max' else 'lowest'} {self.score}"

    def view(self, most_runs: int, most_names: int) -> View:
        """Return the best runs and the most important names, up to these numbers."""
        best = self.ranked(self.runs)[:most_runs]
        runs = [run for run in self.runs if run in best]
        found = {name: None for run in best for name in run.names}
        reported = {name for run in best for name, own in run.series.items() if "train" not in own}
        names = list(self.options.names) or by_importance(
            sorted(found, key=lambda name: name not in reported),
            self.options._replace(by=self.score),
        )
        shown = [name for name in names if any(name in run.series for run in runs)][:most_names]
        notes = []
        if len(runs) < self.count:
            which = f"with the {self.ranking}" if self.score else "that come first"
            left_out = _counted(self.count - len(runs), "run")
            notes.append(f"These are the {len(runs)} runs {which}. {left_out} left out.")
        if len(shown) < len(names):
            left_out = _counted(len(names) - len(shown), "name")
            notes.append(f"{left_out} left out; use {self.spelling['name']} to choose.")
        return View(runs, shown, notes)


def _counted(count: int, noun: str) -> str:
    return f"1 {noun} is" if count == 1 else f"{count:,} {noun}s are"
