"""The PyTorch adapter: a hook that records a step at each optimizer update."""

from stepsignal.support.extras import require

require("torch", extra="torch")

from stepsignal.adapters.torch.controls import TorchControls
from stepsignal.adapters.torch.frozen import Trainable
from stepsignal.adapters.torch.group import DistributedGroup
from stepsignal.adapters.torch.hook import TrackerHook
from stepsignal.adapters.torch.intervals import Stepped

__all__ = ["DistributedGroup", "Stepped", "TorchControls", "TrackerHook", "Trainable"]
