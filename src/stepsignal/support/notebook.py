"""Tells whether this process runs a notebook's cells."""

from __future__ import annotations

import sys
from typing import Any


def notebook_shell() -> Any:
    """Return IPython's shell if this is a notebook's kernel, and otherwise None."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    return shell if hasattr(shell, "kernel") else None
