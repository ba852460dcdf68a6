"""A trainer's controls."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.lightning import internals
from stepsignal.adapters.lightning.packages import package_of
from stepsignal.adapters.settings import chosen_optimizers
from stepsignal.adapters.torch.settings import get_setting
from stepsignal.adapters.torch_trainers import TrainerControls

#: Lightning's callbacks that act on a score, after all others.
WATCHERS = ("EarlyStopping", "Checkpoint")
_MONITORED = "stepsignal.monitored"


def controls_for(trainer: Any) -> LightningControls:
    objects = {f"optimizer_{index}": one for index, one in enumerate(trainer.optimizers)}
    for index, config in enumerate(trainer.lr_scheduler_configs):
        objects[f"scheduler_{index}"] = config.scheduler
    objects["scaler"] = getattr(trainer.precision_plugin, "scaler", None)
    for index, loader in enumerate(internals.train_loaders(trainer)):
        objects[f"generator_{index}"] = getattr(loader, "generator", None)
    # A time limit is for one start, and the average has an entry of its own.
    apart = callbacks_of(trainer, "Timer", "WeightAveraging")
    others = [one for one in trainer.callbacks if not (one in apart or isinstance(one, Adapter))]
    kind = _AveragedControls if callbacks_of(trainer, "WeightAveraging") else LightningControls
    return kind(trainer, others, objects)


def _closed_sharding(trainer: Any) -> str | None:
    """A strategy's name, unless its weights are whole on each rank, or DTensors."""
    strategy, kinds = trainer.strategy, package_of(trainer).strategies
    for kind in (kinds.DeepSpeedStrategy, kinds.FSDPStrategy):
        if isinstance(strategy, kind):
            return str(kind.__name__)
    known = kinds.SingleDeviceStrategy, kinds.DDPStrategy, kinds.ModelParallelStrategy
    return None if isinstance(strategy, known) else type(strategy).__name__


def callbacks_of(trainer: Any, *class_names: str) -> list[Any]:
    """Those of Lightning's own classes, of which an older release may lack some."""
    kinds = tuple(getattr(package_of(trainer).callbacks, name, ()) for name in class_names)
    return [one for one in trainer.callbacks if isinstance(one, kinds)]


def keep_averagings_rates(original: Any, trainer: Any, module: Any) -> None:
    """After a resume, StochasticWeightAveraging makes its scheduler again, which resets them."""
    groups = trainer.optimizers[0].param_groups
    saved = [dict(group) for group in groups] if _is_averaging(trainer) else []
    original(trainer, module)
    for group, settings in zip(groups, saved):
        group.update(settings)


def _is_averaging(trainer: Any) -> bool:
    return any("swa_lr" in one.param_groups[0] for one in trainer.optimizers)


class LightningControls(TrainerControls):
    def __init__(self, trainer: Any, callbacks: list[Any], objects: dict[str, Any]) -> None:
        super().__init__(model=trainer.lightning_module, **objects)
        self._trainer, self._callbacks = trainer, callbacks
        self._closed_sharding = _closed_sharding(trainer)
        #: By name, from a loss scaler's step until its record: an optimizer's settings then.
        self.as_stepped: dict[str, Any] = {}

    def note_settings(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Wraps that step. If it skips the update, the schedulers move on before any hook."""
        for name, one in self._named_optimizers.items():
            if one is optimizer:
                self.as_stepped[name] = SimpleNamespace(param_groups=[*map(dict, one.param_groups)])
        return original(optimizer, *args, **kwargs)

    def get(self, name: str) -> Any:
        return get_setting(*chosen_optimizers(name, {**self._named_optimizers, **self.as_stepped}))

    def minding_swaps(self, validate: Any) -> Any:
        def after_scoring(hooks: Any) -> None:
            self.note_scored_weights()
            hooks()

        self.note_trained_weights()
        self.may_be_swapped = True
        with ExitStack() as undo:
            internals.wrap_scoring_end(undo, self._trainer, after_scoring)
            outputs = validate()
        self.finish_validation()
        return outputs

    def swap_back(self) -> bool:
        """A validation may have been cut short. Return whether the trained weights are in."""
        if not (self.may_be_swapped and self.has_swapped_weights()):
            return True
        for averaging in callbacks_of(self._trainer, "WeightAveraging"):
            averaging.on_validation_epoch_end(self._trainer, self._trainer.lightning_module)
        return not self.has_swapped_weights()

    def _find_schedulers(self) -> None:
        """StochasticWeightAveraging brings one in mid-run, which is in that callback's state."""
        self._schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def scale(self, name: str, factor: float) -> None:
        self._find_schedulers()
        is_yet_to_come = not self._schedulers and _is_averaging(self._trainer)
        if not (is_yet_to_come and (name, factor) == ("lr", 1)):  # a resumed `Decay` only asks
            super().scale(name, factor)

    def trainers_state(self) -> dict[str, Any]:
        states = {one.state_key: one.state_dict() for one in self._callbacks}
        # A safe point comes before a plateau's step, so a resume needs the value for that step.
        metrics, configs = internals.last_metrics(self._trainer), self._trainer.lr_scheduler_configs
        monitors = {config.monitor for config in configs if config.interval == "step"}
        states[_MONITORED] = {name: metrics[name] for name in monitors if name in metrics}
        return {key: state for key, state in states.items() if state}

    def load_trainers_state(self, saved: dict[str, Any]) -> None:
        internals.last_metrics(self._trainer).update(saved.get(_MONITORED, {}))
        for callback in self._callbacks:
            if callback.state_key in saved:
                callback.load_state_dict(saved[callback.state_key])

    def _roll_back_average(self, name: str, now: Any, saved: Any) -> None:
        if name in (_MONITORED, *(one.state_key for one in callbacks_of(self._trainer, *WATCHERS))):
            return  # a score, which has the shape of a scalar weight
        for averaging in callbacks_of(self._trainer, "StochasticWeightAveraging"):
            if averaging.state_key == name and averaging.n_averaged is not None:
                if not (saved and saved["n_averaged"]):  # an empty one could become the result
                    saved = {"n_averaged": 1, "average_model_state": self._model.state_dict()}
                averaging.n_averaged.fill_(saved["n_averaged"])
                saved = {**now, "average_model_state": saved["average_model_state"]}
        super()._roll_back_average(name, now, saved)


class _AveragedControls(LightningControls):
    """As in Lightning's own checkpoints, the model's entry has the average, which is validated."""

    def __init__(self, trainer: Any, callbacks: list[Any], objects: dict[str, Any]) -> None:
        super().__init__(trainer, callbacks, objects)
        self._averaging = callbacks_of(trainer, "WeightAveraging")[0]
        self._owners = trainer, trainer.lightning_module

    def note_scored_weights(self) -> None:
        """The average needs no copy."""

    def _checkpoint(self) -> dict[str, Any]:
        checkpoint = {"state_dict": self._last_trained or self._model.state_dict()}
        self._averaging.on_save_checkpoint(*self._owners, checkpoint)
        return checkpoint

    def _states(self, names: list[str]) -> dict[str, Any]:
        saved = super()._states(names)
        if "model" in names:
            saved["averaging"] = {**self._checkpoint(), "callback": self._averaging.state_dict()}
            saved["model"] = saved["averaging"].pop("state_dict")
        return saved

    def _owners_of(self, saved: dict[str, Any], names: list[str]) -> dict[str, Any]:
        owners = super()._owners_of(saved, names)
        has_average = "model" in names and "averaging" in saved
        return {**owners, "averaging": self._model} if has_average else owners

    def _take(self, saved: dict[str, Any], names: list[str]) -> None:
        super()._take(saved, names)
        if "averaging" in saved:
            self._averaging.load_state_dict(saved["averaging"]["callback"])

    def _take_trained(self, saved: dict[str, Any]) -> None:
        if "averaging" in saved:
            checkpoint = {**saved["averaging"], "state_dict": saved["model"]}
            self._averaging.on_load_checkpoint(*self._owners, checkpoint)
        else:
            warnings.warn(
                "this snapshot has no averaged weights, so they start afresh", stacklevel=2
            )

    def load_weights(self, path: str) -> None:
        weights = self._read(path, ["model"])["model"]
        both = {"state_dict": weights, "current_model_state": weights}
        self._averaging.on_load_checkpoint(*self._owners, {**self._checkpoint(), **both})
