"""Reads an optimizer's settings, and changes them so that its schedulers do not undo it."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterable, Iterator, Sequence

import torch

from stepsignal.adapters.settings import SCHEDULED, unknown_setting
from stepsignal.adapters.torch import internals

# What PyTorch's schedulers compute the next learning rate from, besides the current one.
RATES_IN_GROUPS = ("initial_lr", "max_lr", "min_lr", "swa_lr")


def steered_keys(scaled: set[str]) -> set[str]:
    """Return the keys of a group that a schedule may change, with those that a decay has."""
    return {*SCHEDULED, *RATES_IN_GROUPS, *scaled, "momentum"}


def get_setting(optimizers: Sequence[Any], name: str) -> Any:
    """Return the setting from the first parameter group that has it."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for group in groups:
        if _is_number(group.get(name)):
            return group[name]
    known = {key for group in groups for key, value in group.items() if _is_number(value)}
    raise unknown_setting(name, known.difference(RATES_IN_GROUPS))


@contextmanager
def loading(
    optimizers: Sequence[Any], schedulers: Sequence[Any], kept: Iterable[str] = ()
) -> Iterator[None]:
    """Across a load in this block, keep the ``kept`` settings, and each tensor on its device.

    A setting's tensor is filled with the loaded value, because a captured graph reads it. A
    schedule-free optimizer saves its mode and cannot step in eval mode, so train mode is kept too.
    """
    groups = [[dict(group) for group in optimizer.param_groups] for optimizer in optimizers]
    attributes = [(vars(part), dict(vars(part))) for part in with_inner(schedulers)]
    yield
    for loaded, before in attributes:
        for key in before.keys() & internals.RATES_IN_SCHEDULERS:
            loaded[key] = _placed_like(before[key], loaded[key], in_place=False)
    for optimizer, groups_before in zip(optimizers, groups):
        for group, before in zip(optimizer.param_groups, groups_before):
            for key in before.keys() & group.keys() - {"params", *kept}:
                # In PyTorch 2.3, the tensor of "initial_lr" may be that of "lr".
                group[key] = _placed_like(before[key], group[key], key not in RATES_IN_GROUPS)
            group.update({key: before[key] for key in before.keys() & kept})
        if groups_before and groups_before[0].get("train_mode"):
            optimizer.train()


@contextmanager
def rolling_back(optimizers: Sequence[Any], scaled: set[str]) -> Iterator[None]:
    """Act as `loading`, and keep eval mode and the scheduled and ``scaled`` settings.

    The other keys of a group are loaded, because some optimizers keep running state there.
    """
    modes = [(one, group.get("train_mode")) for one in optimizers for group in one.param_groups[:1]]
    with loading(optimizers, (), steered_keys(scaled)):
        yield
    for optimizer, was_training in modes:
        if was_training is False:
            optimizer.eval()


def put_setting(group: dict[str, Any], key: str, value: Any) -> None:
    group[key] = _placed_like(group.get(key), value, in_place=True)


def _placed_like(old: Any, new: Any, in_place: bool) -> Any:
    """Return ``new``, with a tensor on the same device wherever ``old`` has one."""
    if type(old) in (list, tuple) and type(new) in (list, tuple) and len(old) == len(new):
        return type(old)(_placed_like(*pair, in_place) for pair in zip(old, new))
    if not (torch.is_tensor(old) and (torch.is_tensor(new) or _is_number(new))):
        return new
    new = new if torch.is_tensor(new) else torch.full(old.shape, new, dtype=old.dtype)
    if in_place and new.shape == old.shape:
        old.detach().copy_(new)
        return old
    return new.to(old.device)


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
    scheduled = {id(scheduler.optimizer.param_groups) for scheduler in schedulers}
    lists = (optimizer.param_groups for optimizer in optimizers)
    if any("initial_lr" in groups[0] and id(groups) not in scheduled for groups in lists):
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


def with_inner(schedulers: Sequence[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from with_inner(internals.inner_schedulers(scheduler))


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, (int, float)) and not isinstance(value, bool)
    return is_real or (torch.is_tensor(value) and value.numel() == 1)
