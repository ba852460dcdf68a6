"""The sink that logs to Weights & Biases."""

from __future__ import annotations

import re
from typing import Any

from stepsignal.core.callback import Sink
from stepsignal.core.tracker import Tracker
from stepsignal.rows.window import Window
from stepsignal.sinks.dashboards.points import Points
from stepsignal.support.extras import require


class WandB(Sink):
    """Logs each number of the train and report rows to the active run, or to one of its own.

    Charts go by the key ``step``: W&B's own counter would drop a step that a resume repeats.
    """

    def __init__(self) -> None:
        require("wandb", extra="wandb")
        self._points = Points("W&B", _clean_name)
        self._own_id: str | None = None

    def __enter__(self) -> WandB:
        self._run: Any = None
        self._started = False
        self._defined: set[str] = set()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._started:
            self._run.finish(exit_code=int(error is not None))

    def on_window(self, tracker: Tracker, window: Window) -> None:
        for step, _, values in self._points.of(window):
            run = self._run or self._join_or_start()
            for name in values.keys() - self._defined:
                run.define_metric(name, step_metric="step")
                self._defined.add(name)
            run.log({"step": step, **values})

    def _join_or_start(self) -> Any:
        import wandb

        self._run = wandb.run
        if self._run is None:
            again: Any = {"id": self._own_id, "resume": "allow"} if self._own_id else {}
            self._run = wandb.init(**again)
            self._own_id, self._started = self._run.id, True
        return self._run

    def state_dict(self) -> dict[str, Any]:
        return {"run": self._own_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._own_id = state["run"]


def _clean_name(name: str) -> str:
    """W&B can query only such names, and keeps those with a leading underscore for itself."""
    clean = re.sub(r"[^A-Za-z0-9_/]", "_", name)
    return clean if clean[0].isalpha() else f"x{clean}"
