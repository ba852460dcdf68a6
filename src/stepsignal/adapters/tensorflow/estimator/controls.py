"""Lets actions work on an Estimator's newest checkpoint while no session is open."""

from __future__ import annotations

import os
from contextlib import contextmanager
from typing import Any, Iterator

from stepsignal.adapters.tensorflow.graph import v1
from stepsignal.adapters.tensorflow.session.hook_controls import HookControls
from stepsignal.core.progress import Progress


class EstimatorControls(HookControls):
    #: Whether a validation that is a run of its own may act on the newest checkpoint.
    is_open_to_validation = False

    def _newest_checkpoint(self) -> str | None:
        """Return the path of the checkpoint that may stand in for the session, if there is one."""
        saved = self._checkpoints
        if saved is None or saved.is_outdated or saved.tracker.step != saved.step or self._target:
            return None
        is_in_use = Progress.of(saved.tracker).is_training or self.is_open_to_validation
        path = v1.train.latest_checkpoint(os.path.dirname(saved.prefix)) or ""
        is_own = path.endswith(f"{os.path.basename(saved.prefix)}-{saved.step}")
        return path if is_in_use and is_own else None

    def _is_within_reach(self) -> bool:
        return self.session is not None or self._newest_checkpoint() is not None

    def save_state(self) -> None:
        """Write the tracker's state beside that checkpoint."""
        if self._checkpoints is not None and self._is_within_reach():
            self._checkpoints.save_state()

    @contextmanager
    def _reached(self) -> Iterator[Any]:
        """Without a session, open one on the CPU that holds the checkpoint, and save changes."""
        if self.session is not None or self._checkpoints is None:
            yield self.session
            return
        config = v1.ConfigProto(allow_soft_placement=True, device_count={"GPU": 0})
        config.graph_options.place_pruned_graph = True  # other ops may need an accelerator
        with v1.Session(graph=self._graph, config=config) as session:
            self._checkpoints.hook.saver().restore(session, self._newest_checkpoint())
            yield session
            if self._checkpoints.is_outdated:
                self._checkpoints.rewrite(session)
