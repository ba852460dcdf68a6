"""One module per framework. Importing one imports its framework."""

from stepsignal.adapters.base import Adapter

__all__ = ["Adapter"]
