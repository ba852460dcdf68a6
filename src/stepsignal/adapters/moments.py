"""Keeps the updates of Keras's Adam at their usual size after a rollback.

Adam divides its moments by ``1 - beta ** count``, because they begin at zero. A rollback takes the
moments back and lets the count go on, since schedules read it. So moments from an early step would
lack that correction, and updates would be up to six times too large.
"""

from __future__ import annotations

from typing import Any, Sequence

#: The lists of moments in Keras's optimizers, each with its slot in the legacy ones, and its beta.
_MOMENTS = (
    ("_momentums", "m", "beta_1"),
    ("_velocities", "v", "beta_2"),
    ("_velocity_hats", "vhat", "beta_2"),
)
#: Up to this count, moments that start from zero make updates at most an eighth too large.
_HARMLESS_COUNT = 10


def fit_moments_to_count(optimizer: Any, count: Any, saved_count: int) -> None:
    """Call it once the moments are those of ``saved_count``, and the variable ``count`` goes on."""
    if not (hasattr(optimizer, "beta_2") and _moments_of(optimizer, "_velocities", "v")):
        return
    batches = getattr(optimizer, "gradient_accumulation_steps", None) or 1
    now, then = int(count.numpy()), saved_count // batches
    if then == 0:  # no factor can help moments that are zero, so the optimizer starts again
        count.assign(now % batches if now // batches > _HARMLESS_COUNT else now)
        return
    for attribute, slot, name in _MOMENTS:
        beta = float(getattr(optimizer, name))
        factor = (1 - beta ** (now // batches)) / (1 - beta**then)
        for moment in _moments_of(optimizer, attribute, slot) if factor != 1 else ():
            moment.assign(moment * factor)


def _moments_of(optimizer: Any, attribute: str, slot: str) -> Sequence[Any]:
    slots = getattr(optimizer, "_slots", None)
    if slots is None:
        return [one for one in getattr(optimizer, attribute, None) or () if one is not None]
    return [of_weight[slot] for of_weight in slots.values() if slot in of_weight]
