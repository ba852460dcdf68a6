"""The sink that logs to Weights & Biases."""

from __future__ import annotations

import html
import io
import os
import threading
from typing import Any, Mapping

from stepsignal.core.callback import Sink
from stepsignal.core.protocols import ProtectsParent, WatchesTrainingThread, label_of
from stepsignal.layers.outcome import RunOutcome
from stepsignal.rows.media import Histogram, Image, Text
from stepsignal.rows.window import Window
from stepsignal.sinks.dashboards.names import Names, in_ascii, shortened, writable
from stepsignal.sinks.dashboards.points import Point, Points, is_idle
from stepsignal.sinks.dashboards.sent import Sent
from stepsignal.sinks.dashboards.wandb_history import History
from stepsignal.sinks.dashboards.wandb_run import Connection
from stepsignal.support.errors import logger
from stepsignal.support.extras import require
from stepsignal.tracker import Tracker

_LONGEST_FILE_NAME = 150
_ARTIFACT_PREFIXES = ("wandb-artifact://", "artifactVersion")


class WandB(WatchesTrainingThread, Sink, ProtectsParent):
    """Logs the config, and the numbers and media of train and report rows, drawn against ``x``.

    They go to W&B's active run, or else to a run that this sink starts. Charts are never drawn
    against W&B's own counter, which would drop a step that a resume repeats.

    Call ``wandb.finish()`` only after the tracker has closed. Steps that are trained again keep
    their first values. The summary's ``stepsignal/state`` says how the run ended. A run that this
    sink has started also gets an exit code: 0 if it has finished, 255 if it was interrupted, and
    otherwise 1.

    W&B drops what is logged for a ``step=`` below its counter, which every row moves on. So once
    you call ``wandb.log(..., step=i)``, the tracker's rows wait, and one is sent with each of
    yours. ``i`` must be the tracker's step or one less. The remaining rows are sent when the
    tracker closes, and after that you must log without ``step=``. Leave the key "step" to the
    tracker.
    """

    def __init__(self, x: str = "step") -> None:
        require("wandb", extra="wandb")
        self._points = Points("W&B", x)
        self._names = Names("W&B", _clean_name)
        self._own_run_id: str | None = None
        #: The tracker's run that the sink's own run belongs to. It is None right after a load.
        self._tracker_run_id: str | None = None
        self._own_config_keys: set[str] = set()  # the keys that this sink has set

    def __enter__(self) -> WandB:
        import wandb

        self._connection = Connection(wandb)
        self._history: History | None = None
        self._sent: Sent | None = None
        self._outcome: RunOutcome | None = None  # set once something has been sent
        self._defined: set[str] = set()
        # Inside a `Background`, `watch_training_thread` runs beside the other methods.
        self._lock = threading.Lock()
        self._training_thread = threading.get_ident()
        self._points.send_config_again()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        history = self._history
        if history is not None and history.is_behind and self._connection.is_open():
            history.send(self._points.step, may_wait=False)
            history.commit_open_row()
        if self._outcome is not None:
            self._connection.close(self._outcome.given(error))

    def watch_training_thread(self, tracker: Tracker) -> None:
        self._connection.find_active_run()
        history = self._history
        if history is not None and history.is_behind and self._lock.acquire(blocking=False):
            try:
                if self._connection.is_open():
                    history.send(tracker.step)
            finally:
                self._lock.release()

    def on_window(self, tracker: Tracker, window: Window) -> None:
        points = list(self._points.of(window))
        if not points:
            return
        with self._lock:
            if not self._open_run(tracker):
                return
            self._update_config(tracker)
            x_key = self._names.of(self._points.x_name)
            self._history = self._history or History(self._connection.run, x_key)
            sent = self._sent = self._sent or Sent(
                self._connection.read_note(_note_name(tracker.run_id))
            )
            for point in points:
                numbers, media = sent.new_in(point, point.numbers), sent.new_in(point, point.media)
                if numbers or media:
                    self._history.add(
                        self._row(point._replace(numbers=numbers, media=media), x_key)
                    )
                sent.add(point)
            # Sending from another thread would race with the user's calls for W&B's counter.
            if threading.get_ident() == self._training_thread or not self._history.is_shared:
                self._history.send(tracker.step)
            self._connection.write_note(_note_name(tracker.run_id), sent.note())

    def on_end(self, tracker: Tracker) -> None:
        with self._lock:
            is_first = self._history is None and not is_idle(tracker)
            if tracker.phase == "train" and tracker.config and is_first and self._open_run(tracker):
                self._update_config(tracker)

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            if self._history is not None and self._history.is_behind and self._connection.is_open():
                self._history.commit_open_row()
        own = {
            "run": self._own_run_id,
            "names": self._names.changed(),
            "keys": sorted(self._own_config_keys),
        }
        return {**own, **self._points.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._own_run_id, self._tracker_run_id = state["run"], None
        self._names.restore(state.get("names", {}))
        self._own_config_keys.update(state.get("keys", ()))
        self._points.load_state_dict(state)

    def why_unable_to_branch(self, parent: Mapping[str, Any]) -> str | None:
        connection = self._connection
        connection.find_active_run()
        run_id = os.environ.get("WANDB_RUN_ID") if connection.run is None else connection.run.id
        started_by_parent = parent["callbacks"].get(label_of(self), {}).get("run")
        has_parents_rows = connection.run is not None and connection.read_note(
            _note_name(parent.get("run_id"))
        )
        if has_parents_rows or (run_id and run_id == started_by_parent):
            return (
                f"W&B's run {run_id} is the parent's; start a run with a new id for the branch, or "
                "leave that to WandB() and unset WANDB_RUN_ID"
            )
        return None

    def _open_run(self, tracker: Tracker) -> bool:
        """Find the active run or start one, and return False if it is already finished.

        The sink's own run starts only here, once a resume has said which one to continue.
        """
        self._connection.find_active_run()
        if self._connection.run is None:
            saved_id = self._own_run_id if self._tracker_run_id in (None, tracker.run_id) else None
            # The tracker's id serves too, since a snapshot may be from before the first rows.
            own_id = saved_id or os.environ.get("WANDB_RUN_ID") or tracker.run_id
            self._own_run_id = self._connection.start_run(own_id)
            self._tracker_run_id = tracker.run_id
        self._outcome = RunOutcome.of(tracker)
        return self._connection.is_open()

    def _update_config(self, tracker: Tracker) -> None:
        stored = self._connection.run.config
        for name, value in self._points.new_config(tracker).items():
            key = "x_wandb" if name == "_wandb" else writable(name).strip("-")
            if key in stored and key not in self._own_config_keys:
                if stored[key] != value:
                    logger.warning("W&B's run has another value for %r, which stays", key)
                continue
            stored.update({key: _quote_artifacts(value)}, allow_val_change=True)
            self._own_config_keys.add(key)

    def _row(self, point: Point, x_key: str) -> dict[str, Any]:
        row: dict[str, Any] = {
            self._names.of(name): number for name, number in point.numbers.items()
        }
        for name, media in point.media.items():
            row[self._names.of(shortened(name, _LONGEST_FILE_NAME))] = self._convert(media)
        for key in row.keys() - self._defined - {x_key}:
            self._connection.run.define_metric(key, step_metric=x_key)
            self._defined.add(key)
        return {"step": point.step, **row, x_key: point.x}

    def _convert(self, value: Image | Histogram | Text) -> Any:
        if isinstance(value, Histogram):
            return self._connection.wandb.Histogram(np_histogram=(value.counts, value.edges))
        if isinstance(value, Image):
            import PIL.Image  # W&B would rescale a dark array

            return self._connection.wandb.Image(PIL.Image.open(io.BytesIO(value.png())))
        text = html.escape(value).encode("ascii", "xmlcharrefreplace").decode()
        return self._connection.wandb.Html(
            f'<pre style="white-space: pre-wrap">{text}</pre>', inject=False
        )


def _note_name(run_id: str | None) -> str:
    """Return the name of the note that tells what earlier starts have sent (see `Sent`)."""
    return f"stepsignal-sent-{run_id}"


def _quote_artifacts(value: Any) -> Any:
    """Quote the texts that W&B would take for artifacts, and ask its server for even offline."""
    if isinstance(value, dict):
        return {key: _quote_artifacts(item) for key, item in value.items()}
    is_artifact = isinstance(value, str) and value.startswith(_ARTIFACT_PREFIXES)
    return f"'{value}'" if is_artifact else value


def _clean_name(name: str) -> str:
    """Return a name that W&B can query, without the leading underscore that it reserves."""
    clean = in_ascii(name, r"[^A-Za-z0-9_/]")
    return clean if clean[0].isalpha() else f"x{clean}"
