"""A trainer's controls, and how its loops follow a `Resume`."""

from __future__ import annotations

from itertools import islice
from typing import Any

from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from stepsignal.adapters.torch.controls import TorchControls


def controls_for(trainer: Any) -> TorchControls | None:
    """None for a sharded model, of which no one rank holds the whole."""
    strategy = trainer.strategy
    is_whole = isinstance(strategy, (SingleDeviceStrategy, DDPStrategy))
    if not is_whole or isinstance(strategy, DeepSpeedStrategy):
        return None
    objects = {f"optimizer_{index}": one for index, one in enumerate(trainer.optimizers)}
    for index, config in enumerate(trainer.lr_scheduler_configs):
        objects[f"scheduler_{index}"] = config.scheduler
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return TorchControls(model=trainer.lightning_module, scaler=scaler, **objects)


def move_loops(trainer: Any, step: int, epoch: int, batch: int) -> None:
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fit_loop.epoch_progress.reset()
    fit_loop.epoch_progress.increment_by(epoch)
    epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    epoch_loop.manual_optimization.optim_step_progress.total.completed = step
    epoch_loop._batches_that_stepped = step
    epoch_loop.batch_progress.reset()
    size, per_step = trainer.num_training_batches, trainer.accumulate_grad_batches
    before_this_epoch = max(0, step * per_step - batch) if size == float("inf") else epoch * size
    epoch_loop.batch_progress.increment_by(before_this_epoch)
    fit_loop.on_iteration_done()  # forgets a restart from one of Lightning's own checkpoints


def skip_batches(trainer: Any, fetcher: Any, count: int) -> None:
    next(islice(fetcher, count, count), None)
    trainer.fit_loop.epoch_loop.batch_progress.increment_by(count, is_last_batch=fetcher.done)
