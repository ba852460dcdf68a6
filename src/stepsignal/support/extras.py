"""The error for a framework that is not installed."""

from __future__ import annotations

import importlib


def require(package: str, extra: str) -> None:
    """Import a package, or raise an error that names the extra that installs it."""
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise  # it is installed, and something that it needs is not
        raise ModuleNotFoundError(
            f"this part of stepsignal needs {package}; install the extra {extra!r}: "
            f'pip install ".[{extra}]" in a clone of stepsignal',
            name=package,
        ) from None
