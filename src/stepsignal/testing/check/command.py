"""Chooses the framework, runs the checks, and prints a table for a bug report."""

from __future__ import annotations

import argparse
import platform
from importlib import import_module
from importlib.util import find_spec
from typing import Callable, Sequence

from stepsignal import __version__
from stepsignal.sinks.text import printable
from stepsignal.testing.check.checks import CHECKS, CheckFailed
from stepsignal.testing.check.cost import measure_cost
from stepsignal.testing.check.rig import CannotRun, Rig

FRAMEWORKS = ("torch", "jax", "mindspore", "tensorflow", "chainer", "numpy")
_LONGEST_CELL = 300


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m stepsignal.testing.check",
        description="Check stepsignal on this machine's device, and measure what logging costs. "
        "Under a trainer or Keras, check the framework beneath it. TensorFlow must be version 2.",
    )
    installed = [name for name in FRAMEWORKS if find_spec(name)]
    parser.add_argument("--framework", choices=FRAMEWORKS, help="by default the first installed")
    parser.add_argument("--device", help="as the framework names it; by default its accelerator")
    parser.add_argument(
        "--import",
        dest="plugin",
        metavar="MODULE",
        help="one that adds a device, as torch_npu does",
    )
    options = parser.parse_args(arguments)
    framework = options.framework or installed[0]
    try:
        if options.plugin:
            import_module(options.plugin)
        rig = import_module(f"{__package__}.rigs.{framework}").make(options.device)
        rig.wait(rig.work(8)())
    except Exception as error:
        device = options.device or "its device"
        parser.error(f"cannot use {framework} on {device}: {_describe(error)}")
    others = [name for name in installed if name not in (framework, "numpy")]
    if others and not options.framework:
        print(f"Checking {framework}. With --framework, you can check {' or '.join(others)}.\n")
    return report(rig)


def report(rig: Rig) -> int:
    """Print the table, and return 1 if anything has failed."""
    results = {title: _outcome(check, rig) for title, check in CHECKS.items()}
    try:
        results.update(measure_cost(rig))
    except Exception as error:
        results["Cost of logging"] = f"FAIL: {_describe(error)}"
    rows = {
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "Framework": rig.framework,
        "Device": rig.device_name,
        **results,
    }
    print(f"| stepsignal {__version__} | |\n|---|---|")
    for title, text in rows.items():
        cell = printable(" ".join(text.split()))[:_LONGEST_CELL].replace("|", r"\|")
        print(f"| {title} | {cell} |")
    has_failed = any(text.startswith("FAIL") for text in results.values())
    return 1 if has_failed else 0


def _outcome(check: Callable[[Rig], None], rig: Rig) -> str:
    """Run a check, and return the text of its cell in the table."""
    try:
        check(rig)
    except CannotRun as reason:
        return f"not run: {reason}"
    except CheckFailed as error:
        return f"FAIL: {error}"
    except Exception as error:
        return f"FAIL: {_describe(error)}"
    return "pass"


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
