"""TensorFlow: a hook for sessions and Estimator, and every step of an on-device loop."""

from stepsignal.support.extras import require

require("tensorflow", extra="tensorflow")

from stepsignal.adapters.tensorflow.data import curriculum, step_tensor
from stepsignal.adapters.tensorflow.hook import TrackerHook
from stepsignal.adapters.tensorflow.outfeed import Outfeed

__all__ = ["Outfeed", "TrackerHook", "curriculum", "step_tensor"]
