"""Infers from a name's words which way a score improves, and whether a value is secret."""

from __future__ import annotations

import re

from stepsignal.support import checks

_WORD = r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+"
_LOWER_IS_BETTER = "loss error err mae mse rmse nll perplexity ppl wer cer fid"
_NEGATIONS = ("neg", "negative")  # as in scikit-learn's neg_mean_squared_error
_SECRET = (
    r"(keys?|auths?|authorizations?)"
    # These are secret also when they are written together with a word before them.
    r"|.*(token|secret|password|passwd|credential|(api|secret|access|private)key)s?"
)


def words_of(name: str) -> list[str]:
    """Return the words in lower case. Anything but a letter divides them, and so does camelCase."""
    return [word.lower() for word in re.findall(_WORD, name)]


def is_lower_better(name: str) -> bool:
    """Return whether a name says that it is a loss or an error."""
    words = set(words_of(name))
    return not words.isdisjoint(_LOWER_IS_BETTER.split()) and words.isdisjoint(_NEGATIONS)


def direction_of(name: str, mode: str | None, spelling: str = 'mode="{}"') -> str:
    """Return "min" or "max" for a score. Without ``mode``, its name must say that lower is better.

    Args:
        spelling: How the user gives a mode, for the error.
    """
    if mode is not None:
        return checks.one_of("mode", mode, ("min", "max"))
    if not is_lower_better(name):
        raise ValueError(
            f"the name {name!r} does not say which way it improves; pass {spelling.format('max')} "
            f"if higher is better, or {spelling.format('min')} if lower is"
        )
    return "min"


def is_secret(name: str) -> bool:
    # The second reading is for capitals that divide no words, as in PassWord.
    return any(re.fullmatch(_SECRET, word) for word in words_of(name) + words_of(name.lower()))
