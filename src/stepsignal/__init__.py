"""Write a training callback once, run it under any framework, and see every step."""

from importlib import import_module
from typing import TYPE_CHECKING

from stepsignal.arrays.holders import register_array_type
from stepsignal.controls import Controls
from stepsignal.core.callback import Callback, Sink, when
from stepsignal.core.monitor import Monitor
from stepsignal.core.trigger import Every, Trigger
from stepsignal.groups.group import Group
from stepsignal.rows.rules import Weighted
from stepsignal.rows.window import Window

if TYPE_CHECKING:
    from stepsignal.actions.action import Action
    from stepsignal.actions.decay import Decay
    from stepsignal.actions.restore import RestoreWeights
    from stepsignal.actions.resume import Resume
    from stepsignal.actions.rollback import Rollback
    from stepsignal.actions.snapshot import Snapshot
    from stepsignal.actions.stop import StopOnNonFinite, StopWhen
    from stepsignal.monitors.averages import Averages
    from stepsignal.monitors.memory import Memory
    from stepsignal.monitors.running import MovingMean, Total
    from stepsignal.monitors.throughput import Throughput
    from stepsignal.monitors.updates import GradientNorms, OptimizerSettings
    from stepsignal.plotting.live import LivePlot
    from stepsignal.plotting.plot import Plot, plot
    from stepsignal.presets import defaults
    from stepsignal.progress.ascend import AscendEnvironment
    from stepsignal.progress.curriculum import Curriculum
    from stepsignal.progress.live import LiveProgress
    from stepsignal.rows.media import Histogram, Image, Text
    from stepsignal.sinks.background import Background
    from stepsignal.sinks.dashboards.mlflow import MLflow
    from stepsignal.sinks.dashboards.tensorboard import TensorBoard
    from stepsignal.sinks.dashboards.wandb import WandB
    from stepsignal.sinks.history import History
    from stepsignal.sinks.jsonlines import JsonLines
    from stepsignal.sinks.log import Log
    from stepsignal.sinks.output import Output
    from stepsignal.sinks.progress_bar import ProgressBar
    from stepsignal.storage.runfile.frames import read_runs
    from stepsignal.storage.runfile.windows import read_run
    from stepsignal.storage.snapshots.loading import load_snapshot
    from stepsignal.tracker import Tracker
    from stepsignal.triggers.position import At, AtEnd
    from stepsignal.triggers.spike import Spike
    from stepsignal.triggers.values import Above, Below, Improved, Stalled

__version__ = "0.3.0"

__all__ = [
    "Above",
    "Action",
    "AscendEnvironment",
    "At",
    "AtEnd",
    "Averages",
    "Background",
    "Below",
    "Callback",
    "Controls",
    "Curriculum",
    "Decay",
    "Every",
    "GradientNorms",
    "Group",
    "Histogram",
    "History",
    "Image",
    "Improved",
    "JsonLines",
    "LivePlot",
    "LiveProgress",
    "Log",
    "MLflow",
    "Memory",
    "Monitor",
    "MovingMean",
    "OptimizerSettings",
    "Output",
    "Plot",
    "ProgressBar",
    "RestoreWeights",
    "Resume",
    "Rollback",
    "Sink",
    "Snapshot",
    "Spike",
    "Stalled",
    "StopOnNonFinite",
    "StopWhen",
    "TensorBoard",
    "Text",
    "Throughput",
    "Total",
    "Tracker",
    "Trigger",
    "WandB",
    "Weighted",
    "Window",
    "defaults",
    "load_snapshot",
    "plot",
    "read_run",
    "read_runs",
    "register_array_type",
    "when",
]

# These load at first use, which keeps the import about as quick as NumPy's.
_MODULES = {
    "Action": "actions.action",
    "Decay": "actions.decay",
    "RestoreWeights": "actions.restore",
    "Resume": "actions.resume",
    "Rollback": "actions.rollback",
    "Snapshot": "actions.snapshot",
    "StopOnNonFinite": "actions.stop",
    "StopWhen": "actions.stop",
    "Averages": "monitors.averages",
    "Memory": "monitors.memory",
    "MovingMean": "monitors.running",
    "Total": "monitors.running",
    "Throughput": "monitors.throughput",
    "GradientNorms": "monitors.updates",
    "OptimizerSettings": "monitors.updates",
    "AscendEnvironment": "progress.ascend",
    "Curriculum": "progress.curriculum",
    "LiveProgress": "progress.live",
    "LivePlot": "plotting.live",
    "Plot": "plotting.plot",
    "plot": "plotting.plot",
    "defaults": "presets",
    "Histogram": "rows.media",
    "Image": "rows.media",
    "Text": "rows.media",
    "Background": "sinks.background",
    "MLflow": "sinks.dashboards.mlflow",
    "TensorBoard": "sinks.dashboards.tensorboard",
    "WandB": "sinks.dashboards.wandb",
    "History": "sinks.history",
    "JsonLines": "sinks.jsonlines",
    "Log": "sinks.log",
    "Output": "sinks.output",
    "ProgressBar": "sinks.progress_bar",
    "load_snapshot": "storage.snapshots.loading",
    "read_run": "storage.runfile.windows",
    "read_runs": "storage.runfile.frames",
    "Tracker": "tracker",
    "At": "triggers.position",
    "AtEnd": "triggers.position",
    "Spike": "triggers.spike",
    "Above": "triggers.values",
    "Below": "triggers.values",
    "Improved": "triggers.values",
    "Stalled": "triggers.values",
}

if not TYPE_CHECKING:  # or a type checker would take any misspelt name for one of them

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list:
        return sorted({*globals(), *__all__})
