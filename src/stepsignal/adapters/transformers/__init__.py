"""Hugging Face transformers: a callback for ``Trainer``."""

from stepsignal.support.extras import require

require("transformers", extra="transformers")

from stepsignal.adapters.transformers.callback import TrackerCallback

__all__ = ["TrackerCallback"]
