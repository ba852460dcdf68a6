"""Reads and changes the settings that a script gives its optimizers and schedulers."""

from __future__ import annotations

import gc
import inspect
import warnings
from functools import partial
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch.optim import lr_scheduler

from stepsignal.adapters.settings import plain_settings
from stepsignal.adapters.torch import internals
from stepsignal.adapters.torch.param_groups import first_count
from stepsignal.adapters.torch.settings import (
    RATES_IN_GROUPS,
    put_setting,
    scale_setting,
    with_inner,
)
from stepsignal.adapters.torch.states import mapped, plain

# These arguments are not settings. They choose how an update is computed, and may differ between
# machines.
_NO_SETTINGS = {"foreach", "fused", "capturable", "differentiable", "last_epoch", "verbose"}
_MOMENTUM_BOUNDS = ("base_momentum", "max_momentum")
# The keys of a group that a scheduler controls if it cycles the momentum.
_CYCLED = ("momentum", "betas", *_MOMENTUM_BOUNDS)


def settings_of_optimizer(name: str, optimizer: Any) -> dict[str, Any]:
    found = {f"{name}.class": type(optimizer).__name__}
    for prefix, group in _named_groups(name, optimizer):
        keys = {"lr", "swa_lr", *getattr(optimizer, "defaults", ())} - _NO_SETTINGS
        if "max_momentum" in group:  # a scheduler has taken the momentum over
            keys = keys.difference(_CYCLED) | {"base_momentum", "max_momentum"}
        settings = {key: group[key] for key in group if key in keys}
        if "lr" in settings:
            settings["lr"] = _base_rate(group)
        found.update(plain_settings(prefix, settings))
    return found


def settings_of_scheduler(name: str, scheduler: Any) -> dict[str, Any]:
    """Return a scheduler's class and arguments, as far as it has kept them."""
    arguments = {
        key: getattr(scheduler, attribute) for key, attribute in _arguments_kept(scheduler).items()
    }
    rule = next(iter(getattr(scheduler, "lr_lambdas", ())), None)
    if isinstance(rule, partial):  # as the schedules of transformers are
        arguments.update(rule.keywords, function=getattr(rule.func, "__name__", None))
    elif getattr(rule, "__module__", "").startswith("transformers."):
        arguments["function"] = getattr(rule, "__name__", None)
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        group = scheduler.optimizer.param_groups[0]
        arguments["pct_start"] = internals.share_of_warm_up(scheduler)
        if group["initial_lr"] and group["min_lr"]:
            arguments["div_factor"] = group["max_lr"] / group["initial_lr"]
            arguments["final_div_factor"] = group["initial_lr"] / group["min_lr"]
    found = {f"{name}.class": type(scheduler).__name__, **plain_settings(name, arguments)}
    for index, inner in enumerate(internals.inner_schedulers(scheduler)):
        found.update(settings_of_scheduler(f"{name}.{index}", inner))
    return found


def drives(scheduler: Any, optimizer: Any) -> bool:
    """Return whether it is the optimizer's. Its list of groups is the same through any wrapper."""
    return scheduler.optimizer.param_groups is optimizer.param_groups


def kind_of(scheduler: Any) -> list[str]:
    """Return the class names of a scheduler and its parts, which must match for a state to load."""
    return [type(part).__name__ for part in with_inner([scheduler])]


def position(scheduler: Any) -> int:
    """Return how often a scheduler has stepped. A chain leaves the counting to its parts."""
    counts = (getattr(part, "last_epoch", None) for part in with_inner([scheduler]))
    return int(next((count for count in counts if count is not None), 0))


class ScriptsSetup:
    """An optimizer and its schedulers as the script has made them, noted before a load.

    ``unloaded`` has the step counts for the schedulers whose state cannot be loaded.
    """

    def __init__(
        self, name: str, optimizer: Any, schedulers: Mapping[str, Any], unloaded: Mapping[str, int]
    ) -> None:
        self._name, self._optimizer, self._unloaded = name, optimizer, unloaded
        self._groups = [
            {key: _copy(value) for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        self._schedulers = {key: one for key, one in schedulers.items() if drives(one, optimizer)}
        self._states = {key: _copy(one.state_dict()) for key, one in self._schedulers.items()}
        self._positions = {key: position(one) for key, one in self._schedulers.items()}

    def apply(self, settings: Mapping[str, Any]) -> None:
        """Apply the settings that belong to this optimizer and its schedulers, after the load."""
        optimizer = self._optimizer
        groups = list(_named_groups(self._name, optimizer))
        rates = [settings.get(f"{prefix}.lr", _base_rate(group)) for prefix, group in groups]
        for (_, group), original, rate in zip(groups, self._groups, rates):
            if "initial_lr" in group.keys() - original.keys():  # the script has no scheduler
                put_setting(group, "lr", rate)
        pairs = zip(groups, self._groups)
        if any(set(group) - {"params"} != set(original) for (_, group), original in pairs):
            self._take_new_kind(settings)
        for (prefix, group), original in zip(groups, self._groups):
            for key in (key for key in original if key != "lr" and f"{prefix}.{key}" in settings):
                value = settings[f"{prefix}.{key}"]
                put_setting(group, key, tuple(value) if isinstance(value, list) else value)
        changed = [key for key in self._schedulers if _has_prefix(settings, key)]
        has_new_rate = any(f"{prefix}.lr" in settings for prefix, _ in groups)
        if self._schedulers and all(map(_can_replay, self._schedulers.values())):
            has_new_target = any(f"{prefix}.swa_lr" in settings for prefix, _ in groups)
            if changed or has_new_rate or has_new_target:
                self._replay(rates)
            return
        if has_new_rate:
            for (_, group), rate in zip(groups, rates):
                _rebase(group, rate)
        for key in changed:
            scheduler = self._schedulers[key]
            for argument, attribute in _arguments_kept(scheduler).items():
                if f"{key}.{argument}" in settings and attribute in self._states[key]:
                    setattr(scheduler, attribute, self._states[key][attribute])

    def _take_new_kind(self, settings: Mapping[str, Any]) -> None:
        """Give the loaded groups the keys of the script's optimizer and scheduler.

        The snapshot was saved with another kind of optimizer or scheduler. If it was another
        optimizer, the loaded optimizer state is dropped.
        """
        for group, original in zip(self._optimizer.param_groups, self._groups):
            is_other_optimizer = (
                original.keys() - group.keys() - {*RATES_IN_GROUPS, *_MOMENTUM_BOUNDS}
            )
            if is_other_optimizer and f"{self._name}.class" in settings:
                self._optimizer.state.clear()
            for key in {*RATES_IN_GROUPS, *_MOMENTUM_BOUNDS} - original.keys():
                group.pop(key, None)
            group.update({key: original[key] for key in original.keys() - group.keys()})

    def _replay(self, rates: Sequence[float]) -> None:
        """Step the script's schedulers from their start up to where the saved ones were.

        Most schedulers compute each rate from the one before, so no shorter way is right for all.
        """
        groups = self._optimizer.param_groups
        for group, original in zip(groups, self._groups):
            cycled = _CYCLED if "max_momentum" in original else ()
            for key in original.keys() & {"lr", *RATES_IN_GROUPS, *cycled}:
                put_setting(group, key, original[key])
        for key, scheduler in self._schedulers.items():
            steps = self._unloaded.get(key, position(scheduler)) - self._positions[key]
            scheduler.load_state_dict(_copy(self._states[key]))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PyTorch warns that the optimizer has not stepped
                for _ in range(steps):
                    scheduler.step()
        original_rates = map(_base_rate, self._groups)
        decay = next(
            (rate / original for rate, original in zip(rates, original_rates) if original), 1.0
        )
        if abs(decay - 1) > 1e-9:
            scale_setting([self._optimizer], list(self._schedulers.values()), "lr", decay)


def stray_schedulers(optimizers: Sequence[Any], known: Sequence[Any]) -> list[str]:
    """Return the class names of the schedulers that drive these optimizers and are not known.

    An optimizer does not know its schedulers, so they are looked for among all objects.
    """
    groups = {id(optimizer.param_groups) for optimizer in optimizers}
    objects = gc.get_objects() if groups else []
    kinds = set(filter(_is_scheduler_class, set(map(type, objects))))
    given = set(map(id, with_inner(known)))
    return sorted(
        type(candidate).__name__
        for candidate in (objects if kinds else ())
        if type(candidate) in kinds
        and id(getattr(vars(candidate).get("optimizer"), "param_groups", None)) in groups
        and id(candidate) not in given
    )


def _is_scheduler_class(kind: type) -> bool:
    """Return whether it is a scheduler: PyTorch's, or one like timm's with its own base class."""
    is_named_so = any(base.__name__.endswith("Scheduler") for base in kind.__mro__)
    is_named_so = is_named_so or issubclass(kind, lr_scheduler.ReduceLROnPlateau)
    return is_named_so and hasattr(kind, "step") and hasattr(kind, "state_dict")


def _named_groups(name: str, optimizer: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    groups = optimizer.param_groups
    for index, group in enumerate(groups):
        # A group keeps its name when others are added during the run.
        yield f"{name}.{index}" if index or first_count(optimizer) > 1 else name, group


def _base_rate(group: Mapping[str, Any]) -> float:
    """Return the rate before any schedule. For a one-cycle schedule, that is its highest rate."""
    return float(group.get("max_lr", group.get("initial_lr", group.get("lr"))) or 0)


def _rebase(group: dict[str, Any], rate: float) -> None:
    """Scale all the rates of a group, so that its base rate becomes ``rate``."""
    before = _base_rate(group)
    for key in group.keys() & {"lr", *RATES_IN_GROUPS}:
        put_setting(group, key, float(group[key]) * rate / before if before else rate)


def _arguments_kept(scheduler: Any) -> dict[str, str]:
    """Return, by the name of each argument, the attribute that holds it."""
    names = inspect.signature(type(scheduler).__init__).parameters.keys() - _NO_SETTINGS
    spellings = {name: (name, f"_{name}", f"{name}s") for name in sorted(names)}
    kept = {
        name: [spelling for spelling in spellings[name] if spelling in vars(scheduler)]
        for name in spellings
    }
    return {name: found[0] for name, found in kept.items() if found}


def _can_replay(scheduler: Any) -> bool:
    is_by_scores = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
    return isinstance(scheduler, lr_scheduler.LRScheduler) and not is_by_scores


def _has_prefix(settings: Mapping[str, Any], prefix: str) -> bool:
    return any(name.startswith(f"{prefix}.") for name in settings)


def _copy(state: Any) -> Any:
    """Return a copy of a nested state that no load or step can change."""
    return mapped(lambda where, leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, plain(state))
