"""The part of the controls that gives a resumed run the same data and the same random numbers."""

from __future__ import annotations

from typing import Any, Mapping

import torch

from stepsignal.adapters.replaying import ReplayingControls
from stepsignal.adapters.torch import random_state
from stepsignal.adapters.torch.parts import Parts
from stepsignal.adapters.torch.prepared import unprepared
from stepsignal.adapters.torch_loaders import sources_of, wraps_plain_data
from stepsignal.support.checks import length_or_none


class TorchReplay(ReplayingControls):
    """The base of `TorchControls`. It keeps the random state and the loaders' positions."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        generators = {key: one for key, one in objects.items() if isinstance(one, torch.Generator)}
        super().__init__(
            {key: unprepared(objects[key]) for key in objects if key not in generators}
        )
        self._torch_generators = generators
        #: ``DataParallel`` draws random numbers on devices that it keeps no tensors on.
        self._replica_devices = [
            torch.device(device.type, index)
            for given in self._objects.values()
            for part in (given.modules() if isinstance(given, torch.nn.Module) else ())
            if isinstance(part, torch.nn.DataParallel)
            for device in random_state.devices_of(given.parameters())[:1]
            for index in part.device_ids
        ]
        self._parts = Parts(self._objects)
        self._objects = self._parts.all
        #: True from a load until `_wake_loaders` has made the loaders apply their state.
        self._loaders_are_unread = False

    def keeps_position(self, data: Any) -> bool:
        loaders = self._parts.loaders.values()
        if loaders and not set(map(id, loaders)).isdisjoint(map(id, sources_of(data))):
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
            before, self._loaders_are_unread = self._random_state(), False
            for loader in self._parts.loaders.values():
                loader.state_dict()
            self._set_random_state(before)

    def _devices(self) -> list[Any]:
        """Return the accelerators whose random state is saved."""
        return list(dict.fromkeys((*self._parts.devices(), *self._replica_devices)))

    def _random_state(self) -> dict[str, Any]:
        named = self._torch_generators.items()
        generators = {name: random_state.as_text(one.get_state()) for name, one in named}
        of_devices = random_state.random_state(self._devices())
        return {**super()._random_state(), **of_devices, "generators": generators}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        super()._set_random_state(state)
        random_state.set_random_state(state, self._devices())
        for name in self._torch_generators.keys() & state["generators"].keys():
            saved = random_state.as_tensor(state["generators"][name])
            self._torch_generators[name].set_state(saved)
