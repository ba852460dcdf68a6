"""The sink that logs to MLflow."""

from __future__ import annotations

import os
import threading
from typing import Any, Mapping

from stepsignal.core.callback import Sink
from stepsignal.core.protocols import ProtectsParent, WatchesTrainingThread
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.resumes import Resumes
from stepsignal.rows.window import Window
from stepsignal.sinks.dashboards.mlflow_run import RunWriter, StoreNames, sent_tag
from stepsignal.sinks.dashboards.names import Names, in_ascii, shortened
from stepsignal.sinks.dashboards.points import Points, is_idle
from stepsignal.support.errors import logger
from stepsignal.support.extras import require
from stepsignal.support.stops import DIVERGED, FAILED, FINISHED, INTERRUPTED
from stepsignal.tracker import Tracker

_STATUSES = {FINISHED: "FINISHED", INTERRUPTED: "KILLED", FAILED: "FAILED", DIVERGED: "FAILED"}
_RUN_TAG = "stepsignal.run_id"


class MLflow(WatchesTrainingThread, Sink, ProtectsParent):
    """Logs the config, and the numbers and media of train and report rows, drawn against ``x``.

    They go to MLflow's active run, or else to a run that this sink starts.

    A resumed tracker continues the run that it had started. Steps that are trained again keep their
    first values. A changed config key becomes the tag ``config.<key>``, and parameters are cut to
    5,000 characters. Histograms and texts are artifacts under ``histograms/`` and ``texts/``.

    The tag ``stepsignal.state`` says how the run ended. A run that this sink has started also gets
    the status FINISHED, KILLED or FAILED.

    A name that MLflow cannot take is changed, and the log says to what. A local file store keeps
    names as paths, so it cannot have both "loss" and "loss/aux". This sink renames such values, but
    cannot tell whether a server uses a file store. So run a server on a database.
    """

    def __init__(self, x: str = "step") -> None:
        require("mlflow", extra="mlflow")
        self._points = Points("MLflow", x, whole=True)
        self._metrics = StoreNames()
        self._media = Names("MLflow", _file_name)
        self._own_run_id: str | None = None
        #: The tracker's run that the sink's own run belongs to. It is None right after a load.
        self._tracker_run_id: str | None = None

    def __enter__(self) -> MLflow:
        import mlflow

        self._mlflow: Any = mlflow
        self._client = mlflow.MlflowClient()
        self._users_run_id: str | None = None
        self._writer: RunWriter | None = None
        self._has_started_run = False
        self._start_lock = threading.Lock()  # in MLflow 2.16, threads share the active run
        self._notice_users_run()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._writer is None:
            return
        outcome = self._outcome.given(error)
        self._writer.log_outcome(outcome)
        if not self._has_started_run:
            return
        status = _STATUSES[outcome.state]
        active = self._mlflow.active_run()
        if active is not None and active.info.run_id == self._own_run_id:
            self._mlflow.end_run(status)
        else:
            self._client.set_terminated(self._own_run_id, status)

    def watch_training_thread(self, tracker: Tracker) -> None:
        if self._users_run_id is None:
            self._notice_users_run()

    def on_window(self, tracker: Tracker, window: Window) -> None:
        points = list(self._points.of(window))
        if points:
            self.watch_training_thread(tracker)
            writer = self._open_run(tracker)
            writer.log_config(self._points.new_config(tracker))
            writer.log_points(points)

    def on_end(self, tracker: Tracker) -> None:
        if tracker.phase == "train" and tracker.config and not is_idle(tracker):
            self.watch_training_thread(tracker)
            self._open_run(tracker).log_config(self._points.new_config(tracker))

    def state_dict(self) -> dict[str, Any]:
        names = {"names": self._metrics.changed(), "media": self._media.changed()}
        return {"run": self._own_run_id, **names, **self._points.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._own_run_id, self._tracker_run_id = state["run"], None
        self._metrics.restore(state.get("names", {}))
        self._media.restore(state.get("media", {}))
        self._points.load_state_dict(state)

    def why_unable_to_branch(self, parent: Mapping[str, Any]) -> str | None:
        self._notice_users_run()
        run_id = self._users_run_id or os.environ.get("MLFLOW_RUN_ID")
        if run_id and sent_tag(parent.get("run_id")) in self._client.get_run(run_id).data.tags:
            return (
                f"MLflow's run {run_id} is the parent's; start a new run for the branch, or leave "
                "that to MLflow() and unset MLFLOW_RUN_ID"
            )
        return None

    def _notice_users_run(self) -> None:
        """Remember the active run, unless it is this sink's own or is nested in that.

        Each thread has its own active run, and the user's may end before a window comes.
        """
        run = self._mlflow.active_run()
        if run is None:
            return
        parent = run.data.tags.get("mlflow.parentRunId")
        with self._start_lock:
            if not (self._has_started_run and self._own_run_id in (run.info.run_id, parent)):
                self._users_run_id = run.info.run_id

    def _open_run(self, tracker: Tracker) -> RunWriter:
        """Return the writer for the user's run, or else for the sink's own.

        The sink's own run starts only here, once a resume has said which one to continue.
        """
        self._outcome = RunOutcome.of(tracker)
        if self._users_run_id is None and not self._has_started_run:
            self._find_own_run(tracker)
            saved_id = self._own_run_id if self._can_continue_own_run() else None
            with self._start_lock:
                run = self._mlflow.start_run(run_id=saved_id, tags={_RUN_TAG: tracker.run_id})
                self._own_run_id, self._tracker_run_id = run.info.run_id, tracker.run_id
                self._has_started_run = True
        run_id = self._users_run_id or self._own_run_id
        if self._writer is None or (self._writer.run_id != run_id and self._users_run_id):
            self._writer = RunWriter(
                self._client, run_id, tracker.run_id, self._metrics, self._media
            )
            self._points.send_config_again()
        return self._writer

    def _find_own_run(self, tracker: Tracker) -> None:
        """Find the MLflow run that this sink has already started for the tracker's run, if any."""
        if self._tracker_run_id not in (None, tracker.run_id):
            self._own_run_id = None  # this sink has served another tracker
        if self._own_run_id is None and Resumes.of(tracker).loaded_step is not None:
            # The snapshot may be from before the first rows, when there was no run yet.
            query = f"tags.`{_RUN_TAG}` = '{tracker.run_id}'"
            found = self._mlflow.search_runs(
                filter_string=query, max_results=1, output_format="list"
            )
            self._own_run_id = found[0].info.run_id if found else None

    def _can_continue_own_run(self) -> bool:
        if self._own_run_id is None:
            return False
        try:
            if self._client.get_run(self._own_run_id).info.lifecycle_stage == "active":
                return True
        except self._mlflow.exceptions.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        logger.warning(
            "MLflow's run %s was deleted, so this goes on in a new one", self._own_run_id
        )
        return False


def _file_name(name: str) -> str:
    return shortened(in_ascii(name, r"[^A-Za-z0-9_-]"), 120)
