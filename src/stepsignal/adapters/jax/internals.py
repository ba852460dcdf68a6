"""The private names of JAX that the adapter relies on."""

from __future__ import annotations

from typing import Any

import jax
from jax._src import distributed

from stepsignal.adapters.private import require_names

_TESTED = "0.4.31 and 0.10"


def coordinator() -> Any:
    """Return the client of the service that ``jax.distributed.initialize`` starts."""
    require_names(jax, _TESTED, distributed, "global_state")
    client = distributed.global_state.client
    names = "key_value_set_bytes", "blocking_key_value_get_bytes", "key_value_delete"
    require_names(jax, _TESTED, client, *names)
    return client
