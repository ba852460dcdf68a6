"""The private names of JAX that the adapter relies on. Only `DistributedGroup` needs them."""

from __future__ import annotations

from typing import Any

import jax

from stepsignal.adapters.private import require_names

_TESTED = "0.4.31, 0.10 and 0.12"


def coordinator() -> Any:
    """Return the client of the service that ``jax.distributed.initialize`` starts."""
    client = jax
    for name in ("_src", "distributed", "global_state", "client"):
        require_names(jax, _TESTED, client, name)
        client = getattr(client, name)
    names = "key_value_set_bytes", "blocking_key_value_get_bytes", "key_value_delete"
    require_names(jax, _TESTED, client, *names)
    return client
