"""Lightning: a callback for ``Trainer``."""

from stepsignal.support.extras import require

require("lightning", extra="lightning")

from stepsignal.adapters.lightning.callback import TrackerCallback

__all__ = ["TrackerCallback"]
