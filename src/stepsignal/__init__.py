"""Write a training callback once, run it under any framework, and see every step."""

from stepsignal.actions.decay import Decay
from stepsignal.actions.snapshots.actions import RestoreWeights, Resume, Snapshot
from stepsignal.actions.stop import StopOnNonFinite, StopWhen
from stepsignal.core.callback import Callback, Sink, when
from stepsignal.core.controls import Controls
from stepsignal.core.tracker import Tracker
from stepsignal.core.triggers import At, AtEnd, Every, Trigger
from stepsignal.core.value_triggers import Above, Below, Improved, Stalled
from stepsignal.core.window import Window
from stepsignal.progress.ascend import AscendEnvironment
from stepsignal.progress.curriculum import Curriculum
from stepsignal.progress.live import LiveProgress
from stepsignal.sinks.background import Background
from stepsignal.sinks.dashboards.mlflow import MLflow
from stepsignal.sinks.dashboards.tensorboard import TensorBoard
from stepsignal.sinks.dashboards.wandb import WandB
from stepsignal.sinks.history import History
from stepsignal.sinks.jsonlines import JsonLines
from stepsignal.sinks.log import Log
from stepsignal.sinks.output import Output
from stepsignal.sinks.progress_bar import ProgressBar
from stepsignal.sinks.runfile.reader import read_run

__version__ = "0.1.0"

__all__ = [
    "Above",
    "AscendEnvironment",
    "At",
    "AtEnd",
    "Background",
    "Below",
    "Callback",
    "Controls",
    "Curriculum",
    "Decay",
    "Every",
    "History",
    "Improved",
    "JsonLines",
    "LiveProgress",
    "Log",
    "MLflow",
    "Output",
    "ProgressBar",
    "RestoreWeights",
    "Resume",
    "Sink",
    "Snapshot",
    "Stalled",
    "StopOnNonFinite",
    "StopWhen",
    "TensorBoard",
    "Tracker",
    "Trigger",
    "WandB",
    "Window",
    "read_run",
    "when",
]
