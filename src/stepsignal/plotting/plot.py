"""``stepsignal.plot``, and the figure that it returns."""

from __future__ import annotations

import base64
import os
import warnings
from pathlib import Path
from typing import Any, Iterable

from stepsignal.plotting.page import page_of
from stepsignal.plotting.picture import draw, picture_of, to_png
from stepsignal.plotting.run import Options, Run
from stepsignal.plotting.sources import sort_sources
from stepsignal.plotting.sweep import Sweep
from stepsignal.storage.remote import store
from stepsignal.support import checks
from stepsignal.support.extras import require
from stepsignal.support.notebook import notebook_shell
from stepsignal.support.paths import local_or_url
from stepsignal.support.words import direction_of

SPELLING = {"name": "names=", "x": "x=", "by": "by="}


class Plot:
    """What `plot` returns."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._figure: Any = None
        self._shown_in_cell: int | None = None

    @property
    def figure(self) -> Any:
        """The Matplotlib figure, which you may change before you save it or show it again."""
        if self._figure is None:
            self._figure = draw(picture_of(self._sweep))
        return self._figure

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the interactive page as .html, or the figure as .png, .svg or .pdf."""
        target = local_or_url(path)
        check_output(target)
        with store.local_file_for(target) as file:
            if is_page(target):
                Path(file).write_bytes(page_of(self._sweep))
            else:
                self.figure.savefig(file, bbox_inches="tight")

    def _ipython_display_(self) -> None:
        """Show the figure, unless this cell has. Else ``ss.plot(...)`` would show it twice."""
        from IPython.display import display

        cell = getattr(notebook_shell(), "execution_count", None)
        if cell is None or cell != self._shown_in_cell:
            self._shown_in_cell = cell
            display(picture_output(to_png(self.figure)), raw=True)


def plot(
    *sources: Any,
    names: str | Iterable[str] | None = None,
    x: str = "step",
    smooth: int = 1,
    log: bool = False,
    by: str | None = None,
    mode: str | None = None,
) -> Plot:
    """Draw runs, and in a notebook show them. This needs the extra ``plot``.

    Without ``by``, a name with the word "test" never ranks the runs. A `History` knows only of
    rollbacks, so plot the run's folder to see where it was saved, resumed and stopped.

    A long curve is thinned to the lowest and the highest point of each stretch of steps. A page has
    at most 2,000 curves, and 100 images or texts for each run and name, with 8 MB in all. It scales
    images down to 800 pixels, and cuts a text after 20,000 characters.

    Args:
        sources: Run files, folders, `History` sinks or windows. A list of these will do too, and a
            dict gives each `History` or window its label.
        names: The values to draw, each in a panel. By default the six most important.
        x: The x-axis: "step", "epoch", "time", or the name of a value.
        smooth: Draw the mean of this many of the latest values.
        log: Whether the y-axes are logarithmic.
        by: The value that ranks the runs. By default it is a validation's loss, or else the loss.
        mode: Whether its best is the "min" or the "max". A loss or an error needs none.
    """
    require("matplotlib", extra="plot")
    options = checked_options(names, x, smooth, log, by, mode)
    paths, in_memory = sort_sources(sources)
    sweep = Sweep(options, SPELLING)
    for label, tables in in_memory:
        run = Run(label, options)
        run.add(tables)
        try:
            sweep.add(run)
        except ValueError as error:
            sweep.problems.append(str(error))
    sweep.read(paths)
    if not sweep.is_drawable:
        raise ValueError("\n".join(sweep.problems[:10]))
    for problem in sweep.problems:
        warnings.warn(problem, stacklevel=2)
    result = Plot(sweep)
    if notebook_shell() is not None:
        result._ipython_display_()
    return result


def checked_options(
    names: str | Iterable[str] | None,
    x: str,
    smooth: int,
    log: bool,
    by: str | None = None,
    mode: str | None = None,
    mode_spelling: str = 'mode="{}"',
) -> Options:
    listed = [names] if isinstance(names, str) else list(names or ())
    for name in (*listed, x, by or ""):
        checks.instance("the name of a value", name, str)
    if by is None and mode is not None:
        raise ValueError("a mode says which way a score improves, so name that score with 'by'")
    mode = "min" if by is None else direction_of(by, mode, mode_spelling)
    smooth = checks.whole_number("smooth", smooth, 1)
    return Options(tuple(dict.fromkeys(listed)), x, smooth, bool(log), by, mode)


def check_output(path: str) -> None:
    """Raise if a file of this name cannot be drawn."""
    if is_page(path):
        require("plotly", extra="plot")
        require("PIL", extra="plot")
        return
    require("matplotlib", extra="plot")
    from matplotlib.backend_bases import FigureCanvasBase

    extension = os.path.splitext(path)[1][1:].lower()
    if extension and extension not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot draw into {path}; choose a .html, .png, .svg or .pdf file")


def picture_output(png: bytes) -> dict[str, str]:
    """Return a PNG as a notebook's output."""
    return {"image/png": base64.b64encode(png).decode(), "text/plain": "<a plot of runs>"}


def is_page(path: str) -> bool:
    return path.lower().endswith((".html", ".htm"))
