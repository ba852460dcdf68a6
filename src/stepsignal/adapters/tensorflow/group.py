"""A group on a ``tf.distribute`` strategy."""

from __future__ import annotations

from base64 import b64decode, b64encode
from contextlib import suppress
from itertools import count
from time import monotonic
from typing import Any

import tensorflow as tf

from stepsignal.adapters.tensorflow import internals
from stepsignal.groups.point_to_point import KeyedPointToPointGroup
from stepsignal.process.rank import process_rank

_POLL_SECONDS = 2.0  # between two looks at whether the sender is alive
_PARTING_SECONDS = 5.0
_roll_calls = count()  # the same on every worker
_connected: list[DistributedGroup] = []


class DistributedGroup(KeyedPointToPointGroup):
    """The workers of a ``MultiWorkerMirroredStrategy``; under another strategy, this one alone.

    It talks through TensorFlow's coordination service, so it never waits for a device.
    """

    def __init__(self, strategy: Any) -> None:
        if not hasattr(strategy, "num_replicas_in_sync"):
            raise TypeError(f"strategy must be a tf.distribute strategy, got {strategy!r}")
        self._rank, self._size = internals.place_among_workers(strategy)
        if self._size > 1:
            self._jobs = internals.coordinated_jobs()

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    def connect(self) -> None:
        super().connect()
        self._awaited: set[int] = set()  # those that may not have read our last message
        _connected.append(self)

    def disconnect(self) -> None:
        _connected.remove(self)
        awaited, deadline = sorted(self._awaited), monotonic() + _PARTING_SECONDS
        with suppress(RuntimeError, tf.errors.OpError):  # the service has gone with rank 0
            super().disconnect()
            # It will go with this process, so the others get a moment to fetch what is theirs.
            for peer in awaited if self.rank == 0 else ():
                _read(self._next_key(peer, 0), deadline - monotonic())

    def _send(self, to: int, data: bytes) -> None:
        text = b64encode(data).decode()  # the service takes only text
        try:
            internals.coordinator().set_config_key_value(self._next_key(self.rank, to), text)
        except tf.errors.OpError as error:
            raise _gone(0) from error
        self._awaited.add(to)

    def _receive(self, sender: int) -> bytes:
        key, service = self._next_key(sender, self.rank), internals.coordinator()
        self._awaited.discard(sender)
        try:
            text = _read(key, _POLL_SECONDS)
            while text is None:
                if service.get_task_states(self._jobs)[sender] is not None:
                    raise _gone(sender)
                text = _read(key, _POLL_SECONDS)
        except tf.errors.OpError as error:
            raise _gone(sender) from error
        with suppress(tf.errors.OpError):
            service.delete_config_key_value(key)
        return b64decode(text)


def is_connected() -> bool:
    return bool(_connected)


def own_rank() -> int:
    return _connected[-1].rank if _connected else process_rank()


def roll_call(group: DistributedGroup, is_willing: bool, seconds: float) -> bool:
    """Whether every worker calls this in time, and is willing. All that call it get one answer."""
    service, prefix = internals.coordinator(), f"stepsignal/roll/{next(_roll_calls)}"
    service.set_config_key_value(f"{prefix}/{group.rank}", str(is_willing))
    deadline = monotonic() + seconds
    answers = (_read(f"{prefix}/{rank}", deadline - monotonic()) for rank in range(group.size))
    verdict = is_willing and all(answer == "True" for answer in answers)
    with suppress(tf.errors.AlreadyExistsError):  # the first verdict holds
        service.set_config_key_value(f"{prefix}/verdict", str(verdict))
    return bool(service.get_config_key_value(f"{prefix}/verdict") == "True")


def _read(key: str, seconds: float) -> str | None:
    try:  # a timeout of 0 would mean none
        return str(internals.coordinator().get_config_key_value(key, max(1, int(seconds * 1000))))
    except tf.errors.DeadlineExceededError:
        return None


def _gone(rank: int) -> RuntimeError:
    return RuntimeError(f"another rank has failed or left the run: rank {rank} does not answer")
