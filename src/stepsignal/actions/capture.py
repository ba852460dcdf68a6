"""Takes the model's state for a snapshot: as a copy if possible, and otherwise by writing it."""

from __future__ import annotations

import math
import os
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Callable, Sequence

from stepsignal.controls import Controls
from stepsignal.layers.protocols import TrainerState
from stepsignal.process.memory import available_bytes
from stepsignal.staging.buffers import HostBuffers
from stepsignal.staging.controls import Staged, StagingControls
from stepsignal.support.checks import depth_of
from stepsignal.support.memory import NoRoomError, resident_bytes

#: A copy may take this part of the free memory. Training may yet need more than it has so far.
_SHARE_OF_FREE_MEMORY = 0.5
#: The variables in which launchers say how many ranks this machine has.
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def copy_limit(background: bool | None, writers: int | None, held: int) -> float:
    """Return the most bytes that this process's copy of the state may take.

    Args:
        background: The setting of the save.
        writers: The number of ranks that copy at the same time, or None outside a group.
        held: The bytes that the buffers of the last copy have.
    """
    if background is not None:
        return math.inf if background else -1
    sizes = (os.environ.get(name, "") for name in _LOCAL_SIZES)
    on_machine = next((int(size) for size in sizes if size.isdecimal()), writers or 1)
    sharers = max(1, min(on_machine, writers or on_machine))
    return (available_bytes() / sharers + held) * _SHARE_OF_FREE_MEMORY


def capture(
    trainer_states: Sequence[TrainerState], path: str, take: Callable[[], Staged | None]
) -> Staged:
    """Call ``take``, with the trainer's states around it, and return what is left to be written.

    ``take`` returns None if it has written the model at ``path`` itself.
    """
    with ExitStack() as contexts:
        later = [contexts.enter_context(state.saving(path)) for state in trainer_states]
        staged = take() or Staged(_write_nothing)
    return staged._replace(write=partial(_write_all, staged.write, [*filter(None, later)]))


def _write_nothing(path: str) -> None:
    pass


def _write_all(write: Callable[[str], Any], others: list[Callable[[], object]], path: str) -> Any:
    result = write(path)
    for other in others:
        other()
    return result


def save_whole(controls: Controls, path: str) -> Staged | None:
    """Save the whole state without a copy."""
    controls.save(path)
    return None


def take_whole(
    controls: Controls, path: str, buffers: HostBuffers, last_size: int | None
) -> Staged | None:
    """Copy the whole state, or else save it. ``last_size`` is that of the last snapshot, if any."""
    staged = None
    with suppress(NoRoomError):
        if _is_newest(controls, "copy_state", "save", "stage"):
            assert isinstance(controls, StagingControls)
            staged = controls.begin_save(path, buffers)
        elif _has_own_stage(controls):
            # The state cannot be larger than all that the process holds.
            buffers.check_room(last_size or resident_bytes() + (controls.device_bytes() or 0))
            staged = _own_stage(controls)
    return staged or save_whole(controls, path)


def _own_stage(controls: Controls) -> Staged | None:
    try:
        write = controls.stage()
    except NotImplementedError:  # it has called a built-in one, which cannot copy this state
        return None
    if not callable(write):
        raise TypeError(f"Controls.stage must return a function of a path, got {write!r}")
    return Staged(write)


def take_part(controls: Controls, path: str, buffers: HostBuffers) -> Staged | None:
    """Copy this rank's part of a sharded model, or else save it. All ranks call this together."""
    staged = None
    if _is_newest(controls, "begin_save_part", "save_part"):
        assert isinstance(controls, StagingControls)
        staged = controls.begin_save_part(path, buffers)
    if staged is None:
        controls.save_part(path)
    return staged


def size_of_state(controls: Controls) -> int | None:
    """Return the bytes that a copy of the whole state would take, if known. No copy is made."""
    buffers = HostBuffers(limit=lambda held: -1)
    if isinstance(controls, StagingControls):
        with suppress(Exception):
            controls.copy_state(buffers)
    return buffers.last_request


def may_check_copy(controls: Controls) -> bool:
    """Return whether a copy's check for NaN can take the place of the controls' own."""
    return _is_newest(controls, "copy_state", "save", "save_part", "stage", "find_non_finite")


def _is_newest(controls: Controls, method: str, *others: str) -> bool:
    """Return whether these are `StagingControls` whose ``method`` stands for all the ``others``.

    It does not if a subclass has overridden one of those, as to save something more.
    """
    if not isinstance(controls, StagingControls):
        return False
    return all(depth_of(controls, method) <= depth_of(controls, other) for other in others)


def _has_own_stage(controls: Controls) -> bool:
    inherited = (Controls.stage, StagingControls.stage)
    is_own = callable(controls.stage) and getattr(controls.stage, "__func__", None) not in inherited
    return is_own and depth_of(controls, "stage") <= depth_of(controls, "save")
