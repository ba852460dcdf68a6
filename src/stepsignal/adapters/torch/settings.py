"""Reads an optimizer's settings, and changes them so that its schedulers do not undo it."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator, Sequence

import torch

from stepsignal.adapters.settings import SCHEDULED, unknown_setting
from stepsignal.adapters.torch import internals

# What PyTorch's schedulers compute the next learning rate from, besides the current one.
RATES_IN_GROUPS = ("initial_lr", "max_lr", "min_lr", "swa_lr")


def get_setting(optimizers: Sequence[Any], name: str) -> Any:
    """Return the setting from the first parameter group that has it."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for group in groups:
        if _is_number(group.get(name)):
            return group[name]
    known = {key for group in groups for key, value in group.items() if _is_number(value)}
    raise unknown_setting(name, known.difference(RATES_IN_GROUPS))


@contextmanager
def keeping_settings(optimizers: Sequence[Any], scaled: set[str]) -> Iterator[None]:
    """Keep the optimizers' scheduled and ``scaled`` settings across a load in this block.

    The other keys of a group are loaded, because some optimizers keep running state there.
    """
    names = {*SCHEDULED, *RATES_IN_GROUPS, *scaled, "momentum"}
    kept = [
        [{key: group[key] for key in names & group.keys()} for group in optimizer.param_groups]
        for optimizer in optimizers
    ]
    yield
    for optimizer, of_groups in zip(optimizers, kept):
        for group, settings in zip(optimizer.param_groups, of_groups):
            group.update(settings)


@contextmanager
def keeping_mode(optimizers: Sequence[Any], only_training: bool = False) -> Iterator[None]:
    """Keep each optimizer's train or eval mode across a load in this block.

    A schedule-free optimizer saves its mode, and cannot step in eval mode. With ``only_training``,
    an optimizer that was in eval mode takes the snapshot's mode.
    """
    modes = [
        (optimizer, optimizer.param_groups[0].get("train_mode"))
        for optimizer in optimizers
        if optimizer.param_groups
    ]
    yield
    for optimizer, was_training in modes:
        if was_training:
            optimizer.train()
        elif was_training is not None and not only_training:
            optimizer.eval()


def scale_setting(
    optimizers: Sequence[Any], schedulers: Sequence[Any], name: str, factor: float
) -> None:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    get_setting(optimizers, name)  # this raises if the setting is unknown
    if name == "momentum" and any("max_momentum" in group for group in groups):
        raise ValueError("the scheduler would overwrite 'momentum'; give it cycle_momentum=False")
    if name == "lr":
        _scale_schedules(optimizers, list(with_inner(schedulers)), factor)
    for group in groups:
        if isinstance(group.get(name), (int, float)):
            group[name] *= factor
    # A tensor is scaled in place, because a captured graph reads it. It is scaled only once,
    # because groups may share it.
    for tensor in {group[name] for group in groups if torch.is_tensor(group.get(name))}:
        tensor.mul_(factor)


def _scale_schedules(optimizers: Sequence[Any], schedulers: Sequence[Any], factor: float) -> None:
    """Scale the values from which the schedulers compute the next learning rate."""
    if has_unknown_scheduler(optimizers, schedulers):
        raise ValueError(
            "a scheduler may overwrite 'lr'; so that it decays too, pass scheduler=... to "
            "TrackerHook or TorchControls"
        )
    for scheduler in schedulers:
        rule = getattr(scheduler, "get_lr", scheduler.step)
        if not rule.__module__.startswith("torch.optim"):
            raise ValueError(
                f"{type(scheduler).__name__} sets 'lr' by a rule of its own, and may undo a "
                "decay; write it as a LambdaLR"
            )
    holders = [(vars(scheduler), internals.RATES_IN_SCHEDULERS) for scheduler in schedulers]
    for optimizer in optimizers:
        holders += [(group, RATES_IN_GROUPS) for group in optimizer.param_groups]
    for holder, keys in holders:
        for key in filter(holder.__contains__, keys):
            old = holder[key]
            holder[key] = [rate * factor for rate in old] if isinstance(old, list) else old * factor


def has_unknown_scheduler(optimizers: Sequence[Any], schedulers: Sequence[Any]) -> bool:
    scheduled = {id(scheduler.optimizer.param_groups) for scheduler in schedulers}
    # An optimizer is known by its list of groups, which is the same object through any wrapper.
    lists = (optimizer.param_groups for optimizer in optimizers)
    return any("initial_lr" in groups[0] and id(groups) not in scheduled for groups in lists)


def with_inner(schedulers: Sequence[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from with_inner(internals.inner_schedulers(scheduler))


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, (int, float)) and not isinstance(value, bool)
    return is_real or (torch.is_tensor(value) and value.numel() == 1)
