"""Chainer: an extension for ``training.Trainer``."""

from stepsignal.support.extras import require

require("chainer", extra="chainer")

from stepsignal.adapters.chainer.extension import TrackerExtension

__all__ = ["TrackerExtension"]
