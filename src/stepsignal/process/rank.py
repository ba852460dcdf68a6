"""Which of a launcher's processes this is."""

from __future__ import annotations

import os

# torchrun, Ascend, Open MPI, MPICH and Slurm. An inner launcher's word goes first.
_VARIABLES = ("RANK", "RANK_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def process_rank() -> int:
    values = (os.environ.get(name, "") for name in _VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), 0)


def with_rank(path: str | os.PathLike[str]) -> str:
    return os.fspath(path).replace("{rank}", str(process_rank()))
