"""Lightning: a callback for the ``Trainer`` of ``lightning.pytorch`` or ``pytorch_lightning``."""

from stepsignal.adapters.lightning import packages  # noqa: F401 - it names the missing extra
from stepsignal.adapters.lightning.callback import TrackerCallback

__all__ = ["TrackerCallback"]
