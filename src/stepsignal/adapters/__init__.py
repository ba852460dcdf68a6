"""The adapters, one module per framework. Importing an adapter imports its framework."""

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.loop import TrainerLoop

__all__ = ["Adapter", "TrainerLoop"]
