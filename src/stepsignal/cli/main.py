"""Parses the arguments, runs the subcommand, and prints its errors without a traceback."""

from __future__ import annotations

import argparse
import io
import math
import os
import sys
from typing import Any, Callable, Sequence

from stepsignal import __version__
from stepsignal.cli.compare import compare
from stepsignal.cli.export import export
from stepsignal.cli.plot import plot
from stepsignal.cli.problems import print_problems
from stepsignal.cli.summary import summary
from stepsignal.cli.watch import watch
from stepsignal.rows.window import ROW_PHASES
from stepsignal.storage.remote import store
from stepsignal.storage.runfile.finding import only_run
from stepsignal.storage.runfile.many import describe
from stepsignal.support.paths import local_or_url, resolved


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = vars(_parser().parse_args(argv))
    del arguments["command"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if "run" in arguments:
            arguments["run"] = only_run(arguments["run"])
        else:
            arguments["runs"] = [local_or_url(run) for run in arguments["runs"]]
        status = _call(arguments.pop("function"), arguments)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        # The reader has gone, as under `| head`. Python's flush at exit must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except (OSError, ValueError, ModuleNotFoundError) as error:
        print_problems([describe(error)])
        return 1
    return 0


def _call(function: Callable[..., int | None], arguments: dict[str, Any]) -> int | None:
    """Run a subcommand. If its output is to go to a URL, it writes a local file first."""
    if "output" not in arguments:
        return function(**arguments)
    output = local_or_url(arguments["output"])
    if any(_is_same_file(output, run) for run in arguments.get("runs") or [arguments["run"]]):
        raise ValueError(f"{output} is the run file itself; choose another output")
    with store.local_file_for(output) as file:
        return function(**{**arguments, "output": file})


def _is_same_file(first: str, second: str) -> bool:
    are_there = os.path.exists(first) and os.path.exists(second)
    return os.path.samefile(first, second) if are_there else resolved(first) == resolved(second)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
    return float(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of values, as in 50; got {text}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stepsignal", description="Look at run files.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(function: Callable[..., object], takes_many: bool) -> Callable[..., object]:
        """Add a subcommand with the function's docstring as help. Return its ``add_argument``."""
        text = function.__doc__
        subparser = commands.add_parser(function.__name__, help=text, description=text)
        subparser.set_defaults(function=function)
        if takes_many:
            subparser.add_argument("runs", metavar="PATH", nargs="+", help="run files, or folders")
        else:
            subparser.add_argument("run", metavar="RUN", help="a run file, or a folder with one")
        return subparser.add_argument

    command(summary, takes_many=True)

    option = command(compare, takes_many=True)
    option("--by", required=True, metavar="NAME", help="the value to rank by")
    option("--mode", choices=("min", "max"), help="which is best; a loss or an error needs none")
    option("--json", action="store_true", dest="as_json", help="print a list of objects")

    option = command(watch, takes_many=False)
    option("--name", default="loss", help="the value to draw (default: loss)")
    option("--interval", type=_seconds, default=0.5, metavar="SECONDS")
    option("--once", action="store_true", help="show the run as it is now")

    option = command(plot, takes_many=True)
    option("-o", "--output", required=True, help="a .html page, or a .png, .svg or .pdf picture")
    option(
        "--name",
        action="append",
        help="a value to draw; may be repeated (default: loss, or on a page all)",
    )
    option("--x", default="step", metavar="NAME", help="a value, or time (default: step)")
    option("--smooth", type=_count, default=1, metavar="N", help="the mean of the last N values")
    option("--log", action="store_true", help="use a logarithmic axis")
    option("--by", metavar="NAME", help="the value to rank by (default: the validation's loss)")
    option("--mode", choices=("min", "max"), help="which is best; a loss or an error needs none")

    option = command(export, takes_many=False)
    option("-o", "--output", required=True, help="a .csv file")
    option("--phase", choices=ROW_PHASES, help="only these rows")
    return parser
