from __future__ import annotations

from typing import Any, Callable

import jax

from stepsignal.controls import Controls
from stepsignal.support.extras import require
from stepsignal.testing.check.rig import CannotRun, Rig

_add_one = jax.jit(lambda array: array + 1, donate_argnums=0)


class JaxRig(Rig):
    framework = f"JAX {jax.__version__}"

    def __init__(self, device: str | None) -> None:
        backend, _, index = (device or "").partition(":")
        self._device = jax.local_devices(backend=backend or None)[int(index or 0)]
        self.device_name = f"{self._device.platform}:{self._device.id} {self._device.device_kind}"

    def put(self, array: Any) -> Any:
        return jax.device_put(array, self._device).copy()

    def overwrite(self, variable: Any) -> Any:
        return _add_one(variable)

    def seeded(self, seed: int) -> tuple[Controls, Callable[[], Any]]:
        try:
            require("orbax", extra="orbax")
        except ModuleNotFoundError as error:
            raise CannotRun(str(error)) from None
        from stepsignal.adapters.jax import JaxControls

        state = {"key": self.put(jax.random.PRNGKey(seed))}

        def draw() -> Any:
            state["key"], key = jax.random.split(state["key"])
            return jax.random.uniform(key)

        return JaxControls(state), draw


make = JaxRig
