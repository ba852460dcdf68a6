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
    """That of the first parameter group which has it."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for group in groups:
        if _is_number(group.get(name)):
            return group[name]
    known = {key for group in groups for key, value in group.items() if _is_number(value)}
    raise unknown_setting(name, known.difference(RATES_IN_GROUPS))


@contextmanager
def keeping_settings(optimizers: Sequence[Any], scaled: set[str]) -> Iterator[None]:
    """Around a load. Some optimizers keep running state in their groups too, and that is loaded."""
    names = {*SCHEDULED, *RATES_IN_GROUPS, *scaled, "momentum"}
    kept = [
        [{key: group[key] for key in names & group.keys()} for group in one.param_groups]
        for one in optimizers
    ]
    yield
    for optimizer, of_groups in zip(optimizers, kept):
        for group, settings in zip(optimizer.param_groups, of_groups):
            group.update(settings)


@contextmanager
def keeping_mode(optimizers: Sequence[Any], only_training: bool = False) -> Iterator[None]:
    """Around a load. A schedule-free optimizer saves its mode, and cannot step in eval mode.

    With ``only_training``, one that was in eval mode takes the snapshot's.
    """
    modes = [(one, one.param_groups[0].get("train_mode")) for one in optimizers if one.param_groups]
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
    get_setting(optimizers, name)  # it refuses an unknown one
    if name == "momentum" and any("max_momentum" in group for group in groups):
        raise ValueError("the scheduler would overwrite 'momentum'; give it cycle_momentum=False")
    if name == "lr":
        _scale_schedules(optimizers, list(with_inner(schedulers)), factor)
    for group in groups:
        if isinstance(group.get(name), (int, float)):
            group[name] *= factor
    # In place, for captured graphs; and once, since groups may share one tensor.
    for tensor in {group[name] for group in groups if torch.is_tensor(group.get(name))}:
        tensor.mul_(factor)


def _scale_schedules(optimizers: Sequence[Any], schedulers: Sequence[Any], factor: float) -> None:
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
    holders += [(group, RATES_IN_GROUPS) for one in optimizers for group in one.param_groups]
    for holder, keys in holders:
        for key in filter(holder.__contains__, keys):
            old = holder[key]
            holder[key] = [one * factor for one in old] if isinstance(old, list) else old * factor


def has_unknown_scheduler(optimizers: Sequence[Any], schedulers: Sequence[Any]) -> bool:
    scheduled = {id(scheduler.optimizer.param_groups) for scheduler in schedulers}
    groups = (optimizer.param_groups for optimizer in optimizers)  # the same through any wrapper
    return any("initial_lr" in one[0] and id(one) not in scheduled for one in groups)


def with_inner(schedulers: Sequence[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from with_inner(internals.inner_schedulers(scheduler))


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, (int, float)) and not isinstance(value, bool)
    return is_real or (torch.is_tensor(value) and value.numel() == 1)
