"""A callback for ``fit``, ``evaluate`` and ``predict`` in Keras.

It supports Keras 3 on TensorFlow, PyTorch and JAX, and Keras 2.
"""

from stepsignal.support.extras import require

require("keras", extra="keras")

from stepsignal.adapters.keras.callback import TrackerCallback

__all__ = ["TrackerCallback"]
