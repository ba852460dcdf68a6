"""MindSpore: a callback for ``Model.train``, ``Model.eval`` and ``Model.fit``."""

from stepsignal.support.extras import require

require("mindspore", extra="mindspore")

from stepsignal.adapters.mindspore.callback import TrackerCallback

__all__ = ["TrackerCallback"]
