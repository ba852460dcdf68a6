"""Arguments, and errors without tracebacks."""

from __future__ import annotations

import argparse
import io
import math
import os
import sys
from typing import Sequence

from stepsignal import __version__
from stepsignal.cli.export import export
from stepsignal.cli.plot import plot
from stepsignal.cli.summary import summary
from stepsignal.cli.watch import watch
from stepsignal.rows.window import ROW_PHASES
from stepsignal.sinks.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    del arguments["command"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _refuse_to_overwrite(arguments.get("output"), arguments.get("runs") or [arguments["run"]])
        arguments.pop("function")(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except (OSError, ValueError, ModuleNotFoundError) as error:
        named = isinstance(error, OSError) and error.filename
        message = f"{named}: {getattr(error, 'strerror', '')}" if named else str(error)
        print(f"stepsignal: {printable(message)}", file=sys.stderr)
        return 1
    return 0


def _refuse_to_overwrite(output: str | None, runs: list[str]) -> None:
    if output and os.path.exists(output) and any(os.path.samefile(output, run) for run in runs):
        raise ValueError(f"{output} is the run file itself; choose another output")


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stepsignal", description="Look at run files.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    made = {}
    for function in (summary, watch, plot, export):
        name, text = function.__name__, function.__doc__
        made[name] = commands.add_parser(name, help=text, description=text)
        made[name].set_defaults(function=function)
        if function is plot:
            made[name].add_argument("runs", metavar="RUN", nargs="+")
        else:
            made[name].add_argument("run", metavar="RUN")
    for name in ("watch", "plot"):
        made[name].add_argument("--name", default="loss", help="the value to draw (default: loss)")
    made["watch"].add_argument("--interval", type=_seconds, default=0.5, metavar="SECONDS")
    made["watch"].add_argument("--once", action="store_true", help="show the run as it is now")
    made["plot"].add_argument("-o", "--output", required=True, help="a .png, .svg or .pdf file")
    made["plot"].add_argument("--log", action="store_true", help="use a logarithmic axis")
    made["export"].add_argument("-o", "--output", required=True, help="a .csv file")
    made["export"].add_argument("--phase", choices=ROW_PHASES, help="only these rows")
    return parser
