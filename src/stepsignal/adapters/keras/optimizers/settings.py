"""Reads and changes the optimizers' settings."""

from __future__ import annotations

import warnings
import zlib
from numbers import Real
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from stepsignal.adapters import settings
from stepsignal.adapters.keras.internals import current_value
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.keras.optimizers import internals
from stepsignal.adapters.keras.optimizers.collection import Optimizers, batch_count
from stepsignal.adapters.replaying import ReplayingControls

OUT_OF_REACH = "keep the Keras optimizers that train_step uses as attributes of the model"


class SettingControls(ReplayingControls):
    """The half of the Keras controls that reads and changes settings."""

    def __init__(self, library: Library, model: Any) -> None:
        super().__init__({})
        self._library, self._unsynced = library, model
        self.optimizers = Optimizers(library, model)
        self._readers: dict[str, Callable[[], Any]] = {}

    @property
    def _model(self) -> Any:
        return self._library.synced(self._unsynced)

    def scale(self, name: str, factor: float) -> None:
        self._library.synced(self._unsynced)
        leaves, setting = self.optimizers.chosen(name)
        if setting != "learning_rate":
            values = (leaf.get_config().get(setting) for leaf in leaves)
            if any(isinstance(value, (float, np.floating)) for value in values):
                raise settings.constant_setting(name, "Keras keeps only 'lr' in a variable")
            raise settings.unknown_setting(name, ["lr"])
        if any(internals.rate_variable(leaf) is None for leaf in leaves):
            raise settings.constant_setting(
                name, "give the optimizer a number instead of a schedule"
            )
        if factor != 1 and self.optimizers.has_own_step and not self.optimizers.updates():
            message = f"{name!r} decays only in optimizers that have made no update"
            warnings.warn(f"{message}; {OUT_OF_REACH}", stacklevel=2)
        for rate in self.optimizers.rates(leaves):
            rate.assign(rate * factor)

    def learning_rates(self) -> Sequence[float]:
        self._library.synced(self._unsynced)
        return [float(self._library.to_numpy(rate)) for rate in self.optimizers.rates()]

    def optimizer_settings(self) -> dict[str, Any]:
        """Return every optimizer's settings and which weights train, which tell stages apart."""
        found: dict[str, Any] = {}
        for name, optimizer in self._named_leaves().items():
            found.update(settings.settings_in_config(name, optimizer))
        trainable = set(map(id, self._model.trainable_weights))
        flags = bytes(id(weight) in trainable for weight in self._model.weights)
        if flags:
            found["model.trainable"] = f"{sum(flags)} of {len(flags)}, #{zlib.crc32(flags):08x}"
        return found

    def set_optimizer_settings(self, wanted: Mapping[str, Any]) -> None:
        """Set each fixed learning rate in ``wanted``. A snapshot holds no other setting."""
        for name, optimizer in self._named_leaves().items():
            variable = internals.rate_variable(optimizer)
            if variable is not None and f"{name}.lr" in wanted:
                self._library.assign(variable, wanted[f"{name}.lr"])

    def _named_leaves(self) -> dict[str, Any]:
        """Return the optimizers named by index, since Keras's names vary between processes."""
        self._library.synced(self._unsynced)
        leaves = enumerate(self.optimizers.leaves())
        return {f"optimizer_{index}" if index else "optimizer": leaf for index, leaf in leaves}

    def get(self, name: str) -> Any:
        """Return a setting after a step, without fetching it from the device."""
        if name not in self._readers:
            self._library.synced(self._unsynced)
            leaves, setting = self.optimizers.chosen(name)
            if not leaves:
                raise ValueError(f"no optimizer has {name!r} yet; call model.build(...) before fit")
            # Until its first update, an optimizer that trains looks like an unused default.
            if len(leaves) > 1 and self.optimizers.has_own_step:
                active = [leaf for leaf in leaves if self.optimizers.batches_of(leaf)]
                if not active:
                    return self._reader(leaves[-1], setting)()
                leaves = active
            self._readers[name] = self._reader(leaves[0], setting)
        return self._readers[name]()

    def _reader(self, optimizer: Any, setting: str) -> Callable[[], Any]:
        if setting == "learning_rate":
            return self._rate_reader(optimizer)
        if not _is_number(getattr(optimizer, setting, None)):
            known = [key for key, value in vars(optimizer).items() if isinstance(value, float)]
            known = [settings.SHORT_NAMES.get(key, key) for key in known if not key.startswith("_")]
            raise settings.unknown_setting(setting, ["lr", *known])
        return lambda: getattr(optimizer, setting)

    def _rate_reader(self, optimizer: Any) -> Callable[[], Any]:
        """Return a function that reads the learning rate, for a schedule at the last update."""
        library, model = self._library, self._unsynced
        schedule = internals.schedule_of(library, optimizer)
        size = getattr(optimizer, "gradient_accumulation_steps", None) or 1

        def at_last_update(batches: Any) -> Any:
            return schedule(library.ops.maximum(batches // size, 1) * size - 1)

        if schedule is not None:
            rate_at, count = library.compiled(at_last_update), batch_count(optimizer)
            return lambda: rate_at(current_value(library, model, count))

        def read() -> Any:
            rate = internals.given_rate(optimizer)
            return rate() if callable(rate) else current_value(library, model, rate)

        return read


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or hasattr(value, "assign")
