"""The other callbacks of a ``Model``, which must go on after a resume and may undo an action."""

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
    def __init__(self, params: Any) -> None:
        self._params, self._callbacks = params, params.get("list_callback") or []
        kinds = (EarlyStopping, ReduceLROnPlateau)
        patient = [one for one in self._callbacks if isinstance(one, kinds)]
        self._patient = {f"{type(one).__name__}({one.monitor})": one for one in patient}

    def attach(self, controls: Any, undo: ExitStack) -> None:
        wrap_controls(undo, controls, scale=self._scale)
        if self._patient:
            add_to_snapshots(undo, controls, save=self._save_patience, load=self.load_patience)

    def _scale(self, original: Callable[[str, float], None], name: str, factor: float) -> None:
        is_scheduled = any(isinstance(one, LearningRateScheduler) for one in self._callbacks)
        if is_scheduled and name.rpartition(".")[2] in ("lr", "learning_rate"):
            raise ValueError(
                f"LearningRateScheduler would overwrite {name!r}; put the decay into its function"
            )
        original(name, factor)

    def _save_patience(self, path: str) -> None:
        states = {
            label: {name: float(getattr(one, name)) for name in _PATIENCE if hasattr(one, name)}
            for label, one in self._patient.items()
        }
        _patience_file(path).write_text(json.dumps(states))

    def load_patience(self, path: str) -> None:
        file = _patience_file(path)
        states = json.loads(file.read_text()) if file.exists() else {}
        for label, one in self._patient.items():
            for name in states.get(label, {}).keys() & _PATIENCE:
                setattr(one, name, (float if name == "best" else int)(states[label][name]))

    def skip_to(self, batches: int) -> None:
        """Make their count that of a run which has trained on so many."""
        self._params.cur_step_num = batches
        for one in self._callbacks:
            internals.skip_intervals(one, self._params)

    @contextmanager
    def keeping_rate(self) -> Iterator[None]:
        """Around the second begin of an epoch, for which a scheduler has already acted."""
        rate = getattr(self._params.get("optimizer"), "learning_rate", None)
        before = ms.Tensor(rate.asnumpy().copy()) if isinstance(rate, ms.Parameter) else None
        yield
        if before is not None:
            ops.assign(rate, before)


def _patience_file(path: str) -> Path:
    return Path(f"{path}.patience.json")
