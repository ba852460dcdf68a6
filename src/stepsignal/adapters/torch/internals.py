"""The private names of PyTorch that the adapter relies on. Recording needs none of them."""

from __future__ import annotations

import warnings
from importlib import import_module
from typing import Any, Iterable, Iterator, Sequence

import torch

from stepsignal.adapters.private import lacking, require_names

#: What a scheduler computes the next learning rate from, besides its optimizer's groups.
RATES_IN_SCHEDULERS = ("base_lrs", "max_lrs", "eta_min", "_last_lr")
#: A scheduler's lists that have an entry for each parameter group.
LISTS_BY_GROUP = (
    "base_lrs",
    "max_lrs",
    "min_lrs",
    "_last_lr",
    "lr_lambdas",
    "base_momentums",
    "max_momentums",
)
#: The name under which a wrapper of ``torch.compile`` has its module.
WRAPPED = "_orig_mod"
#: By module, the private names that the index of a sharded snapshot uses.
NAMES_IN_INDEX = {
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "_MEM_FORMAT_ENCODING",
}
#: By class, the attributes of PyTorch's schedulers that a decay needs, and that a snapshot needs.
_IN_SCHEDULERS = {
    "SequentialLR": ("_schedulers _last_lr", "_schedulers last_epoch"),
    "ChainedScheduler": ("_schedulers _last_lr", "_schedulers"),
    "ReduceLROnPlateau": ("", ""),
    "CyclicLR": ("base_lrs max_lrs _last_lr", "last_epoch"),
    "CosineAnnealingLR": ("base_lrs eta_min _last_lr", "last_epoch"),
    "CosineAnnealingWarmRestarts": ("base_lrs eta_min _last_lr", "last_epoch"),
    "OneCycleLR": ("_last_lr", "last_epoch _schedule_phases"),
    "LambdaLR": ("base_lrs _last_lr", "last_epoch lr_lambdas"),
}
_IN_OTHER_SCHEDULERS = "base_lrs _last_lr", "last_epoch"
_TESTED = "2.3, 2.13 and 2.16"


def lack_for(operation: str, objects: Iterable[Any], schedulers: Iterable[Any]) -> str | None:
    """Return a sentence about a name that an operation of the controls needs and PyTorch lacks."""
    needed = _names_for(operation, objects, schedulers)
    lacks = (lacking(torch, _TESTED, owner, *names.split()) for owner, names in needed)
    return next(filter(None, lacks), None)


def _names_for(operation: str, objects: Any, schedulers: Any) -> Iterator[tuple[Any, str]]:
    if operation == "gradient_norms":
        yield torch, "_foreach_norm"
    elif operation == "save_part":
        yield from ((import_module(module), name) for module, name in NAMES_IN_INDEX.items())
    elif operation not in ("scale", "get"):
        yield from ((one, WRAPPED) for one in objects if type(one).__name__ == "OptimizedModule")
    for one in schedulers if operation in ("scale", "save", "load") else ():
        if type(one).__module__.startswith("torch.optim."):
            of_decay, of_snapshot = _IN_SCHEDULERS.get(type(one).__name__, _IN_OTHER_SCHEDULERS)
            yield one, of_decay if operation == "scale" else of_snapshot


def inner_schedulers(scheduler: Any) -> Sequence[Any]:
    return getattr(scheduler, "_schedulers", ())


def uncompiled(module: Any) -> Any:
    """Return the module that ``torch.compile`` has wrapped, or None."""
    return getattr(module, WRAPPED, None)


def module_versions(state: Any) -> Any:
    """Return, by name, the version of each module's format that a model's state carries."""
    return getattr(state, "_metadata", {})


def set_module_versions(state: Any, versions: Any) -> None:
    if versions and hasattr(state, "__dict__"):
        state._metadata = versions


def count_of_writes(tensor: Any) -> int | None:
    """Return how often the tensor has been written to in place, not counting through ``.data``."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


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
    lack = lacking(torch, _TESTED, world, "_device_types", "_get_backend")
    backends = () if lack else map(world._get_backend, world._device_types)
    options = next(filter(None, (getattr(one, "options", None) for one in backends)), None)
    lack = lack or (options and lacking(torch, _TESTED, options, "_timeout"))
    if lack:
        warnings.warn(f"the ranks wait for PyTorch's default timeout: {lack}", stacklevel=2)
    return getattr(options, "_timeout", None)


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
