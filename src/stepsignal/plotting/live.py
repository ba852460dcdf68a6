"""The sink that keeps a figure in a notebook up to date.

Matplotlib takes some tenths of a second for a figure, and holds Python's lock meanwhile, which
would stall the loop even from another thread. So another process draws it (painter.py).
"""

from __future__ import annotations

import multiprocessing
import threading
from collections import deque
from typing import Any, Iterable

from stepsignal.core.callback import Sink
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.saves import Saves
from stepsignal.plotting.events import RESUMED, SAVED, STOPPED, Event, spaced
from stepsignal.plotting.painter import Painter
from stepsignal.plotting.picture import picture_of
from stepsignal.plotting.plot import SPELLING, checked_options, picture_output
from stepsignal.plotting.run import Options, Run
from stepsignal.plotting.sweep import Sweep
from stepsignal.rows.table import concatenate
from stepsignal.rows.window import STEERING_PHASES, Window
from stepsignal.support.errors import logger
from stepsignal.support.extras import require
from stepsignal.support.notebook import notebook_shell
from stepsignal.support.stops import FINISHED
from stepsignal.tracker import Tracker

_REDRAW_SECONDS = 1.0


class LivePlot(Sink):
    """In a notebook, draws the run while it trains, at most once a second. Elsewhere it is idle.

    The loop never waits for it. It needs the extra ``plot``, and `plot` describes its options.

    It shows only the rows that it was given, so after a restart it begins at the resume.
    """

    def __init__(
        self,
        names: str | Iterable[str] | None = None,
        *,
        x: str = "step",
        smooth: int = 1,
        log: bool = False,
    ) -> None:
        self._options = checked_options(names, x, smooth, log)
        self._shell: Any = None
        self._figure: _LiveFigure | None = None
        self._run = Run("", self._options)
        self._last_step = 0
        #: It is set at the first window of a run.
        self._outcome: RunOutcome | None = None

    def __enter__(self) -> LivePlot:
        self._shell = notebook_shell()
        if self._shell is not None:
            require("matplotlib", extra="plot")
        self._outcome = None
        return self

    def on_begin(self, tracker: Tracker) -> None:
        if self._shell is not None and tracker.phase == "train":
            if tracker.step < self._last_step:  # another run has begun, so it gets its own figure
                self._close_figure()
                self._run, self._last_step = Run("", self._options), 0
            self._open_figure()  # now, so that it does not cut a progress bar's text in two

    def on_window(self, tracker: Tracker, window: Window) -> None:
        if self._shell is None or window.phase not in STEERING_PHASES:
            return
        figure = self._open_figure()
        figure.windows.append(window)
        self._last_step = window.table.steps[-1]
        resumed_at = Resumes.of(tracker).loaded_step
        if self._outcome is None and resumed_at:
            figure.events.append(Event(resumed_at, RESUMED, RESUMED))
        self._outcome = RunOutcome.of(tracker)

    def on_snapshot(self, tracker: Tracker, path: str) -> None:
        if self._figure is not None:
            # Under `Background` this call comes late, so the last of the steps may not be its own.
            self._figure.saved_steps = Saves.of(tracker).saved_steps

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        outcome = self._outcome and self._outcome.given(error)
        if self._figure and outcome and (outcome.state != FINISHED or outcome.reason):
            self._figure.events.append(Event(self._last_step, STOPPED, STOPPED))
        if multiprocessing.current_process().name != "MainProcess":
            self._close_figure()  # a forked worker never sees the end of the cell
        self._shell = None

    def _open_figure(self) -> _LiveFigure:
        if self._figure is None or self._figure.is_closed:
            self._figure = _LiveFigure(self._run, self._options, self._shell)
        return self._figure

    def _close_figure(self) -> None:
        if self._figure is not None:
            self._figure.close()


class _LiveFigure:
    """One output of a cell. A thread redraws it until the cell ends, and then a last time."""

    def __init__(self, run: Run, options: Options, shell: Any) -> None:
        from IPython.display import display

        #: What has come since the last redraw.
        self.windows: deque[Window] = deque()
        self.events: deque[Event] = deque()
        #: The steps of the run's snapshots, and those of them that have been drawn.
        self.saved_steps: tuple[int, ...] = ()
        self._drawn_saves: set[int] = set()
        self._run, self._options, self._shell = run, options, shell
        self._output = display({"text/plain": "waiting for values"}, raw=True, display_id=True)
        self._has_had_rows = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="stepsignal-plot", daemon=True)
        self._thread.start()
        shell.events.register("post_run_cell", self.close)

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def close(self, *_: object) -> None:
        if not self.is_closed:
            self._closed.set()
            self._shell.events.unregister("post_run_cell", self.close)
            self._thread.join()

    def _keep_up(self) -> None:
        try:
            with Painter() as painter:
                while not self._closed.wait(_REDRAW_SECONDS):
                    self._redraw(painter)
                self._redraw(painter)
            if not self._has_had_rows:
                self._output.update({"text/plain": "no steps were taken"}, raw=True)
        except Exception as error:  # a picture is not worth a training run
            self.windows = deque(maxlen=0)
            logger.warning("LivePlot has stopped drawing: %r", error)

    def _redraw(self, painter: Painter) -> None:
        windows = [self.windows.popleft() for _ in range(len(self.windows))]
        events = [self.events.popleft() for _ in range(len(self.events))]
        saved = set(self.saved_steps)
        events += [Event(step, SAVED, SAVED) for step in saved - self._drawn_saves]
        self._drawn_saves = saved
        if not (windows or events):
            return
        self._has_had_rows = True
        self._run.noted_events = spaced([*self._run.noted_events, *events])
        self._run.add(
            {
                phase: concatenate(window.table for window in windows if window.phase == phase)
                for phase in STEERING_PHASES
            }
        )
        self._run.slides.clear()  # the figure shows no images, so they need not be kept
        sweep = Sweep(self._options, SPELLING)
        try:
            sweep.add(self._run)
            picture = picture_of(sweep)
        except ValueError as problem:  # a name that was asked for may yet come
            self._output.update({"text/plain": str(problem)}, raw=True)
        else:
            png = painter.paint(picture._replace(notes=[*picture.notes, *sweep.problems]))
            self._output.update(picture_output(png), raw=True)
