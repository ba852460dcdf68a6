"""TensorFlow: a hook for sessions and Estimator, and tools for hand-written loops."""

from stepsignal.support.extras import require

require("tensorflow", extra="tensorflow")

from stepsignal.adapters.tensorflow.controls import TensorFlowControls
from stepsignal.adapters.tensorflow.data import curriculum, step_tensor
from stepsignal.adapters.tensorflow.group import DistributedGroup
from stepsignal.adapters.tensorflow.hook import TrackerHook
from stepsignal.adapters.tensorflow.outfeed import Outfeed

__all__ = [
    "DistributedGroup",
    "Outfeed",
    "TensorFlowControls",
    "TrackerHook",
    "curriculum",
    "step_tensor",
]
