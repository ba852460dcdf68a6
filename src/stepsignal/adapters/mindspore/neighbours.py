"""Resumes the other callbacks of a ``Model``, and refuses an action that they would undo."""

from __future__ import annotations

import json
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator

import mindspore as ms
from mindspore import ops
from mindspore.train import EarlyStopping, LearningRateScheduler, ReduceLROnPlateau

from stepsignal.adapters.hooking import add_to_snapshots, wrap_controls
from stepsignal.adapters.mindspore import internals

_PATIENCE = ("best", "wait", "cooldown_counter")


class Neighbours:
    """The other callbacks of one training."""

    def __init__(self, params: Any) -> None:
        self._params = params
        self._callbacks = params.get("list_callback") or []
        kinds = (EarlyStopping, ReduceLROnPlateau)
        with_patience = [callback for callback in self._callbacks if isinstance(callback, kinds)]
        self._with_patience = {
            f"{type(callback).__name__}({callback.monitor})": callback for callback in with_patience
        }

    def attach(self, controls: Any, undo: ExitStack) -> None:
        """Make the controls save the callbacks' patience, and refuse to scale a scheduled rate."""
        wrap_controls(undo, controls, scale=self._scale)
        if self._with_patience:
            add_to_snapshots(undo, controls, save=self._save_patience, load=self.load_patience)

    def _scale(self, original: Callable[[str, float], None], name: str, factor: float) -> None:
        is_scheduled = any(
            isinstance(callback, LearningRateScheduler) for callback in self._callbacks
        )
        if is_scheduled and name.rpartition(".")[2] in ("lr", "learning_rate"):
            raise ValueError(
                f"LearningRateScheduler would overwrite {name!r}; put the decay into its function"
            )
        original(name, factor)

    def _save_patience(self, path: str) -> None:
        states = {
            label: {
                name: float(getattr(callback, name))
                for name in _PATIENCE
                if hasattr(callback, name)
            }
            for label, callback in self._with_patience.items()
        }
        _patience_file(path).write_text(json.dumps(states))

    def load_patience(self, path: str) -> None:
        file = _patience_file(path)
        states = json.loads(file.read_text()) if file.exists() else {}
        for label, callback in self._with_patience.items():
            for name in states.get(label, {}).keys() & _PATIENCE:
                convert = float if name == "best" else int
                setattr(callback, name, convert(states[label][name]))

    def skip_to(self, batches: int) -> None:
        """Set MindSpore's and the callbacks' step counts as if ``batches`` had been trained on."""
        self._params.cur_step_num = batches
        for callback in self._callbacks:
            internals.skip_intervals(callback, self._params)

    @contextmanager
    def keeping_rate(self) -> Iterator[None]:
        """Restore the learning rate after the block.

        A resumed epoch begins for the second time, and a scheduler has already changed the rate for
        it.
        """
        rate = getattr(self._params.get("optimizer"), "learning_rate", None)
        before = ms.Tensor(rate.asnumpy().copy()) if isinstance(rate, ms.Parameter) else None
        yield
        if before is not None:
            ops.assign(rate, before)


def _patience_file(path: str) -> Path:
    return Path(f"{path}.patience.json")
