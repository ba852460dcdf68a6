"""The adapters, one module per framework. Importing an adapter imports its framework."""

from stepsignal.adapters.base import Adapter

__all__ = ["Adapter"]
