"""A callback for MindSpore's ``Model.train``, ``Model.eval`` and ``Model.fit``, and controls."""

from stepsignal.support.extras import require

require("mindspore", extra="mindspore")

from stepsignal.adapters.mindspore.callback import TrackerCallback
from stepsignal.adapters.mindspore.controls import MindSporeControls
from stepsignal.adapters.mindspore.group import DistributedGroup

__all__ = ["DistributedGroup", "MindSporeControls", "TrackerCallback"]
