"""Keeps the workers of data loaders from spoiling a save when a signal reaches the whole job.

Slurm, ``torchrun`` and a terminal's Ctrl-C all signal the workers too. The loop may need more
batches before its next safe point: to finish an accumulation or a validation, or until the other
ranks have heard of the signal. So a forked worker ignores a signal that its parent also has, and
ends when the parent does. A spawned worker dies, and its death is kept from cutting the step off.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from functools import lru_cache, partial
from time import monotonic, sleep
from types import FrameType
from typing import Any, Callable, Iterable

from stepsignal.process.handlers import Takeover, is_main_thread
from stepsignal.support.errors import logger

#: A launcher may signal a worker this long before it signals the parent.
_LEAD_SECONDS = 0.5
_POLL_SECONDS = 0.005
#: By module, the function with which a loader's worker installs its own handlers. Ours come after.
_PYTORCH_INSTALLER = "torch.utils.data._utils.signal_handling", "_set_worker_signal_handlers"
_INSTALLERS = dict([_PYTORCH_INSTALLER, ("mindspore._c_dataengine", "register_worker_handlers")])
#: The modules of the functions with which other loaders initialize a ``multiprocessing.Pool``.
_POOL_OWNERS = (
    "chainer.iterators.multiprocess_iterator",
    "keras.src.trainers.data_adapters.py_dataset_adapter",
    "keras.src.utils.data_utils",
    "tf_keras.src.utils.data_utils",
)


class Workers:
    """Tells forked workers whether this process holds a signal back, and hides their deaths."""

    def __init__(self) -> None:
        #: One byte, which forked workers share. It is 1 while this process holds a signal back.
        self._shared: Any = bytearray(1)
        self._sigchld: Takeover | None = None
        #: In a forked child, makes its `_WorkerSignals`. The argument is whether it is in a pool.
        self._take_over_signals: Callable[[bool], _WorkerSignals] | None = None
        self._is_hooked = False

    def set_holding(self, has_item_in_hand: bool) -> None:
        self._shared[0] = has_item_in_hand

    def before_fork(self) -> None:
        """Move the flag to shared memory, so that the child sees its later changes."""
        import mmap

        if isinstance(self._shared, bytearray):
            shared = mmap.mmap(-1, 1)
            shared[0], self._shared = self._shared[0], shared
        if "torch.utils.data" in sys.modules:
            _warn_if_lacking(*_PYTORCH_INSTALLER)

    def after_fork_in_child(self, signals: Iterable[signal.Signals]) -> None:
        """Make this child take the signals over if it turns out to be a loader's worker."""
        shared, self._shared, wanted = self._shared, bytearray(1), set(signals)
        self._take_over_signals = partial(_WorkerSignals, wanted, shared) if wanted else None
        if self._is_hooked or not wanted:
            return
        self._is_hooked = True
        for path, name in _INSTALLERS.items():
            module = sys.modules.get(path)
            if hasattr(module, name):
                setattr(module, name, partial(self._after_installer, getattr(module, name)))
        if "multiprocessing.pool" in sys.modules:
            sys.modules["multiprocessing.util"].register_after_fork(
                self, Workers._as_process_begins
            )

    def _after_installer(self, install: Callable[[], None]) -> None:
        """Let a loader's worker install its own handlers, and then take the signals over."""
        install()
        # MindSpore also has workers in threads, which cannot install handlers.
        if self._take_over_signals is not None and is_main_thread():
            self._take_over_signals(False)

    def _as_process_begins(self) -> None:
        """Take the signals over if this process is a worker in the pool of a known loader."""
        arguments = vars(sys.modules["multiprocessing"].current_process()).get("_args", ())
        modules = (getattr(argument, "__module__", "") for argument in arguments)
        if self._take_over_signals and any(module in _POOL_OWNERS for module in modules):
            self._take_over_signals(True)

    def hide_worker_deaths(self) -> None:
        """Take SIGCHLD over, to hide the death of a worker while a signal is held back.

        PyTorch's handler for SIGCHLD raises an error at whatever line the main thread is at.
        """
        current = signal.getsignal(signal.SIGCHLD)
        if callable(current) and current is not self._sigchld:
            self._sigchld = Takeover(signal.SIGCHLD, self._on_death)

    def close(self) -> None:
        takeover, self._sigchld = self._sigchld, None
        if takeover is not None:
            takeover.give_back()

    def _on_death(self, takeover: Takeover, frame: FrameType | None) -> None:
        """Call the previous handler of SIGCHLD, and drop its error if we hold a signal back.

        The signal may have reached the worker first, so this waits briefly before it raises.
        """
        try:
            takeover.pass_on(frame)
        except Exception:
            if not self._shared[0]:
                sleep(_LEAD_SECONDS)
            if not self._shared[0]:
                raise


@lru_cache(maxsize=None)  # so that it warns once
def _warn_if_lacking(path: str, name: str) -> None:
    if not hasattr(sys.modules.get(path), name):
        logger.warning(
            "a signal to the whole job will end the loaders' workers, and a step that still needs "
            "a batch is then not saved: stepsignal relies on %s.%s, which this release lacks",
            path,
            name,
        )


class _WorkerSignals:
    """A forked worker's handlers, which let a signal act only if the parent did not get it."""

    def __init__(self, signals: set[signal.Signals], parent_holds: Any, is_in_pool: bool) -> None:
        self._parent, self._parent_holds, self._is_in_pool = os.getppid(), parent_holds, is_in_pool
        self._reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        #: The signals that the thread has sent again, for the main thread to pass on.
        self._released: set[int] = set()
        wanted = (number for number in signals if signal.getsignal(number) != signal.SIG_IGN)
        self._takeovers: dict[int, Takeover] = {n: Takeover(n, self._on_signal) for n in wanted}
        threading.Thread(target=self._listen, daemon=True).start()

    def _on_signal(self, takeover: Takeover, frame: FrameType | None) -> None:
        """Ignore a signal in the worker's main thread, unless `_listen` has released it."""
        if takeover.number in self._released:
            self._released.remove(takeover.number)
            takeover.pass_on(frame)

    def _listen(self) -> None:
        """Decide for each signal whether the worker ignores it, exits, or passes it on.

        This runs in a thread, which hears the signal even while the worker is busy in native code.
        To pass a signal on, it sends it to the main thread again.
        """
        sent_again: list[int] = []
        for (number,) in iter(lambda: os.read(self._reader, 1), b""):
            takeover = self._takeovers.get(number)
            if number in sent_again:
                sent_again.remove(number)
            elif takeover and takeover.is_in_place:  # ``worker_init_fn`` may have replaced it
                parent_had_signal = self._wait_for_parent()
                is_from_loader = number == signal.SIGTERM and not self._is_in_pool
                if os.getppid() != self._parent:
                    os._exit(0)
                elif parent_had_signal:
                    continue  # the parent has survived it, and will end its workers itself
                elif takeover.kills or is_from_loader:
                    os._exit(0)  # as the loader's handler does when the parent ends a worker
                self._released.add(number)
                sent_again.append(number)
                signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _wait_for_parent(self) -> bool:
        """Wait while the parent holds a signal back, or may be about to. Return whether it did."""
        deadline, has_held = monotonic() + _LEAD_SECONDS, False
        while os.getppid() == self._parent:
            if self._parent_holds[0]:
                has_held = True
            elif has_held or monotonic() > deadline:
                break
            sleep(_POLL_SECONDS)
        return has_held
