"""Reads the settings that a script gives its optimizers and schedulers."""

from __future__ import annotations

import gc
import inspect
from functools import partial
from typing import Any, Iterator, Mapping, Sequence

from torch.optim import lr_scheduler

from stepsignal.adapters.settings import plain_settings
from stepsignal.adapters.torch import internals
from stepsignal.adapters.torch.intervals import name_of_interval
from stepsignal.adapters.torch.param_groups import first_count, shared_functions
from stepsignal.adapters.torch.settings import with_inner

# These arguments are not settings. They choose how an update is computed, and may differ between
# machines.
_NO_SETTINGS = {"foreach", "fused", "capturable", "differentiable", "last_epoch", "verbose"}
MOMENTUM_BOUNDS = ("base_momentum", "max_momentum")
# The keys of a group that a scheduler controls if it cycles the momentum.
CYCLED = ("momentum", "betas", *MOMENTUM_BOUNDS)


def settings_of_optimizer(name: str, optimizer: Any) -> dict[str, Any]:
    found = {f"{name}.class": type(optimizer).__name__}
    for prefix, group in named_groups(name, optimizer):
        keys = {"lr", "swa_lr", *getattr(optimizer, "defaults", ())} - _NO_SETTINGS
        if "max_momentum" in group:  # a scheduler has taken the momentum over
            keys = keys.difference(CYCLED) | {"base_momentum", "max_momentum"}
        settings = {key: group[key] for key in group if key in keys}
        if "lr" in settings:
            settings["lr"] = base_rate(group)
        found.update(plain_settings(prefix, settings))
    return found


def settings_of_scheduler(name: str, scheduler: Any) -> dict[str, Any]:
    """Return a scheduler's class and arguments, as far as it has kept them."""
    arguments = {
        key: getattr(scheduler, attribute) for key, attribute in arguments_kept(scheduler).items()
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


def summary_of(scheduler: Any) -> dict[str, Any]:
    """Return what a snapshot says of a scheduler besides its state."""
    return {
        "kind": kind_of(scheduler),
        "position": position(scheduler),
        "interval": name_of_interval(scheduler),
        "functions": list(map(shared_functions, with_inner([scheduler]))),
    }


def position(scheduler: Any) -> int:
    """Return how often a scheduler has stepped. A chain leaves the counting to its parts."""
    counts = (getattr(part, "last_epoch", None) for part in with_inner([scheduler]))
    return int(next((count for count in counts if count is not None), 0))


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


def named_groups(name: str, optimizer: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    groups = optimizer.param_groups
    for index, group in enumerate(groups):
        # A group keeps its name when others are added during the run.
        yield f"{name}.{index}" if index or first_count(optimizer) > 1 else name, group


def base_rate(group: Mapping[str, Any]) -> float:
    """Return the rate before any schedule. For a one-cycle schedule, that is its highest rate."""
    return float(group.get("max_lr", group.get("initial_lr", group.get("lr"))) or 0)


def arguments_kept(scheduler: Any) -> dict[str, str]:
    """Return, by the name of each argument, the attribute that holds it."""
    names = inspect.signature(type(scheduler).__init__).parameters.keys() - _NO_SETTINGS
    spellings = {name: (name, f"_{name}", f"{name}s") for name in sorted(names)}
    kept = {
        name: [spelling for spelling in spellings[name] if spelling in vars(scheduler)]
        for name in spellings
    }
    return {name: found[0] for name, found in kept.items() if found}


def goes_by_scores(scheduler: Any) -> bool:
    return isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)


def can_replay(scheduler: Any) -> bool:
    """Return whether stepping the scheduler from its start leads along its curve."""
    return isinstance(scheduler, lr_scheduler.LRScheduler) and not goes_by_scores(scheduler)
