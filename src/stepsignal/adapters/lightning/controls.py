"""Saves, loads and steers a Lightning trainer."""

from __future__ import annotations

import math
import warnings
from types import SimpleNamespace
from typing import Any

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.lightning import internals
from stepsignal.adapters.lightning.packages import package_of
from stepsignal.adapters.settings import chosen_optimizers
from stepsignal.adapters.torch.compiled import plain_name, with_names_of
from stepsignal.adapters.torch.intervals import Interval, note_interval
from stepsignal.adapters.torch.settings import get_setting
from stepsignal.adapters.torch_trainers import TrainerControls, on_host
from stepsignal.layers.protocols import Position

#: Lightning's callbacks that act on a score. It runs them after all other callbacks.
SCORE_CALLBACKS = ("EarlyStopping", "Checkpoint")
_MONITORED = "stepsignal.monitored"
_AVERAGE = "average_model_state"  # a key in the state of StochasticWeightAveraging
_TRACKING = "stepsignal.tracking"


def controls_for(trainer: Any) -> LightningControls:
    objects = {
        f"optimizer_{index}": optimizer for index, optimizer in enumerate(trainer.optimizers)
    }
    for index, config in enumerate(trainer.lr_scheduler_configs):
        objects[f"scheduler_{index}"] = config.scheduler
        if trainer.lightning_module.automatic_optimization:  # otherwise the module steps it
            note_interval(config.scheduler, _interval_of(trainer, config))
    objects["scaler"] = getattr(trainer.precision_plugin, "scaler", None)
    for index, loader in enumerate(train_loaders(trainer)):
        objects[f"generator_{index}"] = getattr(loader, "generator", None)
    # A Timer's limit applies to one launch only, and the average is saved in an entry of its own.
    excluded = callbacks_of(trainer, "Timer", "WeightAveraging")
    others = [
        callback
        for callback in trainer.callbacks
        if not (callback in excluded or isinstance(callback, Adapter))
    ]
    kind = _AveragedControls if callbacks_of(trainer, "WeightAveraging") else LightningControls
    return kind(trainer, others, objects)


def _interval_of(trainer: Any, config: Any) -> Interval:
    """Return the interval at which Lightning steps a scheduler."""
    unit, every = config.interval, config.frequency
    size, batches_per_step = trainer.num_training_batches, trainer.accumulate_grad_batches

    def steps_in(batches: int) -> int:
        """Return how often it steps in an epoch's first batches. An update must come with it."""
        counted = range(every, batches + 1, every)
        return sum(count % batches_per_step == 0 or count == size for count in counted)

    def steps_until(position: Position) -> int:
        if unit == "epoch":  # it steps with the last batch, before the epoch is counted
            return int((position.epoch + (position.batch >= size)) // every)
        if every == 1 or size == math.inf:
            return int(position.step // every)
        return position.epoch * steps_in(size) + steps_in(position.batch)

    return Interval(unit if every == 1 else f"{every} {unit}s", steps_until)


def _unsupported_sharding(trainer: Any) -> str | None:
    """Return the name of a strategy that puts the weights out of reach.

    Return None if the weights are whole on each rank, or are DTensors.
    """
    strategy, kinds = trainer.strategy, package_of(trainer).strategies
    for kind in (kinds.DeepSpeedStrategy, kinds.FSDPStrategy):
        if isinstance(strategy, kind):
            return str(kind.__name__)
    known = kinds.SingleDeviceStrategy, kinds.DDPStrategy, kinds.ModelParallelStrategy
    return None if isinstance(strategy, known) else type(strategy).__name__


def callbacks_of(trainer: Any, *class_names: str) -> list[Any]:
    """Return the trainer's callbacks of these Lightning classes. An older release may lack some."""
    kinds = tuple(getattr(package_of(trainer).callbacks, name, ()) for name in class_names)
    return [callback for callback in trainer.callbacks if isinstance(callback, kinds)]


def train_loaders(trainer: Any) -> list[Any]:
    return list(package_of(trainer).utilities.CombinedLoader(trainer.train_dataloader).flattened)


def is_averaging(trainer: Any) -> bool:
    return any("swa_lr" in optimizer.param_groups[0] for optimizer in trainer.optimizers)


class LightningControls(TrainerControls):
    """The controls of a trainer's module, optimizers, schedulers and other callbacks."""

    def __init__(self, trainer: Any, callbacks: list[Any], objects: dict[str, Any]) -> None:
        super().__init__(model=trainer.lightning_module, **objects)
        self._trainer, self._callbacks = trainer, callbacks
        self._unsupported_sharding = _unsupported_sharding(trainer)
        #: Each optimizer's settings at the loss scaler's step, by name, until the step is recorded.
        self.settings_at_step: dict[str, Any] = {}
        self.patience_before_validation: dict[str, Any] = {}

    def note_settings(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Wrap a loss scaler's ``step``, to keep the optimizer's settings at that moment.

        If the scaler skips the update, the schedulers change them before any hook can read them.
        """
        for name, known in self._named_optimizers.items():
            if known is optimizer:
                self.settings_at_step[name] = SimpleNamespace(
                    param_groups=[*map(dict, known.param_groups)]
                )
        return original(optimizer, *args, **kwargs)

    def get(self, name: str) -> Any:
        return get_setting(
            *chosen_optimizers(name, {**self._named_optimizers, **self.settings_at_step})
        )

    def _handles_of(self, optimizer: str) -> list[Any]:
        wrappers = self._model.optimizers()
        wrappers = wrappers if isinstance(wrappers, list) else [wrappers]
        return [wrappers[list(self._named_optimizers).index(optimizer)]]

    def _finetuned_norms(self) -> dict[str, Any]:
        """Return the norm layers by name, if fine-tuning may switch their statistics on or off."""
        parts = self._model.named_modules() if callbacks_of(self._trainer, "BaseFinetuning") else ()
        return {plain_name(name): one for name, one in parts if "track_running_stats" in vars(one)}

    def note_patience(self) -> None:
        """Keep the state of ``EarlyStopping`` from before a validation, for its score's snapshot.

        A resume from that snapshot runs the validation again.
        """
        stoppers = callbacks_of(self._trainer, "EarlyStopping")
        self.patience_before_validation = {one.state_key: one.state_dict() for one in stoppers}

    def _find_schedulers(self) -> None:
        """List the schedulers again, since ``StochasticWeightAveraging`` adds one in mid-run.

        That scheduler is saved as part of the callback's state.
        """
        self._schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def scale(self, name: str, factor: float) -> None:
        self._find_schedulers()
        awaits_swa_scheduler = not self._schedulers and is_averaging(self._trainer)
        is_probe = (name, factor) == ("lr", 1)  # a resumed `Decay` checks that it can scale
        if not (awaits_swa_scheduler and is_probe):
            super().scale(name, factor)

    def trainer_state(self) -> dict[str, Any]:
        states = {callback.state_key: callback.state_dict() for callback in self._callbacks}
        states.update(self.patience_before_validation)
        # A safe point comes before a plateau scheduler's step, so a resume needs its metric.
        metrics = internals.value_at(self._trainer, internals.LAST_METRICS)
        configs = self._trainer.lr_scheduler_configs
        monitors = {config.monitor for config in configs if config.interval == "step"}
        states[_MONITORED] = {name: metrics[name] for name in monitors if name in metrics}
        norms = self._finetuned_norms()
        states[_TRACKING] = {name: norms[name].track_running_stats for name in norms}
        return {key: state for key, state in states.items() if state}

    def load_trainer_state(self, saved: dict[str, Any]) -> None:
        internals.value_at(self._trainer, internals.LAST_METRICS).update(saved.get(_MONITORED, {}))
        for name, norm in self._finetuned_norms().items():
            norm.track_running_stats = saved.get(_TRACKING, {}).get(name, norm.track_running_stats)
        for averaging in callbacks_of(self._trainer, "StochasticWeightAveraging"):
            state = saved.get(averaging.state_key, {})
            if state.get(_AVERAGE):
                state[_AVERAGE] = with_names_of(self._model, state[_AVERAGE])
        for callback in self._callbacks:
            if callback.state_key in saved:
                callback.load_state_dict(saved[callback.state_key])

    def state_for_branch(self, saved: dict[str, Any], position: Position | None) -> dict[str, Any]:
        averaging = callbacks_of(self._trainer, "StochasticWeightAveraging")
        for one in averaging:
            if position and (position.epoch, position.batch) > (one.swa_start, 0):
                raise ValueError(
                    f"StochasticWeightAveraging takes over the rate in epoch {one.swa_start}, so a "
                    "branch must begin before that; start from an earlier "
                    "snapshot, or give the branch a later swa_epoch_start"
                )
        fresh = {one.state_key for one in callbacks_of(self._trainer, *SCORE_CALLBACKS) + averaging}
        return {name: state for name, state in saved.items() if name not in fresh}

    def _roll_back_average(self, name: str, now: Any, saved: Any) -> None:
        score_callbacks = callbacks_of(self._trainer, *SCORE_CALLBACKS)
        if name == _MONITORED or any(callback.state_key == name for callback in score_callbacks):
            return  # this state holds a score, which only looks like a scalar weight
        for averaging in callbacks_of(self._trainer, "StochasticWeightAveraging"):
            if averaging.state_key == name and averaging.n_averaged is not None:
                if not (saved and saved["n_averaged"]):
                    # An empty average could become the final model, so start from the weights.
                    saved = {"n_averaged": 1, _AVERAGE: self._model.state_dict()}
                averaging.n_averaged.fill_(saved["n_averaged"])
                saved = {**now, _AVERAGE: saved[_AVERAGE]}
        super()._roll_back_average(name, now, saved)


class _AveragedControls(LightningControls):
    """The controls of a trainer that has a ``WeightAveraging`` callback.

    As in Lightning's own checkpoints, the model's entry in a snapshot holds the averaged weights,
    which are the ones that are validated. A frozen base is saved too, since the callback averages
    that as well, and rounding changes it.
    """

    def __init__(self, trainer: Any, callbacks: list[Any], objects: dict[str, Any]) -> None:
        super().__init__(trainer, callbacks, objects)
        self._averaging = callbacks_of(trainer, "WeightAveraging")[0]
        self._hook_arguments = trainer, trainer.lightning_module

    def keep_scored_weights(self) -> None:
        """Do nothing: the callback keeps the averaged weights, so they need no copy."""

    def _copy_of_weights(self, is_on_all_ranks: bool) -> Any:
        return on_host(self._model.state_dict())

    def _checkpoint(self) -> dict[str, Any]:
        """Return the averaged and the trained weights, as Lightning's own checkpoints hold them."""
        checkpoint = {"state_dict": self._final_trained_weights or self._model.state_dict()}
        self._averaging.on_save_checkpoint(*self._hook_arguments, checkpoint)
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

    def _with_names_of(self, module: Any, state: Any) -> Any:
        state, key = super()._with_names_of(module, state), "current_model_state"
        if key in state:
            state[key] = super()._with_names_of(module, state[key])
        return state

    def _load_objects(self, saved: dict[str, Any], names: list[str]) -> None:
        super()._load_objects(saved, names)
        if "averaging" in saved:
            self._averaging.load_state_dict(saved["averaging"]["callback"])

    def _load_trained_weights(self, saved: dict[str, Any]) -> None:
        if "averaging" in saved:
            checkpoint = {**saved["averaging"], "state_dict": saved["model"]}
            self._averaging.on_load_checkpoint(*self._hook_arguments, checkpoint)
        else:
            warnings.warn(
                "this snapshot has no averaged weights, so they start afresh", stacklevel=2
            )

    def load_weights(self, path: str) -> None:
        super().load_weights(path)
        weights = self._model.state_dict()
        both = {"state_dict": weights, "current_model_state": weights}
        self._averaging.on_load_checkpoint(*self._hook_arguments, {**self._checkpoint(), **both})
