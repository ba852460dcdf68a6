"""Short texts that tell runs apart."""

from __future__ import annotations

import json
import os
import re
from itertools import accumulate, takewhile
from typing import Any, Mapping, Sequence

from stepsignal.sinks.text import printable
from stepsignal.support.config import flat_config

ABSENT = "-"
_LONGEST_TEXT, _LONGEST_LABEL = 32, 60


def differences(configs: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """For each key that differs, each run's value. A run without a config makes no key differ."""
    flat = [flat_config(config) for config in configs]
    found = {}
    for key in dict.fromkeys(key for config in flat for key in config):
        if len({_exact(config[key]) if key in config else None for config in flat if config}) > 1:
            texts = iter(distinct_texts([config[key] for config in flat if key in config]))
            found[printable(key)] = [next(texts) if key in config else ABSENT for config in flat]
    return found


def distinct_texts(values: Sequence[Any]) -> list[str]:
    """Rounded and shortened, unless values that differ would then look alike."""
    exact = [_exact(value) for value in values]
    if all(isinstance(value, str) for value in values) and len({*values}) > 1:
        values = values if max(map(len, values)) <= _LONGEST_TEXT else _without_shared_ends(values)
    short = [_short(value) for value in values]
    return [printable(text) for text in (short if len({*short}) == len({*exact}) else exact)]


def legend_labels(runs: Sequence[str], configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """The settings that differ, as far as they fit; and the path, where they do not say all."""
    columns = differences(configs)
    if not columns and max(map(len, runs)) <= _LONGEST_LABEL:
        return [printable(run) for run in runs]
    # Short ones first: long ones tend to be folders and names, which repeat the others.
    sizes = {key: len(f"{key}=, ") + max(map(len, texts)) for key, texts in columns.items()}
    keys = sorted(sizes, key=sizes.__getitem__)
    fitting = sum(size <= _LONGEST_LABEL for size in accumulate(sizes[key] for key in keys))
    kept = [(key, columns[key]) for key in columns if key in keys[: max(1, fitting)]]
    labels = [
        ", ".join(f"{key}={texts[run]}" for key, texts in kept if texts[run] != ABSENT)
        for run in range(len(runs))
    ]
    more = ", ..." if len(kept) < len(columns) else ""
    is_enough = not more and all(labels) and len({*labels}) == len(labels)
    if is_enough:
        return labels
    pairs = zip(_short_paths(runs), labels)
    return [f"{path}: {label}{more}" if label else path for path, label in pairs]


def shorten(text: str, longest: int = _LONGEST_TEXT) -> str:
    half = (longest - 3) // 2
    return text if len(text) <= longest else f"{text[:half]}...{text[-half:]}"


def _short_paths(runs: Sequence[str]) -> list[str]:
    """Without the folders and the file name that all share."""
    parts = [os.path.abspath(run).split(os.sep) for run in runs]
    if len(parts) > 1 and len({own[-1] for own in parts}) == 1:
        parts = [own[:-1] for own in parts]
    shared = _shared_length([own[:-1] for own in parts])
    return distinct_texts([os.sep.join(own[shared:]) for own in parts])


def _without_shared_ends(texts: Sequence[str]) -> list[str]:
    """Of the words that all begin or end with, the innermost one stays."""
    words = [re.findall(r"[\W_]*[^\W_]+|[\W_]+", text) for text in texts]
    start = max(0, _shared_length(words) - 1)
    end = max(0, _shared_length([own[start:][::-1] for own in words]) - 1)
    before, after = "..." * bool(start), "..." * bool(end)
    return [before + "".join(own[start : len(own) - end]) + after for own in words]


def _shared_length(lists: Sequence[list[str]]) -> int:
    return sum(1 for _ in takewhile(lambda items: len({*items}) == 1, zip(*lists)))


def _short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return shorten(value if isinstance(value, str) and value.strip("- ") else _exact(value))


def _exact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
