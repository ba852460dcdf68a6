"""Finds this process's rank among the processes of a job."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

# torchrun, Ascend, Open MPI, MPICH and Slurm. A launcher comes before those it may run under.
_VARIABLES = ("RANK", "RANK_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def process_rank() -> int:
    """Return the rank that an initialized framework or the launcher gives this process, or 0."""
    jax = sys.modules.get("jax._src.distributed")  # the public API would start the devices
    if jax is not None and jax.global_state.client is not None:
        return int(jax.global_state.process_id)
    mindspore = sys.modules.get("mindspore.communication")
    if mindspore is not None and mindspore.GlobalComm.INITED:
        return int(mindspore.get_rank())  # its scheduler may assign ranks only at initialization
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized() and torch.get_world_size() > 1:
        return int(torch.get_rank())  # spawned processes have no launcher to set RANK
    tensorflow_rank = _tensorflow_rank(json.loads(os.environ.get("TF_CONFIG") or "{}"))
    if tensorflow_rank is not None:
        return tensorflow_rank
    values = (os.environ.get(name, "") for name in _VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), 0)


def _tensorflow_rank(config: dict[str, Any]) -> int | None:
    """Return the rank by ``TF_CONFIG``, if any: the chief first, then workers, then others."""
    jobs, task = config.get("cluster", {}), config.get("task", {})
    if "type" not in task or not jobs:
        return None
    order = [*dict.fromkeys(["chief", "master", "worker", *sorted(jobs), task["type"]])]
    before = order[: order.index(task["type"])]
    return sum(len(jobs.get(name, ())) for name in before) + int(task.get("index", 0))


def waits_for_workers() -> bool:
    """Return whether ``TF_CONFIG`` makes this one of several workers that train synchronously.

    That is so if there are several, and no parameter servers.
    """
    config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    jobs, names = config.get("cluster", {}), ("chief", "worker")
    is_worker = config.get("task", {}).get("type") in names and not jobs.get("ps")
    return is_worker and sum(len(jobs.get(name, ())) for name in names) > 1


def with_rank(path: str | os.PathLike[str]) -> str:
    """Return the path with this process's rank in place of ``{rank}``."""
    return os.fspath(path).replace("{rank}", str(process_rank()))
