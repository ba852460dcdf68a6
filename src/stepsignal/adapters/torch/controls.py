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

# These keys of a snapshot are not identifiers, so they cannot collide with an object's name.
_RANDOM = "stepsignal.random"
_SCHEDULERS = "stepsignal.schedulers"


class TorchControls(ReplayingControls, KnowsWeights, ChecksCompleteness):
    """Controls over anything with a ``state_dict``, each by name.

    It also takes random generators, tensors, and dicts of tensors and numbers, and restores
    them in place.
    """

    def __init__(self, **objects: Any) -> None:
        super().__init__({name: unprepared(given) for name, given in objects.items()})
        self._torch_generators = {
            name: given for name, given in objects.items() if isinstance(given, torch.Generator)
        }
        self._replica_devices = _devices_of_replicas(self._objects.values())
        self._objects = {
            name: _with_state(name, given)
            for name, given in self._objects.items()
            if name not in self._torch_generators
        }
        named = self._objects.items()
        self._modules = [name for name, given in named if isinstance(given, torch.nn.Module)]
        self._named_optimizers = {
            name: given for name, given in named if hasattr(given, "param_groups")
        }
        #: The settings that `scale` has changed. A rollback leaves them as they are.
        self._scaled: set[str] = set()
        self._norms = Norms({name: self._objects[name] for name in self._modules})
        self._named_schedulers = {name: given for name, given in named if _is_scheduler(given)}
        self._schedulers = list(self._named_schedulers.values())
        #: Each optimizer and its schedulers, as they were before the last load.
        self._setups: list[schedules.ScriptsSetup] = []
        #: For each scheduler whose state could not be loaded, the step count that it is to have.
        self._positions: dict[str, int] = {}
        self._in_place = [name for name, given in named if isinstance(given, states.InPlace)]
        self._loaders = [
            name
            for name, given in named
            if hasattr(given, "__iter__") and name not in self._modules
        ]
        self._has_checked_loading = False
        #: True from a load until `_wake_loaders` has made the loaders apply their state.
        self._loaders_are_unread = False

    @property
    def _optimizers(self) -> list[Any]:
        return list(self._named_optimizers.values())

    def scale(self, name: str, factor: float) -> None:
        optimizers, setting = chosen_optimizers(name, self._named_optimizers)
        self._scaled.add(setting)
        groups = {id(optimizer.param_groups) for optimizer in optimizers}
        theirs = [one for one in self._schedulers if id(one.optimizer.param_groups) in groups]
        scale_setting(optimizers, theirs if "." in name else self._schedulers, setting, factor)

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
        return {
            name: scheduler
            for name, scheduler in named
            if scheduler.optimizer.param_groups is optimizer.param_groups
        }

    def check_complete(self) -> None:
        strays = schedules.stray_schedulers(self._optimizers, self._schedulers)
        if strays:
            raise ValueError(
                f"the optimizer's scheduler ({', '.join(strays)}) would not be saved, so a resumed "
                "run would begin its schedule again; pass scheduler=... to TrackerHook or "
                "TorchControls"
            )

    def weight_objects(self) -> Iterable[object]:
        return [
            tensor for name in self._weights() for tensor in shards.tensors_of(self._objects[name])
        ]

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
        """Return the trained tensors of a module or an `InPlace`, by name.

        A frozen tensor counts if an optimizer has state for it, since a GAN may have frozen one of
        its networks for the moment.
        """
        optimized = {
            id(tensor)
            for optimizer in self._optimizers
            for tensor in getattr(optimizer, "state", ())
        }
        is_module = isinstance(owner, torch.nn.Module)
        named = owner.named_parameters() if is_module else states.leaves(owner.held, "")
        return {
            name.lstrip("."): tensor
            for name, tensor in named
            if getattr(tensor, "requires_grad", False) or id(tensor) in optimized
        }

    def has_loss_scaler(self) -> bool:
        scalers = (one for one in self._objects.values() if hasattr(one, "get_scale"))
        return any(not hasattr(one, "is_enabled") or one.is_enabled() for one in scalers)

    def is_sharded(self) -> bool:
        tensors = (
            tensor for owner in self._objects.values() for tensor in shards.tensors_of(owner)
        )
        is_spread = any(map(shards.is_spread, tensors))
        return is_spread or self.why_unable("save_part") is not None

    def save(self, path: str) -> None:
        self._write(shards.unspread(self._states(list(self._objects))), path)

    def save_part(self, path: str) -> None:
        unsharded = shards.save(self._states(list(self._objects)), path)
        if _rank() == 0:
            self._write(unsharded, path)

    def _write(self, saved: dict[str, Any], path: str) -> None:
        """Write the file. The first time, read it back to make sure that it can be loaded."""
        torch.save(saved, path)
        if not self._has_checked_loading:
            self._read(path, [])
            self._has_checked_loading = True

    def _states(self, names: list[str]) -> dict[str, Any]:
        saved = {name: states.plain(self._objects[name].state_dict()) for name in names}
        for name in self._named_schedulers.keys() & names:
            scheduler = self._named_schedulers[name]
            saved[name] = internals.without_annealing_functions(saved[name])
            summary = {
                "kind": schedules.kind_of(scheduler),
                "position": schedules.position(scheduler),
            }
            saved.setdefault(_SCHEDULERS, {})[name] = summary
        return {**saved, _RANDOM: {**self._random.save(), "rank": _rank()}}

    def load(self, path: str) -> None:
        self._setups = [
            schedules.ScriptsSetup(name, optimizer, self._schedulers_of(optimizer))
            for name, optimizer in self._named_optimizers.items()
        ]
        saved = self._read(path, list(self._objects))
        self._check_groups(saved, path)
        self._positions = self._unloadable_schedulers(saved)
        with keeping_mode(self._optimizers, only_training=True):
            self._load_objects(
                saved, [name for name in self._objects if name not in self._positions]
            )
        for device in self._devices():
            if random_source(device) is not None:
                continue
            logger.warning(
                "the random state of %s is not restored: its module has no get_rng_state; "
                "draw from a torch.Generator that the controls have",
                device,
            )

    def _check_groups(self, saved: dict[str, Any], path: str) -> None:
        for name, optimizer in self._named_optimizers.items():
            saved_count = len(saved[name].get("param_groups", ()))
            count = len(optimizer.param_groups)
            if saved_count > count:
                raise ValueError(
                    f"{name!r} has {saved_count} parameter groups in {path}, and {count} in the "
                    "script; add the others before training begins, and freeze those that are not "
                    "to train yet"
                )

    def _unloadable_schedulers(self, saved: dict[str, Any]) -> dict[str, int]:
        """Return the schedulers whose state cannot be loaded, each with the step count it needs.

        The snapshot either lacks such a scheduler, or holds one of another kind under its name.
        """
        found = {}
        for name, scheduler in self._named_schedulers.items():
            summary = saved.get(_SCHEDULERS, {}).get(name)
            if name not in saved:
                logger.warning("%r starts at its beginning, since the snapshot lacks it", name)
                found[name] = schedules.position(scheduler)
            elif summary is not None and summary["kind"] != schedules.kind_of(scheduler):
                found[name] = summary["position"]
        return found

    def _load_objects(self, saved: dict[str, Any], names: list[str]) -> None:
        """Load the named objects from a snapshot's contents, and the random state with them."""
        for name in names:
            self._objects[name].load_state_dict(saved[name])
        self._loaders_are_unread = bool(self._loaders)
        # A rank must never take the random state of another.
        if _RANDOM in saved and saved[_RANDOM].get("rank", 0) == _rank():
            self._random.load(saved[_RANDOM])

    def roll_back(self, path: str) -> None:
        names = [name for name in self._objects if self._is_rolled_back(name)]
        with keeping_mode(self._optimizers), keeping_settings(self._optimizers, self._scaled):
            self._roll_back_to(self._read(path, names), names)

    def _roll_back_to(self, saved: dict[str, Any], names: list[str]) -> None:
        for name in names:
            self._objects[name].load_state_dict(saved[name])

    def _is_rolled_back(self, name: str) -> bool:
        """Return whether a rollback restores this object.

        It restores weights, optimizers, scalers, averages of the weights, and any other state that
        is not finite, but never loaders or schedulers. An average is told from data by having the
        shapes of the model's tensors.
        """
        owner = self._objects[name]
        if name in self._loaders or _is_scheduler(owner):
            return False
        if name in (*self._weights(), *self._named_optimizers) or hasattr(owner, "get_scale"):
            return True
        state = {name: owner.state_dict()}
        weights = states.floats_in([self._objects[key].state_dict() for key in self._weights()])
        shapes = {tensor.shape for tensor in states.floats_in(state) if tensor.ndim}
        is_average = shapes and shapes <= {weight.shape for weight in weights}
        return bool(is_average or states.find_non_finite(state))

    def rank_state(self) -> bytes:
        buffer = io.BytesIO()
        weights = self._weights()
        own = [name for name in (*self._loaders, *self._in_place) if name not in weights]
        own = [name for name in own if not shards.has_dtensors(self._objects[name])]
        torch.save(self._states(own), buffer)
        return buffer.getvalue()

    def load_rank_state(self, state: bytes) -> None:
        saved = load_tensors(io.BytesIO(state), "a rank's own state")
        self._load_objects(saved, [name for name in self._objects if name in saved])

    def load_weights(self, path: str) -> None:
        saved = self._read(path, self._weights())
        for name in self._weights():
            self._objects[name].load_state_dict(saved[name])

    def _weights(self) -> list[str]:
        """Return the names of the objects that hold the model's weights."""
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
        """Return, for each entry that is to be loaded, the object whose sharding it follows."""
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
                # The norm of one shard would be mistaken for that of the whole gradient.
                return self.why_unable("save_part")
        if operation in ("scale", "get", "gradient_norms"):
            return None if self._optimizers else "TorchControls was given no optimizer"
        has_model = self._weights() or (self._in_place and operation != "load_weights")
        return None if has_model else "no model was given; pass model=..."

    def keeps_position(self, data: Any) -> bool:
        loaders = [self._objects[name] for name in self._loaders]
        if not set(map(id, loaders)).isdisjoint(map(id, sources_of(data))):
            return True
        # What has no length, such as enumerate(loader), is taken to be a wrapper of the loader.
        has_loader = any(not isinstance(loader, torch.utils.data.Sampler) for loader in loaders)
        return has_loader and length_or_none(data) is None and not wraps_plain_data(data)

    def before_epoch(self, skipping: bool) -> None:
        if not skipping:  # in a resumed epoch, the loop has yet to set the sampler's epoch
            self._wake_loaders()
        super().before_epoch(skipping)

    def before_pass(self, skipping: bool) -> None:
        self._wake_loaders()
        super().before_pass(skipping)

    def _wake_loaders(self) -> None:
        """Make the loaders apply their loaded state, and leave the random state unchanged.

        torchdata applies a loaded state by starting an iterator, which draws a seed.
        """
        if self._loaders_are_unread:
            before = self._random_state()
            self._loaders_are_unread = False
            for name in self._loaders:
                self._objects[name].state_dict()
            self._set_random_state(before)

    def _devices(self) -> list[Any]:
        """Return the accelerators whose random state is saved.

        The devices of the weights come first, because older snapshots have the state of no others.
        """
        modules = [self._objects[name] for name in self._modules]
        weights = [
            tensor for optimizer in self._optimizers for tensor in shards.tensors_of(optimizer)
        ]
        weights += [tensor for module in modules for tensor in module.parameters()]
        others = [tensor for module in modules for tensor in module.buffers()]
        others += [
            tensor for name in self._in_place for tensor in shards.tensors_of(self._objects[name])
        ]
        found = *devices_of(weights), *devices_of(filter(torch.is_tensor, others))
        return list(dict.fromkeys((*found, *self._replica_devices)))

    def _random_state(self) -> dict[str, Any]:
        generators = {
            name: as_text(generator.get_state())
            for name, generator in self._torch_generators.items()
        }
        return {
            **super()._random_state(),
            **random_state(self._devices()),
            "generators": generators,
        }

    def _set_random_state(self, state: dict[str, Any]) -> None:
        super()._set_random_state(state)
        set_random_state(state, self._devices())
        for name in self._torch_generators.keys() & state["generators"].keys():
            self._torch_generators[name].set_state(as_tensor(state["generators"][name]))


def _rank() -> int:
    return int(torch.distributed.get_rank()) if is_distributed() else 0


def _devices_of_replicas(objects: Iterable[Any]) -> list[Any]:
    """Return the devices of every ``DataParallel`` among these objects.

    It draws random numbers on each of its devices, but keeps tensors only on the first.
    """
    parts = (
        part for given in objects if isinstance(given, torch.nn.Module) for part in given.modules()
    )
    return [
        torch.device(part.src_device_obj.type, index)
        for part in parts
        if isinstance(part, torch.nn.DataParallel)
        for index in part.device_ids
    ]


def _is_scheduler(given: Any) -> bool:
    if {"DeepSpeedEngine", "DeepSpeedOptimizer"} & {kind.__name__ for kind in type(given).__mro__}:
        return getattr(given, "lr_scheduler", None) is not None  # they only look like schedulers
    return hasattr(getattr(given, "optimizer", None), "param_groups") and hasattr(given, "step")


def _with_state(name: str, given: Any) -> Any:
    """Return an object with ``state_dict`` and ``load_state_dict`` for what the user gave."""
    given = _unwrap(given)
    if hasattr(given, "state_dict") and hasattr(given, "load_state_dict"):
        return given
    if isinstance(given, (torch.Tensor, dict)):
        return states.InPlace(name, given)
    raise TypeError(
        f"{name} must have state_dict and load_state_dict, or be a random generator, a tensor or "
        f"a dict, got {given!r}"
    )


def _unwrap(given: Any) -> Any:
    """Return the module inside any parallel or compiled wrappers.

    Without a wrapper's prefix on their names, the saved weights fit the plain model.
    """
    if isinstance(given, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        return _unwrap(given.module)
    internals.check(given)
    inner = internals.uncompiled(given)
    return given if inner is None else _unwrap(inner)
