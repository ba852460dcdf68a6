from __future__ import annotations

from tempfile import TemporaryDirectory
from typing import Any, Callable

import chainer
import numpy as np

from stepsignal.adapters.chainer import TrackerExtension
from stepsignal.testing.check.rig import Rig
from stepsignal.tracker import Tracker


class _Draws(chainer.Link):  # type: ignore[misc]
    """A model whose loss is a random number that is drawn on its device."""

    def forward(self, batch: Any) -> Any:
        loss = chainer.Variable(self.xp.asarray(self.xp.random.rand(), np.float32))
        chainer.report({"loss": loss}, self)
        return loss


class ChainerRig(Rig):
    framework = f"Chainer {chainer.__version__}"

    def __init__(self, device: str | None) -> None:
        self._device = chainer.get_device(
            device or ("@cupy:0" if chainer.cuda.available else "@numpy")
        )
        self._device.use()
        self.device_name = str(self._device)

    def put(self, array: Any) -> Any:
        return self._device.send(np.array(array))

    def record_draws(self, make_tracker: Callable[..., Tracker], seed: int) -> None:
        self._device.xp.random.seed(seed)
        tracker, optimizer = make_tracker(), chainer.optimizers.SGD().setup(_Draws())
        data = chainer.iterators.SerialIterator(np.zeros(100, np.float32), 1, shuffle=False)
        updater = chainer.training.StandardUpdater(data, optimizer, device=self._device)
        with TemporaryDirectory() as folder:
            trainer = chainer.training.Trainer(updater, (tracker.total_steps, "iteration"), folder)
            trainer.extend(TrackerExtension(tracker))
            trainer.run()


make = ChainerRig
