"""The sink that logs metrics to MLflow."""

from __future__ import annotations

import re
from typing import Any

from stepsignal.core.callback import Sink
from stepsignal.core.tracker import Tracker
from stepsignal.rows.window import Window
from stepsignal.sinks.dashboards.points import Points
from stepsignal.support.extras import require

_MOST_METRICS_PER_CALL = 1000
_LONGEST_NAME = 245  # MLflow's 250, less room for a number that tells two apart


class MLflow(Sink):
    """Logs each number of the train and report rows to the active run, or to one of its own."""

    def __init__(self) -> None:
        require("mlflow", extra="mlflow")
        self._points = Points("MLflow", _clean_name)
        self._own_id: str | None = None

    def __enter__(self) -> MLflow:
        import mlflow

        self._client = mlflow.MlflowClient()
        self._run = mlflow.active_run()  # now, because each thread has its own
        self._started = False
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        import mlflow

        if not self._started:
            return
        status = "FINISHED" if error is None else "FAILED"
        active = mlflow.active_run()
        if active is not None and active.info.run_id == self._own_id:
            mlflow.end_run(status)
        else:
            self._client.set_terminated(self._own_id, status)

    def on_window(self, tracker: Tracker, window: Window) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, int(time * 1000), step)
            for step, time, values in self._points.of(window)
            for name, value in values.items()
        ]
        for start in range(0, len(metrics), _MOST_METRICS_PER_CALL):
            self._client.log_batch(self._run_id(), metrics[start : start + _MOST_METRICS_PER_CALL])

    def _run_id(self) -> Any:
        """Its own run starts only now, when a resume has said which one to go on with."""
        import mlflow

        self._run = self._run or mlflow.active_run()
        if self._run is None:
            self._run = mlflow.start_run(run_id=self._own_id)
            self._own_id, self._started = self._run.info.run_id, True
        return self._run.info.run_id

    def state_dict(self) -> dict[str, Any]:
        return {"run": self._own_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._own_id = state["run"]


def _clean_name(name: str) -> str:
    parts = re.sub(r"[^/\w.\- ]", "_", name)[:_LONGEST_NAME].split("/")
    return "/".join(re.sub(r"^(\.$|\.\.|$)", "_", part) for part in parts)
