"""Saves, loads and steers PyTorch objects."""

from __future__ import annotations

import io
from contextlib import ExitStack
from functools import partial
from typing import Any, Callable, Iterable, Mapping, Sequence

import torch

from stepsignal.adapters.settings import chosen_optimizers
from stepsignal.adapters.torch import (
    compiled,
    frozen,
    internals,
    intervals,
    lazy,
    param_groups,
    schedules,
    settings,
    shards,
    states,
)
from stepsignal.adapters.torch.gradients import Norms, before_each_update
from stepsignal.adapters.torch.loading import load_tensors
from stepsignal.adapters.torch.param_groups import SavedOptimizer
from stepsignal.adapters.torch.saving import TorchSaving, own_rank
from stepsignal.adapters.torch.scripts_setup import ScriptsSetup
from stepsignal.adapters.torch.settings import with_inner
from stepsignal.adapters.torch.wrappers import load_state, state_of
from stepsignal.arrays.torch_devices import allocated_bytes, random_source
from stepsignal.layers.protocols import (
    Branches,
    ChecksCompleteness,
    ExpectsPosition,
    KnowsWeights,
    Position,
)
from stepsignal.support.errors import logger

# These keys of a snapshot are not identifiers, so they cannot collide with an object's name.
_LAYOUTS = "stepsignal.layouts"
_RANDOM = "stepsignal.random"
_SCHEDULERS = "stepsignal.schedulers"


class TorchControls(TorchSaving, KnowsWeights, ChecksCompleteness, Branches, ExpectsPosition):
    """Controls over anything with a ``state_dict``, each by name.

    It also takes random generators, tensors, and dicts of tensors and numbers, and restores
    them in place.

    A snapshot's ``model.pt`` is a dict of their states, by name. It also has the random state of
    each device that they are on.

    A resume rebuilds the parameter groups that the loop had added. A group whose tensors are not
    among the controls, or which has its own function in a ``LambdaLR``, must be added in
    ``before_load``. With lazy modules, run one batch before training, or a rollback after a resume
    may initialize them anew.

    A rollback takes back the modules, the optimizers' running state, a scaler, and any object whose
    tensors have the same shapes as the model's, such as an average of the weights.

    A branch takes each weight's running state by name, so it may group the weights differently. A
    scheduler is stepped as often as the parent's had been; see also `Stepped`. A group that the
    parent's loop had added keeps the ratio of its rate to the first group's.

    A save copies after the work of each device's current stream. If you update weights on another
    stream, make the current one wait for it. The loop waits for the whole write if a tensor is
    quantized, is on a lazy device, or is a subclass with its own storage.
    """

    def __init__(self, **objects: Any) -> None:
        super().__init__(objects)
        self._named_optimizers = self._parts.optimizers
        self._given_optimizers = {name: objects[name] for name in self._named_optimizers}
        for optimizer in self._optimizers:
            param_groups.first_count(optimizer)  # any further group comes during the run
        self._schedulers = list(self._parts.schedulers.values())
        #: The settings that `scale` has changed. A rollback leaves them as they are.
        self._scaled: set[str] = set()
        self._norms = Norms(self._parts.modules)
        #: Each optimizer and its schedulers, as they were before the last load.
        self._setups: list[ScriptsSetup] = []
        #: Where in the run the snapshot is that a `Resume` is about to load.
        self._position: Position | None = None

    @property
    def _optimizers(self) -> list[Any]:
        return list(self._named_optimizers.values())

    def scale(self, name: str, factor: float) -> None:
        optimizers, setting = chosen_optimizers(name, self._named_optimizers)
        self._scaled.add(setting)
        theirs = [one for one in self._schedulers if schedules.drives(one, optimizers[0])]
        schedulers = theirs if "." in name else self._schedulers
        settings.scale_setting(optimizers, schedulers, setting, factor)

    def get(self, name: str) -> Any:
        return settings.get_setting(*chosen_optimizers(name, self._named_optimizers))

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
        for name, scheduler in self._parts.schedulers.items():
            found.update(schedules.settings_of_scheduler(name, scheduler))
        return found

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        for setup in self._setups:
            setup.apply(settings)

    def check_complete(self) -> None:
        self._watch_unsaved_weights()
        strays = schedules.stray_schedulers(self._optimizers, self._schedulers)
        if strays:
            raise ValueError(
                f"the optimizer's scheduler ({', '.join(strays)}) would not be saved, so a resumed "
                "run would begin its schedule again; pass scheduler=... to TrackerHook or "
                "TorchControls"
            )

    def _watch_unsaved_weights(self) -> None:
        """Keep the weights that older snapshots lack, and that training is about to change."""
        frozen.watch(self._parts.modules.values(), self._optimizers)
        lazy.watch(self._parts.modules.values(), self._optimizers)

    def weight_objects(self) -> Iterable[object]:
        return [each for one in self._parts.weights().values() for each in shards.tensors_of(one)]

    def has_loss_scaler(self) -> bool:
        scalers = self._parts.scalers.values()
        return any(not hasattr(one, "is_enabled") or one.is_enabled() for one in scalers)

    def is_sharded(self) -> bool:
        tensors = (each for one in self._objects.values() for each in shards.tensors_of(one))
        return any(map(shards.is_spread, tensors)) or self._why_out_of_reach() is not None

    def _why_out_of_reach(self) -> str | None:
        """Return why the ranks cannot save the model together, if it is sharded in such a way."""
        objects = self._objects.values()
        if any(map(shards.is_under_zero, objects)):
            return shards.refusal("DeepSpeed")
        return next(filter(None, map(shards.why_unsupported, objects)), None)

    def _state_of(self, name: str) -> Any:
        return state_of(self._objects[name], self._saves_jointly)

    def _states(self, names: list[str]) -> dict[str, Any]:
        saved = {name: states.plain(self._state_of(name)) for name in names}
        for name in self._parts.schedulers.keys() & names:
            scheduler = self._parts.schedulers[name]
            saved[name] = internals.without_annealing_functions(saved[name])
            saved.setdefault(_SCHEDULERS, {})[name] = schedules.summary_of(scheduler)
        optimizers = {name: one for name, one in self._named_optimizers.items() if name in names}
        if optimizers:
            weights, steered = self._parts.named_weights(), settings.steered_keys(self._scaled)
            saved[_LAYOUTS] = {
                name: param_groups.layout_of(one, weights, steered)
                for name, one in optimizers.items()
            }
        return {**saved, _RANDOM: {**self._random.save(), "rank": own_rank()}}

    def expect_position(self, position: Position) -> None:
        self._position = position

    def load(self, path: str) -> None:
        self._load(path, is_branch=False)

    def branch(self, path: str) -> None:
        self._load(path, is_branch=True)

    def _load(self, path: str, is_branch: bool) -> None:
        """Note the script's setup, fit the groups and the saved states together, and load."""
        names = list(self._objects)
        saved = self._read(path, names)
        position, self._position = self._position, None
        if not (is_branch or _LAYOUTS in saved):
            position = None  # an earlier release may have left a scheduler out of its snapshots
        optimizers = self._saved_optimizers(saved, path)
        setups = {
            name: ScriptsSetup(name, optimizer, self._parts.schedulers)
            for name, optimizer in self._named_optimizers.items()
        }
        unloaded = {name for name in self._parts.schedulers if not self._fits(name, saved)}
        steps_due = self._steps_due(saved, position, is_branch)
        for name, optimizer in optimizers.items():
            setup = setups[name]
            optimizer.rebuild(self._handles_of(name), [*with_inner([*setup.schedulers.values()])])
            if not (is_branch or (position and position.is_in_later_stage)):
                optimizer.check_same_layout()
            elif not optimizer.is_same_layout():
                unloaded.update(setup.schedulers)  # their saved lists are of other groups
            saved[name] = optimizer.fitted_state()
            setup.unloaded, setup.steps_due = unloaded, steps_due
        self._extend_functions(saved, path, unloaded)
        saved = self._with_shards(saved, path, names)
        if is_branch:
            self._prepare_branch(saved, position)
        with settings.loading(self._optimizers, self._schedulers):
            self._load_objects(saved, [name for name in names if name not in unloaded])
        self._setups = list(setups.values())
        if is_branch:
            self._setups = []  # this leaves nothing for `set_optimizer_settings` to do
            for name, setup in setups.items():
                setup.apply_all(optimizers[name].running_keys)
        for device in self._devices():
            if random_source(device) is not None:
                continue
            logger.warning(
                "the random state of %s is not restored: its module has no get_rng_state; "
                "draw from a torch.Generator that the controls have",
                device,
            )

    def _saved_optimizers(self, saved: dict[str, Any], path: str) -> dict[str, SavedOptimizer]:
        layouts, weights = saved.get(_LAYOUTS, {}), self._parts.named_weights()
        return {
            name: SavedOptimizer(
                f"{name!r} in {path}", one, saved[name], layouts.get(name), weights
            )
            for name, one in self._named_optimizers.items()
        }

    def _extend_functions(self, saved: dict[str, Any], path: str, unloaded: set[str]) -> None:
        """Give each ``LambdaLR`` the functions of the groups that have been rebuilt."""
        for name in (self._parts.schedulers.keys() & saved.get(_SCHEDULERS, {})) - unloaded:
            parts = with_inner([self._parts.schedulers[name]])
            for part, shared in zip(parts, saved[_SCHEDULERS][name].get("functions", ())):
                param_groups.extend_functions(f"{name!r} in {path}", part, shared)

    def _handles_of(self, optimizer: str) -> list[Any]:
        """Return the wrappers through which the script may reach the optimizer of this name."""
        return [self._given_optimizers[optimizer]]

    def _prepare_branch(self, saved: dict[str, Any], position: Position | None) -> None:
        """Take what a branch must not inherit out of a snapshot's contents."""

    def _fits(self, scheduler: str, saved: dict[str, Any]) -> bool:
        """Return whether the snapshot has a scheduler of the same kind under this name."""
        kind = schedules.kind_of(self._parts.schedulers[scheduler])
        summary = saved.get(_SCHEDULERS, {}).get(scheduler, {"kind": kind})
        return scheduler in saved and summary["kind"] == kind

    def _steps_due(
        self, saved: dict[str, Any], position: Position | None, is_branch: bool
    ) -> dict[str, int]:
        """Return how often each scheduler must have stepped, in case its curve is another now."""
        found = {}
        for name, scheduler in self._parts.schedulers.items():
            summary = saved.get(_SCHEDULERS, {}).get(name)
            if summary is None and "last_epoch" in saved.get(name, ()):  # as release 0.2 saved it
                summary = {"kind": [], "position": saved[name]["last_epoch"]}
            steps = intervals.steps_due(scheduler, summary, position)
            if steps is not None:
                found[name] = steps
            elif is_branch and schedules.can_replay(scheduler):
                raise ValueError(
                    f"the branch cannot find its place on the curve of {name!r}: the parent had no "
                    "such schedule, and the loop may step it after each update or after each "
                    'epoch. Say which, as in Stepped(scheduler, every="step") or every="epoch"; '
                    "Stepped is in stepsignal.adapters.torch"
                )
            elif not (is_branch or self._fits(name, saved)):
                logger.warning("%r starts at its beginning, since the snapshot lacks it", name)
        return found

    def _load_objects(self, saved: dict[str, Any], names: list[str]) -> None:
        """Load the named objects from a snapshot's contents, and the random state with them."""
        for name in names:
            load_state(self._objects[name], saved[name])
        self._loaders_are_unread = bool(self._parts.loaders)
        # A rank must never take the random state of another.
        if _RANDOM in saved and saved[_RANDOM].get("rank", 0) == own_rank():
            self._random.load(saved[_RANDOM])

    def roll_back(self, path: str) -> None:
        names = [name for name in self._objects if self._parts.is_rolled_back(name)]
        saved = self._read(path, names)
        for name, optimizer in self._saved_optimizers(saved, path).items():
            saved[name] = optimizer.fitted_state()  # the groups that have come since then stay
        with settings.rolling_back(self._optimizers, self._scaled):
            self._roll_back_to(self._with_shards(saved, path, names), names)

    def _roll_back_to(self, saved: dict[str, Any], names: list[str]) -> None:
        for name in names:
            load_state(self._objects[name], saved[name])

    def rank_state(self) -> bytes:
        buffer, parts = io.BytesIO(), self._parts
        own = [name for name in (*parts.loaders, *parts.in_place) if name not in parts.weights()]
        own = [name for name in own if not shards.has_dtensors(self._objects[name])]
        torch.save(self._states(own), buffer)
        return buffer.getvalue()

    def load_rank_state(self, state: bytes) -> None:
        saved = load_tensors(io.BytesIO(state), "a rank's own state")
        self._load_objects(saved, [name for name in self._objects if name in saved])

    def load_weights(self, path: str) -> None:
        weights = self._parts.weights()
        saved = self._with_shards(self._read(path, list(weights)), path, list(weights))
        for name, owner in weights.items():
            load_state(owner, saved[name])

    def _read(self, path: str, names: list[str]) -> Any:
        """Return a snapshot's contents, checked for these objects and their bases."""
        with open(path, "rb") as file:
            saved = load_tensors(file, path)
        names = [name for name in names if name in saved or name not in self._parts.schedulers]
        missing = [name for name in names if name not in saved]
        if missing:
            present = sorted(set(saved) - {_LAYOUTS, _RANDOM, _SCHEDULERS})
            raise ValueError(f"{path} lacks {missing}; it has {present}")
        owners = self._owners_of(saved, names)
        for name, owner in owners.items():
            if isinstance(owner, torch.nn.Module):
                saved[name] = self._with_names_of(owner, saved[name])
            if frozen.lacks_base(saved[name]):
                frozen.check_base(owner, saved[name], path)
        return saved

    def _with_names_of(self, module: Any, state: Any) -> Any:
        return compiled.with_names_of(module, state)

    def _with_shards(self, saved: dict[str, Any], path: str, names: list[str]) -> dict[str, Any]:
        """Return a snapshot's contents with the sharded tensors of these objects in them."""
        return shards.load(saved, path, self._owners_of(saved, [n for n in names if n in saved]))

    def _owners_of(self, saved: dict[str, Any], names: list[str]) -> dict[str, Any]:
        """Return, for each entry that is to be loaded, the object whose sharding it follows."""
        return {name: self._objects[name] for name in names}

    def why_unable(self, operation: str) -> str | None:
        parts, objects = self._parts, self._objects.values()
        if operation not in ("scale", "get") and any(map(shards.is_under_zero, objects)):
            return shards.refusal("DeepSpeed")
        lack = internals.lack_for(operation, objects, with_inner(self._schedulers))
        if operation in ("save_part", "gradient_norms"):
            # The norm of one shard would be mistaken for that of the whole gradient.
            lack = self._why_out_of_reach() or lack
        if lack is not None or operation == "save_part":
            return lack
        if operation in ("scale", "get", "gradient_norms"):
            return None if self._optimizers else "TorchControls was given no optimizer"
        has_model = parts.weights() or (parts.in_place and operation != "load_weights")
        return None if has_model else "no model was given; pass model=..."
