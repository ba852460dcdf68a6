"""TensorFlow: a hook for sessions and Estimator, and tools for hand-written loops."""

from stepsignal.support.extras import require

require("tensorflow", extra="tensorflow")

from stepsignal.adapters.tensorflow.data import curriculum, step_tensor
from stepsignal.adapters.tensorflow.eager.controls import TensorFlowControls
from stepsignal.adapters.tensorflow.group import DistributedGroup
from stepsignal.adapters.tensorflow.hook import TrackerHook
from stepsignal.adapters.tensorflow.outfeed import Outfeed
from stepsignal.adapters.tensorflow.session.controls import SessionControls

__all__ = [
    "DistributedGroup",
    "Outfeed",
    "SessionControls",
    "TensorFlowControls",
    "TrackerHook",
    "curriculum",
    "step_tensor",
]
