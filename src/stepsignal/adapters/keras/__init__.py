"""Keras 3 on TensorFlow, PyTorch and JAX, and Keras 2: a callback for its three loops."""

from stepsignal.support.extras import require

require("keras", extra="keras")

from stepsignal.adapters.keras.callback import TrackerCallback

__all__ = ["TrackerCallback"]
