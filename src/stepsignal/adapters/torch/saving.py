"""The part of the controls that writes their state: at once, or later from a copy."""

from __future__ import annotations

import io
from contextlib import suppress
from functools import partial
from typing import Any, Sequence

import torch

from stepsignal.adapters.torch import shards, states
from stepsignal.adapters.torch.copying import HostCopy, NotCopyableError
from stepsignal.adapters.torch.group import is_distributed
from stepsignal.adapters.torch.loading import load_tensors
from stepsignal.adapters.torch.replay import TorchReplay
from stepsignal.staging.buffers import HostBuffers
from stepsignal.staging.controls import Staged, StagingControls, WrittenPart, failed_write
from stepsignal.support.memory import NoRoomError


class TorchSaving(TorchReplay, StagingControls):
    """A base of `TorchControls`, which gives it the state to be saved."""

    _has_checked_loading = False
    #: Whether the ranks take their states together, and so can agree on what to leave out.
    _saves_jointly = False

    def _states(self, names: list[str]) -> dict[str, Any]:
        raise NotImplementedError

    def snapshot_file_name(self) -> str:
        return "model.pt"

    def find_non_finite(self) -> dict[str, float] | None:
        trained = self._parts.trained_state()
        return None if trained is None else states.find_non_finite(trained)

    def save(self, path: str) -> None:
        torch.save(self._whole_state(), path)

    def copy_state(self, buffers: HostBuffers) -> Staged | None:
        try:
            copy = HostCopy(self._whole_state(), self._parts.trained_state(), buffers)
        except NotCopyableError:
            return None
        return Staged(lambda path: torch.save(copy.state(), path), copy.find_non_finite)

    def _whole_state(self) -> Any:
        return self._checked(shards.unspread(self._states(list(self._objects))))

    def save_part(self, path: str) -> None:
        from torch.distributed import checkpoint

        rest, sharded = self._split_state()
        checkpoint.save(sharded, checkpoint_id=shards.folder_of(path))
        if own_rank() == 0:
            torch.save(self._checked(rest), path)

    def begin_save_part(self, path: str, buffers: HostBuffers) -> Staged | None:
        rest, sharded = self._split_state()  # only this talks to the other ranks
        try:
            return self._take_part(rest, sharded, path, buffers)
        except Exception as error:
            return failed_write(error)

    def _take_part(
        self, rest: Any, sharded: dict[str, Any], path: str, buffers: HostBuffers
    ) -> Staged:
        """Copy this rank's part, or write it now if it cannot be copied."""
        from stepsignal.adapters.torch.shard_writer import OwnShards

        own = OwnShards(sharded)
        state = own.tensors_in(sharded), self._checked(rest) if own_rank() == 0 else None
        with suppress(NoRoomError, NotCopyableError):
            buffers.check_room(0)
            copy = HostCopy(state, self._parts.trained_state(), buffers)
            write = partial(_write_copy_of_part, own, copy)
            return Staged(write, copy.find_non_finite, _write_index)
        written = _write_part(own, state, path)
        return Staged(lambda path: written, finish=_write_index)

    def _split_state(self) -> tuple[Any, dict[str, Any]]:
        self._saves_jointly = True
        return shards.split(self._states(list(self._objects)))

    def _checked(self, state: Any) -> Any:
        """Return the state. The first time, make sure that a file with it could be loaded."""
        if not self._has_checked_loading:
            file = io.BytesIO()
            torch.save(_without_values(state), file)
            file.seek(0)
            load_tensors(file, "the state of the controls")
            self._has_checked_loading = True
        return state


def _without_values(state: Any) -> Any:
    """Return the state without its tensors, but for the smallest of each subclass of tensor."""
    smallest: dict[type, Any] = {}

    def dropped(where: object, leaf: Any) -> Any:
        if not torch.is_tensor(leaf):
            return leaf
        other = smallest.get(type(leaf))
        is_subclass = type(leaf) not in (torch.Tensor, torch.nn.Parameter)
        if is_subclass and (other is None or leaf.numel() < other.numel()):
            smallest[type(leaf)] = leaf
        return None

    return states.mapped(dropped, state), list(smallest.values())


def _write_copy_of_part(own: Any, copy: HostCopy, path: str) -> WrittenPart:
    return _write_part(own, copy.state(), path)


def _write_part(own: Any, state: tuple[Any, Any], path: str) -> WrittenPart:
    """Write this rank's shards, and on rank 0 all that is not sharded."""
    own_shards, rest = state
    if rest is not None:
        torch.save(rest, path)
    return own.write(own_shards, shards.folder_of(path))  # type: ignore[no-any-return]


def _write_index(path: str, notes: Sequence[bytes]) -> None:
    from stepsignal.adapters.torch.shard_writer import write_index

    write_index(shards.folder_of(path), notes)


def own_rank() -> int:
    return int(torch.distributed.get_rank()) if is_distributed() else 0
