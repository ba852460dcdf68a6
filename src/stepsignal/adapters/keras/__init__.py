"""Keras 3: a callback for ``fit`` and ``evaluate``, on TensorFlow, PyTorch and JAX."""

from stepsignal.support.extras import require

require("keras", extra="keras")

from stepsignal.adapters.keras.callback import TrackerCallback

__all__ = ["TrackerCallback"]
