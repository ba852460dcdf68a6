"""Describes the code that this process runs: its commit and its packages."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from functools import lru_cache

_PACKAGES = (
    "stepsignal numpy torch lightning pytorch_lightning transformers accelerate jax flax optax "
    "keras tf_keras tensorflow mindspore chainer cupy"
)


def package_versions() -> dict[str, str]:
    """Return the versions of Python and of the frameworks that have been imported."""
    loaded = {
        name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES.split()
    }
    found = {name: str(version) for name, version in loaded.items() if version}
    return {"python": platform.python_version(), **found}


def git_commit() -> str | None:
    """Return the commit of the repository that holds the working directory, if there is one."""
    try:
        return _commit_in(os.getcwd())
    except (OSError, subprocess.SubprocessError):
        return None


@lru_cache(maxsize=None)  # a later commit does not change the code that is loaded
def _commit_in(folder: str) -> str | None:
    command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=5
    )
    return done.stdout.decode().strip() or None
