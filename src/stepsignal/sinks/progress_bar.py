"""The tqdm progress bar."""

from __future__ import annotations

import sys
import warnings
from itertools import islice
from time import monotonic
from typing import Any

from stepsignal.arrays.pending import Media
from stepsignal.core.callback import Sink
from stepsignal.layers.identity import RunIdentity
from stepsignal.layers.resumes import Resumes
from stepsignal.rows.window import Window
from stepsignal.sinks.text import format_values, printable
from stepsignal.support.notebook import notebook_shell
from stepsignal.support.paths import shown
from stepsignal.tracker import Tracker

_REDRAW_SECONDS = 0.1
_LOG_LINE_SECONDS = 30.0
#: A line shows at most this many of the first names, and as many from the latest reports.
_MOST_NAMES = 16
_LONGEST_NAME = 80


class ProgressBar(Sink):
    """Shows step, total, ETA, rate and the latest values on stderr, without waiting for values.

    Where stderr is a file or a pipe, it writes a plain line every 30 seconds instead.

    It shows the loss, the first 16 names, and the 16 that were reported last.
    """

    _only_watches_clock = True

    def __init__(self) -> None:
        self._view: _Bar | _Lines | None = None
        self._phases: list[str] = []
        self._next_draw = 0.0
        self._count = 0
        self._total: int | None = None
        self._reported: list[str] = []  # the names of the latest reports, the newest first

    def on_begin(self, tracker: Tracker) -> None:
        self._phases.append(str(tracker.phase))
        if self._phases == ["train"] and Resumes.of(tracker).has_resumed:
            parent = RunIdentity.of(tracker).parent
            what = f"branching from {shown(parent['path'])}" if parent else "resuming"
            print(f"{printable(what)} at step {tracker.step}", file=sys.stderr)

    def on_step_begin(self, tracker: Tracker) -> None:
        if self._view is None:  # not earlier: a resumed run learns its step after on_begin
            self._open(tracker)

    def on_step_end(self, tracker: Tracker) -> None:
        if self._view is None:
            self._open(tracker)
        if monotonic() >= self._next_draw:
            self._draw(tracker)

    def on_window(self, tracker: Tracker, window: Window) -> None:
        if window.phase == "report":
            names = dict.fromkeys([*islice(window.table.columns, _MOST_NAMES), *self._reported])
            self._reported = list(names)[:_MOST_NAMES]
        if self._view is not None:
            self._read_position(tracker)  # an epoch's end may be about to reset the batch count

    def on_epoch_end(self, tracker: Tracker) -> None:
        if self._phases == ["train"] and monotonic() >= self._next_draw:
            self._draw(tracker)

    def on_end(self, tracker: Tracker) -> None:
        try:
            if len(self._phases) == 1 and self._view is not None:
                self._draw(tracker)
                self._view.close()
        finally:
            self._phases.pop()
            if not self._phases:
                self._view = None

    def _open(self, tracker: Tracker) -> None:
        training = self._phases[0] == "train"
        self._count = tracker.step if training else tracker.batch
        self._total = None
        view = _Bar if notebook_shell() or sys.stderr.isatty() else _Lines
        self._view = view(self._count, "step" if training else "batch")
        self._next_draw = monotonic() + self._view.first_draw_seconds

    def _read_position(self, tracker: Tracker) -> None:
        if self._phases[0] == "train":
            self._count = tracker.step
            self._total = tracker.expected_steps or self._total
        elif len(self._phases) == 1:
            self._count = max(self._count, tracker.batch)

    def _draw(self, tracker: Tracker) -> None:
        if self._view is None:
            return
        self._read_position(tracker)
        label = self._phases[0]
        values = format_values(_values_to_show(tracker.latest, self._reported))
        if len(self._phases) > 1:
            label += f" ({tracker.phase} {tracker.batch})"
        if tracker.stop_reason is not None:
            values = f"{values}, stopped: {printable(tracker.stop_reason)}".lstrip(", ")
        self._view.show(label, self._count, self._total, values)
        self._next_draw = monotonic() + self._view.redraw_seconds


def _values_to_show(latest: dict[str, Any], reported: list[str]) -> dict[str, Any]:
    """Return the loss, the first values and the latest scores, without reading all the others."""
    first = list(islice(latest, _MOST_NAMES))
    if "loss" not in first:
        first.insert(0, "loss")
    names = dict.fromkeys([*first, *reported])
    names.pop("speed/steps_per_second", None)  # the bar has a rate of its own
    return {
        name[:_LONGEST_NAME]: latest[name]
        for name in sorted(names, key=lambda name: name.startswith("speed/"))
        if name in latest and not isinstance(latest[name], Media)
    }


class _Bar:
    """The view for a terminal or a notebook: a bar that is redrawn in place."""

    first_draw_seconds = 0.0
    redraw_seconds = _REDRAW_SECONDS

    def __init__(self, start: int, unit: str) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a notebook without widgets gets the text bar
            from tqdm.auto import tqdm
        self._new_bar = tqdm
        self._bar: Any = None
        self._start, self._unit, self._started = start, unit, monotonic()

    def show(self, label: str, count: int, total: int | None, values: str) -> None:
        if self._bar is None:  # made at the first draw: a widget cannot gain a total later
            self._bar = self._new_bar(
                total=total, initial=self._start, unit=self._unit, dynamic_ncols=True, smoothing=0
            )
            self._bar.start_t -= monotonic() - self._started
        self._bar.n, self._bar.total = count, total
        self._bar.set_description_str(label, refresh=False)
        self._bar.set_postfix_str(values)

    def close(self) -> None:
        self._bar.close()


class _Lines:
    """The view for a file or a pipe: a new line for each draw."""

    first_draw_seconds = redraw_seconds = _LOG_LINE_SECONDS

    def __init__(self, start: int, unit: str) -> None:
        self._start, self._unit, self._started = start, unit, monotonic()

    def show(self, label: str, count: int, total: int | None, values: str) -> None:
        from tqdm import tqdm

        position = "{n_fmt}/{total_fmt} [{elapsed}<{remaining}" if total else "{n_fmt} [{elapsed}"
        line = tqdm.format_meter(
            count,
            total or 0,
            monotonic() - self._started,
            prefix=label,
            unit=self._unit,
            bar_format="{desc}: " + position + ", {rate_fmt}{postfix}]",
            postfix=values,
            initial=self._start,
        )
        print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        """Do nothing, since the last line is already written."""
