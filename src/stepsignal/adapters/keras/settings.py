"""Reads the optimizers' settings after a step, without fetching values from the device."""

from __future__ import annotations

from numbers import Real
from typing import Any, Callable

from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.keras.optimizers import Optimizers
from stepsignal.adapters.settings import SHORT_NAMES, unknown_setting


class Settings:
    """Reads settings by name, through a function that is made once for each name."""

    def __init__(self, library: Library, model: Any, optimizers: Optimizers) -> None:
        self._library, self._model, self._optimizers = library, model, optimizers
        self._readers: dict[str, Callable[[], Any]] = {}

    def get(self, name: str) -> Any:
        if name not in self._readers:
            self._library.synced(self._model)
            leaves, setting = self._optimizers.chosen(name)
            if not leaves:
                raise ValueError(f"no optimizer has {name!r} yet; call model.build(...) before fit")
            # Until its first update, an optimizer that trains looks like an unused default.
            if len(leaves) > 1 and self._optimizers.has_own_step:
                active = [leaf for leaf in leaves if self._optimizers.batches_of(leaf)]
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
            known = [SHORT_NAMES.get(key, key) for key in known if not key.startswith("_")]
            raise unknown_setting(setting, ["lr", *known])
        return lambda: getattr(optimizer, setting)

    def _rate_reader(self, optimizer: Any) -> Callable[[], Any]:
        """Return a function that reads the learning rate, for a schedule at the last update."""
        library, model = self._library, self._model
        schedule = internals.schedule_of(library, optimizer)
        size = getattr(optimizer, "gradient_accumulation_steps", None) or 1

        def at_last_update(batches: Any) -> Any:
            return schedule(library.ops.maximum(batches // size, 1) * size - 1)

        if schedule is not None:
            rate_at, count = library.compiled(at_last_update), internals.batch_count(optimizer)
            return lambda: rate_at(internals.current_value(library, model, count))

        def read() -> Any:
            rate = internals.given_rate(optimizer)
            return rate() if callable(rate) else internals.current_value(library, model, rate)

        return read


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or hasattr(value, "assign")
