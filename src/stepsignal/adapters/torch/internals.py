"""The private names of PyTorch that the adapter relies on."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch.optim import lr_scheduler

from stepsignal.adapters.private import require_names

#: What a scheduler computes the next learning rate from, besides its optimizer's groups.
RATES_IN_SCHEDULERS = ("base_lrs", "max_lrs", "eta_min", "_last_lr")
_TESTED = "2.3 and 2.13"


def check(given: Any) -> None:
    """Raise an error if an object given to the controls lacks a private name that they need."""
    if isinstance(given, (lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler)):
        require_names(torch, _TESTED, given, "_schedulers", "_last_lr")
    if type(given).__name__ == "OptimizedModule":
        require_names(torch, _TESTED, given, "_orig_mod")


def inner_schedulers(scheduler: Any) -> Sequence[Any]:
    return getattr(scheduler, "_schedulers", ())


def uncompiled(module: Any) -> Any:
    """Return the module that ``torch.compile`` has wrapped, or None."""
    return getattr(module, "_orig_mod", None)


def check_norms() -> None:
    require_names(torch, _TESTED, torch, "_foreach_norm")


def norm_of_each(tensors: list[Any]) -> Sequence[Any]:
    """Return the norm of each tensor in one call, as ``clip_grad_norm_`` does."""
    return torch._foreach_norm(tensors)  # type: ignore[no-any-return]


def default_store() -> Any:
    """Return the key-value store through which the ranks have found each other."""
    module = torch.distributed.distributed_c10d
    require_names(torch, _TESTED, module, "_get_default_store")
    return module._get_default_store()


def default_timeout() -> Any:
    """Return the timeout that ``init_process_group`` was given, or None if no backend tells."""
    world = torch.distributed.group.WORLD
    require_names(torch, _TESTED, world, "_device_types", "_get_backend")
    backends = map(world._get_backend, world._device_types)
    timeouts = (
        getattr(getattr(backend, "options", None), "_timeout", None) for backend in backends
    )
    return next(filter(None, timeouts), None)


def share_of_warm_up(one_cycle: Any) -> float | None:
    """Return the ``pct_start`` of a ``OneCycleLR``, which keeps it only as a step."""
    phases = getattr(one_cycle, "_schedule_phases", None)
    return (phases[0]["end_step"] + 1) / one_cycle.total_steps if phases else None


def without_annealing_functions(state: Any) -> Any:
    """Return a scheduler's state without the function that older versions of PyTorch put there.

    ``OneCycleLR`` and ``SWALR`` have such a function. It could not be loaded safely, and a
    scheduler keeps its own when the state lacks it.
    """
    if type(state) is list:
        return list(map(without_annealing_functions, state))
    if type(state) is not dict:
        return state
    kept = (key for key in state if not (key == "anneal_func" and callable(state[key])))
    return {key: without_annealing_functions(state[key]) for key in kept}
