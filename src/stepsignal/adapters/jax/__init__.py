"""Controls for a hand-written JAX loop. JAX's arrays are recorded without an adapter."""

from stepsignal.support.extras import require

require("jax", extra="jax")

from stepsignal.adapters.jax.controls import JaxControls
from stepsignal.adapters.jax.group import DistributedGroup

__all__ = ["DistributedGroup", "JaxControls"]
