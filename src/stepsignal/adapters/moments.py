"""Keeps the updates of Keras's Adam at their usual size after a rollback.

Adam divides its moments by ``1 - beta ** count``, because they begin at zero. A rollback restores
the moments but not the count, since schedules read it. So moments from an early step would lack
that correction, and updates would be up to six times too large.
"""

from __future__ import annotations

from typing import Any, Sequence

#: For each kind of moment: its list in Keras's optimizers, its slot in the legacy ones, its beta.
_MOMENTS = (
    ("_momentums", "m", "beta_1"),
    ("_velocities", "v", "beta_2"),
    ("_velocity_hats", "vhat", "beta_2"),
)
#: Up to this count, moments that start from zero make updates at most an eighth too large.
_HARMLESS_COUNT = 10


def fit_moments_to_count(optimizer: Any, count: Any, saved_count: int) -> None:
    """Rescale moments restored from ``saved_count`` to suit the variable ``count``.

    Call it after a rollback, which has restored the moments and left ``count`` as it was.
    """
    if not (hasattr(optimizer, "beta_2") and _moments_of(optimizer, "_velocities", "v")):
        return
    batches = getattr(optimizer, "gradient_accumulation_steps", None) or 1
    current_count = int(count.numpy())
    updates, spare_batches = divmod(current_count, batches)
    saved_updates = saved_count // batches
    if saved_updates == 0:  # no factor can help moments that are zero, so the count starts again
        count.assign(spare_batches if updates > _HARMLESS_COUNT else current_count)
        return
    for attribute, slot, name in _MOMENTS:
        beta = float(getattr(optimizer, name))
        factor = (1 - beta**updates) / (1 - beta**saved_updates)
        if factor != 1:
            for moment in _moments_of(optimizer, attribute, slot):
                moment.assign(moment * factor)


def names_of_moments(optimizer: Any) -> list[str]:
    """Return the private names that `fit_moments_to_count` needs, unless this is a legacy one."""
    kinds = {kind.__name__ for kind in type(optimizer).__mro__}
    if kinds.isdisjoint({"Adam", "Lamb", "Nadam", "AdamW"}):
        return []
    return [names[0] for names in _MOMENTS[: 3 if getattr(optimizer, "amsgrad", False) else 2]]


def _moments_of(optimizer: Any, attribute: str, slot: str) -> Sequence[Any]:
    slots = getattr(optimizer, "_slots", None)
    if slots is None:
        return [
            moment for moment in getattr(optimizer, attribute, None) or () if moment is not None
        ]
    return [of_weight[slot] for of_weight in slots.values() if slot in of_weight]
