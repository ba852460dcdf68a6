"""Saves, loads and steers PyTorch objects."""

from __future__ import annotations

import io
from contextlib import ExitStack
from functools import partial
from typing import Any, Callable, Iterable, Mapping, Sequence

import torch

from stepsignal.adapters.replaying import ReplayingControls
from stepsignal.adapters.settings import chosen_optimizers
from stepsignal.adapters.torch import internals, schedules, shards, states
from stepsignal.adapters.torch.gradients import Norms, before_each_update
from stepsignal.adapters.torch.group import is_distributed
from stepsignal.adapters.torch.loading import load_tensors
from stepsignal.adapters.torch.prepared import unprepared
from stepsignal.adapters.torch.random_state import (
    as_tensor,
    as_text,
    devices_of,
    random_state,
    set_random_state,
)
from stepsignal.adapters.torch.settings import (
    get_setting,
    keeping_mode,
    keeping_settings,
    scale_setting,
)
from stepsignal.adapters.torch_loaders import sources_of, wraps_plain_data
from stepsignal.arrays.torch_devices import allocated_bytes, random_source
from stepsignal.layers.protocols import ChecksCompleteness, KnowsWeights
from stepsignal.support.checks import length_or_none
from stepsignal.support.errors import logger

_RANDOM = "stepsignal.random"  # no keyword, so it cannot collide with an object's name
_SCHEDULERS = "stepsignal.schedulers"


class TorchControls(ReplayingControls, KnowsWeights, ChecksCompleteness):
    """Controls over anything with a ``state_dict``, each by name.

    It also takes random generators, tensors, and dicts of tensors and numbers, and restores
    them in place.
    """

    def __init__(self, **objects: Any) -> None:
        super().__init__({name: unprepared(one) for name, one in objects.items()})
        self._torch_generators = {
            name: one for name, one in objects.items() if isinstance(one, torch.Generator)
        }
        self._of_replicas = _devices_of_replicas(self._objects.values())
        self._objects = {
            name: _with_state(name, one)
            for name, one in self._objects.items()
            if name not in self._torch_generators
        }
        named = self._objects.items()
        self._modules = [name for name, one in named if isinstance(one, torch.nn.Module)]
        self._named_optimizers = {name: one for name, one in named if hasattr(one, "param_groups")}
        self._optimizers = list(self._named_optimizers.values())
        self._scaled: set[str] = set()
        self._norms = Norms({name: self._objects[name] for name in self._modules})
        self._named_schedulers = {name: one for name, one in named if _is_scheduler(one)}
        self._schedulers = list(self._named_schedulers.values())
        self._setups: list[schedules.ScriptsSetup] = []  # as they were before the last load
        #: For each scheduler whose state could not be loaded, the step count that it is to have.
        self._positions: dict[str, int] = {}
        self._in_place = [name for name, one in named if isinstance(one, states.InPlace)]
        self._loaders = [
            n for n, one in named if hasattr(one, "__iter__") and n not in self._modules
        ]
        self._has_checked_loading = self._loaders_are_unread = False

    def scale(self, name: str, factor: float) -> None:
        optimizers, setting = chosen_optimizers(name, self._named_optimizers)
        self._scaled.add(setting)
        groups = {id(one.param_groups) for one in optimizers}
        own = [one for one in self._schedulers if id(one.optimizer.param_groups) in groups]
        scale_setting(optimizers, own if "." in name else self._schedulers, setting, factor)

    def get(self, name: str) -> Any:
        return get_setting(*chosen_optimizers(name, self._named_optimizers))

    def watch_updates(self, function: Callable[[str], object]) -> Callable[[], object]:
        hooks = ExitStack()
        for name, optimizer in self._named_optimizers.items():
            hooks.enter_context(before_each_update(optimizer, partial(function, name)))
        return hooks.close

    def gradient_norms(self, optimizer: str, per_layer: bool) -> tuple[Any, dict[str, Any]] | None:
        with torch.no_grad():
            return self._norms.of(self._named_optimizers[optimizer], per_layer)

    def device_bytes(self) -> int | None:
        sizes = [size for size in map(allocated_bytes, self._devices()) if size is not None]
        return sum(sizes) if sizes else None

    def learning_rates(self) -> Sequence[float]:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        rates = (group.get("initial_lr", group.get("lr")) for group in groups)
        return [float(rate) for rate in rates if rate is not None]

    def optimizer_settings(self) -> Mapping[str, Any]:
        found = {}
        for name, optimizer in self._named_optimizers.items():
            found.update(schedules.settings_of_optimizer(name, optimizer))
        for name, scheduler in self._named_schedulers.items():
            found.update(schedules.settings_of_scheduler(name, scheduler))
        return found

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        for setup in self._setups:
            setup.apply(settings, self._positions)

    def _schedulers_of(self, optimizer: Any) -> dict[str, Any]:
        named = self._named_schedulers.items()
        return {n: one for n, one in named if one.optimizer.param_groups is optimizer.param_groups}

    def check_complete(self) -> None:
        strays = schedules.stray_schedulers(self._optimizers, self._schedulers)
        if strays:
            raise ValueError(
                f"the optimizer's scheduler ({', '.join(strays)}) would not be saved, so a resumed "
                "run would begin its schedule again; pass scheduler=... to TrackerHook or "
                "TorchControls"
            )

    def weight_objects(self) -> Iterable[object]:
        return [one for name in self._weights() for one in shards.tensors_of(self._objects[name])]

    def snapshot_file_name(self) -> str:
        return "model.pt"

    def find_non_finite(self) -> Mapping[str, float] | None:
        trained = {name: self._trained_in(self._objects[name]) for name in self._weights()}
        if not any(trained.values()):
            return None
        for name, optimizer in self._named_optimizers.items():
            trained[name] = {"state": optimizer.state_dict().get("state", {})}
        return states.find_non_finite(trained)

    def _trained_in(self, owner: Any) -> dict[str, Any]:
        """A GAN may have frozen a network for the moment, but its optimizer has a state for it."""
        optimized = {id(one) for each in self._optimizers for one in getattr(each, "state", ())}
        is_module = isinstance(owner, torch.nn.Module)
        named = owner.named_parameters() if is_module else states.leaves(owner.held, "")
        return {
            name.lstrip("."): one
            for name, one in named
            if getattr(one, "requires_grad", False) or id(one) in optimized
        }

    def has_loss_scaler(self) -> bool:
        scalers = (one for one in self._objects.values() if hasattr(one, "get_scale"))
        return any(not hasattr(one, "is_enabled") or one.is_enabled() for one in scalers)

    def is_sharded(self) -> bool:
        tensors = (one for each in self._objects.values() for one in shards.tensors_of(each))
        is_spread = any(map(shards.is_spread, tensors))
        return is_spread or self.why_unable("save_part") is not None

    def save(self, path: str) -> None:
        self._write(shards.unspread(self._states(list(self._objects))), path)

    def save_part(self, path: str) -> None:
        rest = shards.save(self._states(list(self._objects)), path)
        if _rank() == 0:
            self._write(rest, path)

    def _write(self, saved: dict[str, Any], path: str) -> None:
        torch.save(saved, path)
        if not self._has_checked_loading:
            self._read(path, [])
            self._has_checked_loading = True

    def _states(self, names: list[str]) -> dict[str, Any]:
        saved = {name: states.plain(self._objects[name].state_dict()) for name in names}
        for name in self._named_schedulers.keys() & names:
            one = self._named_schedulers[name]
            saved[name] = internals.without_annealing_functions(saved[name])
            kept = {"kind": schedules.kind_of(one), "position": schedules.position(one)}
            saved.setdefault(_SCHEDULERS, {})[name] = kept
        return {**saved, _RANDOM: {**self._random.save(), "rank": _rank()}}

    def load(self, path: str) -> None:
        self._setups = [
            schedules.ScriptsSetup(name, one, self._schedulers_of(one))
            for name, one in self._named_optimizers.items()
        ]
        saved = self._read(path, list(self._objects))
        self._check_groups(saved, path)
        self._positions = self._unloadable_schedulers(saved)
        with keeping_mode(self._optimizers, only_training=True):
            self._take(saved, [name for name in self._objects if name not in self._positions])
        for device in (one for one in self._devices() if random_source(one) is None):
            logger.warning(
                "the random state of %s is not restored: its module has no get_rng_state; "
                "draw from a torch.Generator that the controls have",
                device,
            )

    def _check_groups(self, saved: dict[str, Any], path: str) -> None:
        for name, optimizer in self._named_optimizers.items():
            then, now = len(saved[name].get("param_groups", ())), len(optimizer.param_groups)
            if then > now:
                raise ValueError(
                    f"{name!r} has {then} parameter groups in {path}, and {now} in the script; "
                    "add the others before training begins, and freeze those that are not to "
                    "train yet"
                )

    def _unloadable_schedulers(self, saved: dict[str, Any]) -> dict[str, int]:
        """Return those that the snapshot lacks or has of another kind, with the saved position."""
        found = {}
        for name, one in self._named_schedulers.items():
            kept = saved.get(_SCHEDULERS, {}).get(name)
            if name not in saved:
                logger.warning("%r starts at its beginning, since the snapshot lacks it", name)
                found[name] = schedules.position(one)
            elif kept is not None and kept["kind"] != schedules.kind_of(one):
                found[name] = kept["position"]
        return found

    def _take(self, saved: dict[str, Any], names: list[str]) -> None:
        for name in names:
            self._objects[name].load_state_dict(saved[name])
        self._loaders_are_unread = bool(self._loaders)
        if _RANDOM in saved and saved[_RANDOM].get("rank", 0) == _rank():  # never another's noise
            self._random.load(saved[_RANDOM])

    def roll_back(self, path: str) -> None:
        names = [name for name in self._objects if self._is_rolled_back(name)]
        with keeping_mode(self._optimizers), keeping_settings(self._optimizers, self._scaled):
            self._roll_back_to(self._read(path, names), names)

    def _roll_back_to(self, saved: dict[str, Any], names: list[str]) -> None:
        for name in names:
            self._objects[name].load_state_dict(saved[name])

    def _is_rolled_back(self, name: str) -> bool:
        """An average is told from data by having the shapes of the model's tensors."""
        one = self._objects[name]
        if name in self._loaders or _is_scheduler(one):
            return False
        if name in (*self._weights(), *self._named_optimizers) or hasattr(one, "get_scale"):
            return True
        own = {name: one.state_dict()}
        of_model = states.floats_in([self._objects[each].state_dict() for each in self._weights()])
        shapes = {each.shape for each in states.floats_in(own) if each.ndim}
        fits = shapes and shapes <= {each.shape for each in of_model}
        return bool(fits or states.find_non_finite(own))

    def rank_state(self) -> bytes:
        buffer, weights = io.BytesIO(), self._weights()
        own = [name for name in (*self._loaders, *self._in_place) if name not in weights]
        own = [name for name in own if not shards.has_dtensors(self._objects[name])]
        torch.save(self._states(own), buffer)
        return buffer.getvalue()

    def load_rank_state(self, state: bytes) -> None:
        saved = load_tensors(io.BytesIO(state), "a rank's own state")
        self._take(saved, [name for name in self._objects if name in saved])

    def load_weights(self, path: str) -> None:
        saved = self._read(path, self._weights())
        for name in self._weights():
            self._objects[name].load_state_dict(saved[name])

    def _weights(self) -> list[str]:
        return self._modules + [name for name in self._in_place if self._objects[name].is_trained]

    def _read(self, path: str, names: list[str]) -> Any:
        with open(path, "rb") as file:
            saved = load_tensors(file, path)
        names = [name for name in names if name in saved or name not in self._named_schedulers]
        missing = [name for name in names if name not in saved]
        if missing:
            present = sorted(set(saved) - {_RANDOM, _SCHEDULERS})
            raise ValueError(f"{path} lacks {missing}; it has {present}")
        return shards.load(saved, path, self._owners_of(saved, names))

    def _owners_of(self, saved: dict[str, Any], names: list[str]) -> dict[str, Any]:
        """For each entry that is to be loaded, the object by which it is sharded."""
        return {name: self._objects[name] for name in names}

    def why_unable(self, operation: str) -> str | None:
        objects = self._objects.values()
        if operation not in ("scale", "get") and any(map(shards.is_under_zero, objects)):
            return shards.refusal("DeepSpeed")
        if operation == "save_part":
            return next(filter(None, map(shards.why_unsupported, objects)), None)
        if operation == "gradient_norms":
            internals.check_norms()
            if self.why_unable("save_part") is not None:
                return self.why_unable("save_part")  # a part's norm would pass for the whole's
        if operation in ("scale", "get", "gradient_norms"):
            return None if self._optimizers else "TorchControls was given no optimizer"
        has_model = self._weights() or (self._in_place and operation != "load_weights")
        return None if has_model else "no model was given; pass model=..."

    def keeps_position(self, data: Any) -> bool:
        loaders = [self._objects[name] for name in self._loaders]
        if not set(map(id, loaders)).isdisjoint(map(id, sources_of(data))):
            return True
        # What has no length, such as enumerate(loader), is taken to be a wrapper of the loader.
        has_loader = any(not isinstance(one, torch.utils.data.Sampler) for one in loaders)
        return has_loader and length_or_none(data) is None and not wraps_plain_data(data)

    def before_epoch(self, skipping: bool) -> None:
        if not skipping:  # or else the loop has yet to set the sampler's epoch
            self._wake_loaders()
        super().before_epoch(skipping)

    def before_pass(self, skipping: bool) -> None:
        self._wake_loaders()
        super().before_pass(skipping)

    def _wake_loaders(self) -> None:
        """torchdata takes up a loaded state by starting an iterator, which draws a seed."""
        if self._loaders_are_unread:
            self._loaders_are_unread, before = False, self._random_state()
            for name in self._loaders:
                self._objects[name].state_dict()
            self._set_random_state(before)

    def _devices(self) -> list[Any]:
        """The weights' come first: older snapshots have the random state of no others."""
        modules = [self._objects[name] for name in self._modules]
        weights = [one for each in self._optimizers for one in shards.tensors_of(each)]
        weights += [one for module in modules for one in module.parameters()]
        others = [one for module in modules for one in module.buffers()]
        others += [one for name in self._in_place for one in shards.tensors_of(self._objects[name])]
        found = *devices_of(weights), *devices_of(filter(torch.is_tensor, others))
        return list(dict.fromkeys((*found, *self._of_replicas)))

    def _random_state(self) -> dict[str, Any]:
        own = {name: as_text(one.get_state()) for name, one in self._torch_generators.items()}
        return {**super()._random_state(), **random_state(self._devices()), "generators": own}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        super()._set_random_state(state)
        set_random_state(state, self._devices())
        for name in self._torch_generators.keys() & state["generators"].keys():
            self._torch_generators[name].set_state(as_tensor(state["generators"][name]))


def _rank() -> int:
    return int(torch.distributed.get_rank()) if is_distributed() else 0


def _devices_of_replicas(objects: Iterable[Any]) -> list[Any]:
    """``DataParallel`` draws on each of its devices, and keeps tensors only on the first."""
    parts = (part for one in objects if isinstance(one, torch.nn.Module) for part in one.modules())
    return [
        torch.device(part.src_device_obj.type, index)
        for part in parts
        if isinstance(part, torch.nn.DataParallel)
        for index in part.device_ids
    ]


def _is_scheduler(one: Any) -> bool:
    if {"DeepSpeedEngine", "DeepSpeedOptimizer"} & {kind.__name__ for kind in type(one).__mro__}:
        return getattr(one, "lr_scheduler", None) is not None  # they only look like one
    return hasattr(getattr(one, "optimizer", None), "param_groups") and hasattr(one, "step")


def _with_state(name: str, one: Any) -> Any:
    one = _unwrap(one)
    if hasattr(one, "state_dict") and hasattr(one, "load_state_dict"):
        return one
    if isinstance(one, (torch.Tensor, dict)):
        return states.InPlace(name, one)
    raise TypeError(
        f"{name} must have state_dict and load_state_dict, or be a random generator, a tensor or "
        f"a dict, got {one!r}"
    )


def _unwrap(one: Any) -> Any:
    """Without a wrapper's prefix on their names, the weights fit the plain model."""
    if isinstance(one, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        return _unwrap(one.module)
    internals.check(one)
    inner = internals.uncompiled(one)
    return one if inner is None else _unwrap(inner)
