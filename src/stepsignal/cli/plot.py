"""``stepsignal plot``: draws several runs as a page or a picture."""

from __future__ import annotations

from stepsignal.cli.problems import print_problems
from stepsignal.plotting.plot import Plot, check_output, checked_options, is_page
from stepsignal.plotting.sweep import Sweep


def plot(
    runs: list[str],
    output: str,
    name: list[str] | None = None,
    x: str = "step",
    smooth: int = 1,
    log: bool = False,
    by: str | None = None,
    mode: str | None = None,
) -> int:
    """Draw several runs, as a page that works offline or as a picture."""
    check_output(output)
    names = name or ([] if is_page(output) else ["loss"])
    options = checked_options(names, x, smooth, log, by, mode, "--mode {}")
    sweep = Sweep(options, {"name": "--name", "x": "--x", "by": "--by"})
    sweep.read(runs)
    print_problems(sweep.problems)
    if not sweep.is_drawable:
        return 1
    Plot(sweep).save(output)
    return 1 if sweep.failed_paths.intersection(runs) else 0
