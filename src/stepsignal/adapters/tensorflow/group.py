"""A process group for the workers of a ``tf.distribute`` strategy."""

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

_POLL_SECONDS = 2.0  # between two checks that the sender is alive
_DISCONNECT_SECONDS = 5.0  # how long rank 0 waits for the others when it disconnects
_roll_calls = count()  # the same on every worker
_connected: list[DistributedGroup] = []


class DistributedGroup(KeyedPointToPointGroup):
    """The process group of the workers of a ``MultiWorkerMirroredStrategy``.

    Under any other strategy it holds only this process. It talks through TensorFlow's
    coordination service, so it never waits for a device.

    Reading a variable that is synced on read is a collective, so every worker must record it.
    """

    def __init__(self, strategy: Any) -> None:
        if not hasattr(strategy, "num_replicas_in_sync"):
            raise TypeError(f"strategy must be a tf.distribute strategy, got {strategy!r}")
        self._rank, self._size = internals.rank_and_size(strategy)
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
        self._awaited: set[int] = set()  # the ranks that may not have read our last message
        _connected.append(self)

    def disconnect(self) -> None:
        _connected.remove(self)
        awaited = sorted(self._awaited)
        deadline = monotonic() + _DISCONNECT_SECONDS
        with suppress(RuntimeError, tf.errors.OpError):  # the service has gone with rank 0
            super().disconnect()
            if self.rank == 0:
                # The service ends with this process, so give the others time to read from it.
                for peer in awaited:
                    _read(self._next_key(peer, 0), deadline - monotonic())

    def _send(self, to: int, data: bytes) -> None:
        text = b64encode(data).decode()  # the service takes only text
        try:
            internals.eager_context().set_config_key_value(self._next_key(self.rank, to), text)
        except tf.errors.OpError as error:
            raise _gone(0) from error
        self._awaited.add(to)

    def _receive(self, sender: int) -> bytes:
        key, service = self._next_key(sender, self.rank), internals.eager_context()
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
    """Return whether every worker calls this in time and is willing to join the group.

    All the workers that call it get the same answer.
    """
    service = internals.eager_context()
    prefix = f"stepsignal/roll/{next(_roll_calls)}"
    service.set_config_key_value(f"{prefix}/{group.rank}", str(is_willing))
    deadline = monotonic() + seconds
    answers = (_read(f"{prefix}/{rank}", deadline - monotonic()) for rank in range(group.size))
    all_agree = is_willing and all(answer == "True" for answer in answers)
    with suppress(tf.errors.AlreadyExistsError):  # the first worker to decide does so for all
        service.set_config_key_value(f"{prefix}/verdict", str(all_agree))
    return bool(service.get_config_key_value(f"{prefix}/verdict") == "True")


def _read(key: str, seconds: float) -> str | None:
    """Return the value of a key, or None if it is not set within ``seconds``."""
    try:  # a timeout of 0 would wait for ever
        return str(internals.eager_context().get_config_key_value(key, max(1, int(seconds * 1000))))
    except tf.errors.DeadlineExceededError:
        return None


def _gone(rank: int) -> RuntimeError:
    return RuntimeError(f"another rank has failed or left the run: rank {rank} does not answer")
