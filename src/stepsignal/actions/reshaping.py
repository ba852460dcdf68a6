"""Lets a script give its model the shape that it has in a snapshot, through ``before_load``."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Callable, Iterator

from stepsignal.storage.snapshots.folder import Folder
from stepsignal.storage.snapshots.loading import LoadedSnapshot
from stepsignal.support.json_safe import decode

BeforeLoad = Callable[[LoadedSnapshot], object]


def reshape_for(folder: Folder, before_load: BeforeLoad | None) -> None:
    if before_load is not None:
        latest = decode(folder.manifest["latest"])
        before_load(LoadedSnapshot(*folder.position, latest, folder.path))


@contextmanager
def suggesting_before_load() -> Iterator[None]:
    """Add the remedy for a model of another shape to the error of a load in this block.

    Each framework has its own errors for that, so only those of the system are left as they are.
    """
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        message = (
            f"{error}\nIf training has changed the shape of the model or of its optimizers, pass "
            "before_load=function to defaults or Resume, and make the same change in that function."
        )
        if error.args != (str(error),):  # its text cannot be changed
            raise ValueError(f"{type(error).__name__}: {message}") from error
        error.args = (message,)
        raise
