"""Gives a loaded optimizer and its schedulers the script's settings again.

A resume does that for the changes that were accepted, and a branch for all settings.
"""

from __future__ import annotations

import warnings
from contextlib import contextmanager
from typing import Any, Container, Iterator, Mapping, Sequence

import torch

from stepsignal.adapters.torch import schedules
from stepsignal.adapters.torch.param_groups import MEMBERS, lists_by_group
from stepsignal.adapters.torch.schedules import CYCLED, MOMENTUM_BOUNDS, base_rate, can_replay
from stepsignal.adapters.torch.settings import (
    RATES_IN_GROUPS,
    put_setting,
    scale_setting,
    with_inner,
)
from stepsignal.adapters.torch.states import mapped, plain

_RATES = {"lr", *RATES_IN_GROUPS}


class ScriptsSetup:
    """An optimizer and its schedulers as the script has made them, noted before a load."""

    def __init__(self, name: str, optimizer: Any, schedulers: Mapping[str, Any]) -> None:
        self._name, self._optimizer = name, optimizer
        self._groups = list(map(_settings_of, optimizer.param_groups))
        self.schedulers = {
            key: one for key, one in schedulers.items() if schedules.drives(one, optimizer)
        }
        self._states = {key: _copy(one.state_dict()) for key, one in self.schedulers.items()}
        self._positions = {key: schedules.position(one) for key, one in self.schedulers.items()}
        #: The load fills these in: the names of the schedulers that it leaves as they are, and how
        #: often each scheduler must have stepped.
        self.unloaded: set[str] = set()
        self.steps_due: dict[str, int] = {}

    def apply(self, settings: Mapping[str, Any]) -> None:
        """Apply the settings that belong to this optimizer and its schedulers, after the load."""
        with self._without_added_groups():
            groups = list(schedules.named_groups(self._name, self._optimizer))
            rates = [settings.get(f"{prefix}.lr", base_rate(group)) for prefix, group in groups]
            for (_, group), original, rate in zip(groups, self._groups, rates):
                if "initial_lr" in group.keys() - original.keys():  # the script has no scheduler
                    put_setting(group, "lr", rate)
            self._take_new_keys(f"{self._name}.class" in settings)
            for (prefix, group), original in zip(groups, self._groups):
                for key in original.keys() - {"lr"}:
                    if f"{prefix}.{key}" in settings:
                        value = settings[f"{prefix}.{key}"]
                        put_setting(group, key, tuple(value) if isinstance(value, list) else value)
            changed = [key for key in self.schedulers if _has_prefix(settings, key)]
            has_new_rate = any(f"{prefix}.lr" in settings for prefix, _ in groups)
            if self.schedulers and all(map(can_replay, self.schedulers.values())):
                has_new_target = any(f"{prefix}.swa_lr" in settings for prefix, _ in groups)
                if changed or has_new_rate or has_new_target:
                    self._replay(rates)
                return
            if has_new_rate:
                for (_, group), rate in zip(groups, rates):
                    _rebase(group, rate)
            for key in changed:
                scheduler = self.schedulers[key]
                for argument, attribute in schedules.arguments_kept(scheduler).items():
                    if f"{key}.{argument}" in settings and attribute in self._states[key]:
                        setattr(scheduler, attribute, self._states[key][attribute])

    def apply_all(self, running_keys: Container[str]) -> None:
        """Give a branch all of the script's settings, and its schedules at the loaded position.

        ``running_keys`` are the keys of a group that hold the optimizer's running state.
        """
        with self._without_added_groups():
            groups, rates = self._optimizer.param_groups, list(map(base_rate, self._groups))
            own_kinds = [key for key, one in self.schedulers.items() if _is_own_kind(one)]
            # Only such a scheduler can tell its present rate, so that stays until it steps.
            kept = _RATES if set(own_kinds) - self.unloaded else set()
            self._take_new_keys(may_be_other_class=True)
            for group, original, rate in zip(groups, self._groups, rates):
                _rebase(group, rate)
                for key in original.keys() - kept:
                    if key not in running_keys:
                        put_setting(group, key, original[key])
            for key, scheduler in self.schedulers.items():
                counts = _counts_of(scheduler) if key in own_kinds else {}
                scheduler.load_state_dict({**_copy(self._states[key]), **counts})
            if any(map(can_replay, self.schedulers.values())):
                self._replay(rates)

    def _take_new_keys(self, may_be_other_class: bool) -> None:
        """Give the loaded groups the keys of the script's kinds of optimizer and scheduler.

        If the snapshot was saved with another kind of optimizer, the loaded state is dropped.
        """
        for group, original in zip(self._optimizer.param_groups, self._groups):
            defaults = getattr(self._optimizer, "defaults", ())
            if may_be_other_class and (original.keys() - group.keys()).intersection(defaults):
                self._optimizer.state.clear()
            for key in {*RATES_IN_GROUPS, *MOMENTUM_BOUNDS} - original.keys():
                group.pop(key, None)
            group.update({key: _copy(original[key]) for key in original.keys() - group.keys()})

    def _replay(self, rates: Sequence[float]) -> None:
        """Step the script's schedulers from their start up to the loaded position.

        Most schedulers compute each rate from the one before, so no shorter way is right for all.
        """
        for group, original in zip(self._optimizer.param_groups, self._groups):
            cycled = CYCLED if "max_momentum" in original else ()
            for key in original.keys() & {*_RATES, *cycled}:
                put_setting(group, key, _copy(original[key]))
        for key, scheduler in self.schedulers.items():
            if can_replay(scheduler):
                scheduler.load_state_dict(_copy(self._states[key]))
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # PyTorch warns that no update has come
                    for _ in range(self._positions[key], self.steps_due.get(key, 0)):
                        scheduler.step()
        original_rates = map(base_rate, self._groups)
        decay = next(
            (rate / original for rate, original in zip(rates, original_rates) if original), 1.0
        )
        if abs(decay - 1) > 1e-9:
            scale_setting([self._optimizer], list(self.schedulers.values()), "lr", decay)

    @contextmanager
    def _without_added_groups(self) -> Iterator[None]:
        """Set the groups that the load has added aside, and then let them follow the first group.

        The script has not said what their settings are. So each keeps the ratio of its rate to the
        first group's, and any other setting that it shared with that group changes with it.
        """
        groups, count = self._optimizer.param_groups, len(self._groups)
        added, before = groups[count:], _settings_of(groups[0])
        parts = [
            (part, _copy(lists_by_group(part)), key in self.unloaded)
            for key, scheduler in self.schedulers.items()
            for part in with_inner([scheduler] if added else [])
        ]
        del groups[count:]
        for part, _, _ in parts:
            for values in lists_by_group(part).values():
                del values[count:]
        try:
            yield
        finally:
            groups += added
        ratios = [_ratio_of_rates(group, before) for group in added]
        for group, ratio in zip(added, ratios):
            _follow(group, before, _settings_of(groups[0]), ratio)
        for part, lists_before, is_unloaded in parts:
            for name, values in lists_by_group(part).items():
                old, is_rate = lists_before.get(name, []), name.endswith(("lrs", "lr"))
                if old[count:] and is_rate and old[0]:
                    values += [value * (values[0] / old[0]) for value in old[count:]]
                elif old[count:]:
                    values += old[count:]
                elif is_unloaded:
                    values += [values[0] * ratio if is_rate else values[0] for ratio in ratios]


def _ratio_of_rates(group: Mapping[str, Any], first: Mapping[str, Any]) -> float:
    keys = [key for key in ("lr", "initial_lr") if key in group and first.get(key)]
    return float(group[keys[0]] / first[keys[0]]) if keys else 1.0


def _follow(
    group: dict[str, Any], before: Mapping[str, Any], now: Mapping[str, Any], ratio: float
) -> None:
    """Change an added group as the first group has changed, from ``before`` to ``now``."""
    for key in before.keys() - now.keys():
        group.pop(key, None)
    for key, value in now.items():
        if key in _RATES and value is not None:
            is_known = key in group and before.get(key)
            put_setting(
                group, key, group[key] * (value / before[key]) if is_known else value * ratio
            )
        elif key not in group or repr(group[key]) == repr(before.get(key)):
            put_setting(group, key, value)


def _rebase(group: dict[str, Any], rate: float) -> None:
    """Scale all the rates of a group, so that its base rate becomes ``rate``."""
    before = base_rate(group)
    for key in group.keys() & _RATES:
        if group[key] is not None:
            put_setting(group, key, float(group[key]) * rate / before if before else rate)


def _is_own_kind(scheduler: Any) -> bool:
    """Return whether a scheduler has none of PyTorch's base classes, as those of timm have not."""
    return not (can_replay(scheduler) or schedules.goes_by_scores(scheduler))


def _counts_of(scheduler: Any) -> dict[str, int]:
    """Return the whole numbers in a scheduler's state that are not among its arguments."""
    arguments = schedules.arguments_kept(scheduler).values()
    state = scheduler.state_dict()
    return {key: state[key] for key in state if type(state[key]) is int and key not in arguments}


def _has_prefix(settings: Mapping[str, Any], prefix: str) -> bool:
    return any(name.startswith(f"{prefix}.") for name in settings)


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _copy(value) for key, value in group.items() if key not in MEMBERS}


def _copy(state: Any) -> Any:
    """Return a copy of a nested state that no load or step can change."""
    return mapped(lambda where, leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, plain(state))
