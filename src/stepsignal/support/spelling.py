"""Notices a method that was meant to be a stage, and would never be called."""

from __future__ import annotations

import warnings

from stepsignal.support.checks import overrides

#: At this similarity "stpe_end" is taken for "step_end", but "send" is not taken for "end".
_CUTOFF = 0.86
#: The words of other frameworks' callbacks that are too unlike ours for difflib.
_OUR_WORDS = {"train": "", "batch": "step", "iteration": "step", "start": "begin"}
_STAGES_OF_SESSION_HOOKS = {"before_run": "on_step_begin", "after_run": "on_step_end"}


def warn_of_misspelt_stages(callback: object, base: type) -> None:
    """Warn of each method of a user's callback whose name is nearly a stage of ``base``."""
    stages = [name for name in vars(base) if name.startswith("on_")]
    kinds = (kind for kind in type(callback).__mro__ if issubclass(kind, base) and kind is not base)
    for kind in (kind for kind in kinds if not kind.__module__.startswith("stepsignal.")):
        for name, value in vars(kind).items():
            if name in stages or not callable(value):
                continue
            meant = _stage_like(name, stages)
            # Beside the stage itself, such a method is probably its helper.
            if meant and not overrides(callback, base, meant):
                message = f"{kind.__name__}.{name} is no stage and is never called; name it {meant}"
                warnings.warn(message, stacklevel=5)


def _stage_like(name: str, stages: list[str]) -> str | None:
    """Return the stage that a method's name was probably meant to be, or None."""
    if not name.startswith("on"):
        # Such a name is usually a helper's, so it counts only if the prefix is all that it lacks.
        is_stage = f"on_{name}" in stages and name not in ("trigger", "window")
        return f"on_{name}" if is_stage else _STAGES_OF_SESSION_HOOKS.get(name)
    import difflib

    # The prefix is left out, because it would make all short names look alike.
    by_event = {stage[len("on_") :]: stage for stage in stages}
    words = (_OUR_WORDS.get(word, word) for word in name[len("on") :].lower().split("_"))
    event = "_".join(filter(None, words))
    matches = difflib.get_close_matches(event, by_event, n=1, cutoff=_CUTOFF)
    return by_event[matches[0]] if matches else None
