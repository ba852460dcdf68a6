"""``stepsignal watch``: shows a live view of a run in the terminal."""

from __future__ import annotations

import re
import sys
from contextlib import closing
from datetime import timedelta
from time import sleep
from typing import Any

from stepsignal.cli.follow import Follower
from stepsignal.sinks.text import format_values, printable
from stepsignal.storage.runfile.meta import RUNNING
from stepsignal.support.extras import require
from stepsignal.support.stops import DIVERGED, FINISHED

_LONGEST_ETA_SECONDS = 1e10


def watch(run: str, name: str = "loss", interval: float = 0.5, once: bool = False) -> None:
    """Follow a run that another process is writing, until it has finished."""
    if sys.version_info < (3, 8):
        raise ValueError("watch needs Python 3.8 or later; it can follow a run from any Python")
    require("rich", extra="cli")
    require("plotext", extra="cli")
    from rich.console import Console
    from rich.live import Live

    console = Console()
    shown = None  # the step and the status that were last printed to a file or a pipe
    with closing(Follower(run, name)) as follower, Live(
        console=console, auto_refresh=False
    ) as live:
        while True:
            follower.catch_up()
            live.update(_view(follower, console), refresh=True)
            if once or follower.status.state in (FINISHED, DIVERGED):
                break
            if not console.is_terminal and shown != (follower.step, follower.status):
                shown = follower.step, follower.status
                print(f"{_position(follower)}; {_state(follower)}", flush=True)
            sleep(interval)
    if not console.is_terminal:
        print()


def _position(run: Follower) -> str:
    total = run.status.total_steps
    rate = run.speed.rate
    of_total = f" of {total}" if total else ""
    text = f"step {run.step}{of_total}, epoch {run.epoch}"
    if rate:
        text += f", {rate:.4g} steps/s"
        if total > run.step and run.status.state == RUNNING:
            seconds = min((total - run.step) / rate, _LONGEST_ETA_SECONDS)
            text += f", ETA {timedelta(seconds=round(seconds))}"
    return text


def _state(run: Follower) -> str:
    if run.status.state == RUNNING:
        return "running"
    reason = f" ({printable(run.status.reason)})" if run.status.reason else ""
    waiting = "" if run.status.state in (FINISHED, DIVERGED) else "; waiting for a resume"
    return f"the run has ended{reason}{waiting}"


def _view(run: Follower, console: Any) -> Any:
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    parts: list[Any] = [Text(f"{printable(run.path)}: {_state(run)}", "bold"), Text(_position(run))]
    if run.status.total_steps:
        parts += [ProgressBar(run.status.total_steps, run.step), Text()]
    parts.append(Text(format_values(run.latest), no_wrap=True, overflow="ellipsis"))
    steps, values = run.points()
    if steps:
        chart = _chart(steps, values, console.width, max(5, min(20, console.height - 7)))
        parts.append(Text(_in_ascii(chart) if console.options.ascii_only else chart, no_wrap=True))
    else:
        parts.append(Text(f"no finite value of {printable(run.name)} yet"))
    return Group(*parts)


def _chart(steps: list[float], values: list[float], width: int, height: int) -> str:
    from plotext import figure

    figure.clear()
    figure.plot_size(width, height)
    figure.draw(figure.signal(steps, values).lines())
    return str(figure.build().string(True)).rstrip("\n")


def _in_ascii(chart: str) -> str:
    """Replace a chart's lines and blocks, for an encoding that lacks them, as in a Windows pipe."""
    framed = re.sub("[\u2500-\u257f]", "+", chart.replace("─", "-").replace("│", "|"))
    return re.sub(r"[^\0-\x7f]", "*", framed)
