"""Notices a method that was meant to be a stage, and would never be called."""

from __future__ import annotations

import re
import warnings

from stepsignal.support.checks import overrides

# Other frameworks' words for ours, applied in this order.
_REWORDINGS = (
    (r"([a-z])([A-Z])", r"\1_\2"),
    (r"(?i)^(on_)?(before|pre)_(.+)", r"\3_begin"),
    (r"(?i)^(on_)?(after|post)_(.+)", r"\3_end"),
    (r"(?i)^(on_)?((train|training|fit|eval|validation|test|predict)_)?", "on_"),
    (r"(?i)_(batch|iter|iteration|run)_", "_step_"),
    (r"(?i)_start(ed)?$", "_begin"),
    (r"(?i)_(ended|completed|finish(ed)?)$", "_end"),
    (r"(?i)^on_(step|epoch)$", r"on_\1_end"),
)


def warn_of_misspelt_stages(callback: object, base: type) -> None:
    stages = [name for name in vars(base) if name.startswith("on_")]
    kinds = (kind for kind in type(callback).__mro__ if issubclass(kind, base) and kind is not base)
    for kind in (kind for kind in kinds if not kind.__module__.startswith("stepsignal.")):
        for name, value in vars(kind).items():
            meant = callable(value) and name not in stages and _stage_like(name, stages)
            # Beside the stage itself, such a method is probably its helper.
            if meant and not overrides(callback, base, meant):
                message = f"{kind.__name__}.{name} is no stage and is never called; name it {meant}"
                warnings.warn(message, stacklevel=5)


def _stage_like(name: str, stages: list[str]) -> str | None:
    if name.startswith("_") or name in ("trigger", "step", "epoch", "window"):
        return None
    reworded = name
    for pattern, replacement in _REWORDINGS:
        reworded = re.sub(pattern, replacement, reworded)
    if reworded.lower() in stages:
        return reworded.lower()
    if not name.startswith("on_"):
        return None
    import difflib

    return next(iter(difflib.get_close_matches(reworded.lower(), stages, 1, cutoff=0.82)), None)
