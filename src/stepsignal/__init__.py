"""Write a training callback once, run it under any framework, and see every step."""

from stepsignal.actions.stop import StopOnNonFinite
from stepsignal.core.callback import Callback, Sink, when
from stepsignal.core.tracker import Tracker
from stepsignal.core.triggers import At, Every, Trigger
from stepsignal.core.window import Window
from stepsignal.progress.ascend import AscendEnvironment
from stepsignal.sinks.history import History
from stepsignal.sinks.jsonlines import JsonLines
from stepsignal.sinks.log import Log
from stepsignal.sinks.output import Output
from stepsignal.sinks.progress_bar import ProgressBar
from stepsignal.sinks.runfile.reader import read_run

__version__ = "0.1.0"

__all__ = [
    "AscendEnvironment",
    "At",
    "Callback",
    "Every",
    "History",
    "JsonLines",
    "Log",
    "Output",
    "ProgressBar",
    "Sink",
    "StopOnNonFinite",
    "Tracker",
    "Trigger",
    "Window",
    "read_run",
    "when",
]
