"""Makes the short texts that tell runs apart in a table or a legend."""

from __future__ import annotations

import json
import os
import re
from itertools import accumulate, takewhile
from typing import Any, Callable, Mapping, Sequence

from stepsignal.plotting.run import Run
from stepsignal.sinks.text import printable
from stepsignal.storage.runfile.meta import Status
from stepsignal.support.config import flat_config
from stepsignal.support.paths import is_url

ABSENT = "-"
_LONGEST_TEXT = 32
_LONGEST_LABEL = 60
_LONGEST_WHOLE_TEXT = 1000


def differences(
    configs: Sequence[Mapping[str, Any]], as_texts: Callable[[list[Any]], list[str]] | None = None
) -> dict[str, list[str]]:
    """Return the config keys that differ between runs, each with every run's value as text.

    A run without a config makes no key differ. ``as_texts`` is by default `distinct_texts`.
    """
    flat = [flat_config(config) for config in configs]
    as_texts = as_texts or distinct_texts
    found = {}
    for key in dict.fromkeys(key for config in flat for key in config):
        variants = {_exact(config[key]) if key in config else None for config in flat if config}
        if len(variants) > 1:
            texts = iter(as_texts([config[key] for config in flat if key in config]))
            found[printable(key)] = [next(texts) if key in config else ABSENT for config in flat]
    return found


def distinct_texts(values: Sequence[Any]) -> list[str]:
    """Return the values as text, rounded and shortened unless that would hide a difference."""
    exact = [_exact(value) for value in values]
    are_different_texts = all(isinstance(value, str) for value in values) and len({*values}) > 1
    if are_different_texts and max(map(len, values)) > _LONGEST_TEXT:
        values = _without_shared_ends(values)
    short = [_short(value) for value in values]
    texts = short if len({*short}) == len({*exact}) else exact
    return [printable(text) for text in texts]


def whole_texts(values: Sequence[Any]) -> list[str]:
    """Return the values as `distinct_texts` does, but for a page, which has room for long ones."""
    whole = [value if isinstance(value, str) else _exact(value) for value in values]
    if len({*whole}) < len({*map(_exact, values)}):
        whole = [*map(_exact, values)]  # so that "1" is not taken for 1
    return [
        printable(shorten(text, _LONGEST_WHOLE_TEXT)) if len(text) > _LONGEST_TEXT else short
        for text, short in zip(whole, distinct_texts(values))
    ]


def status_text(status: Status | None) -> str:
    return "unknown" if status is None else str(status)


def axis_label(x: str) -> str:
    return "seconds since the first row" if x == "time" else x


def run_names(runs: Sequence[Run]) -> tuple[str, list[str]]:
    """Return the name of the folder that holds the runs' files, and each run's path below it.

    A run in memory keeps its label, and one at a URL keeps that if others are on a disk.
    """
    files = [run.path for run in runs if run.meta is not None]
    files = [path for path in files if not is_url(path)] or files
    shared, own = _split_paths(files) if files else ([], [])
    short = dict(zip(files, own))
    names = [printable(short.get(run.path, run.path or "run")) for run in runs]
    return printable(shared[-1] if shared else ""), names


def without_folders_above(text: str, paths: Sequence[str]) -> str:
    """Remove from a message the folders that hold all these paths, which a page must not reveal."""
    on_disk = [os.path.dirname(path.rstrip(os.sep)) for path in paths if os.path.isabs(path)]
    in_store = [path.rstrip("/").rpartition("/")[0] for path in paths if is_url(path)]
    for folders, separator in ((on_disk, os.sep), (in_store, "/")):
        split = [folder.split(separator) for folder in folders]
        shared = split[0][: _common_prefix_length(split)] if split else []
        if any(shared):
            text = text.replace(separator.join([*shared, ""]), "")
    return text


def legend_labels(
    runs: Sequence[str], configs: Sequence[Mapping[str, Any]], short_names: Sequence[str] = ()
) -> list[str]:
    """Return a label for each run, made of as many of the settings that differ as fit.

    The labels begin with the runs' paths if a setting was left out, or if the settings do not give
    each run a label of its own.
    """
    columns = differences(configs)
    if not columns and max(map(len, runs)) <= _LONGEST_LABEL:
        return [printable(run) for run in runs]
    # Short settings are preferred. Long ones tend to be folders and names that repeat the others.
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
    pairs = zip(distinct_texts(short_names or _split_paths(runs)[1]), labels)
    return [f"{path}: {label}{more}" if label else path for path, label in pairs]


def shorten(text: str, longest: int = _LONGEST_TEXT) -> str:
    """Replace the middle of a text with dots if it has more than ``longest`` characters."""
    half = (longest - 3) // 2
    return text if len(text) <= longest else f"{text[:half]}...{text[-half:]}"


def _split_paths(runs: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the folders that the paths share, and what is left of each to tell it apart."""
    paths = [run.split("/") if is_url(run) else os.path.abspath(run).split(os.sep) for run in runs]
    file_names = {parts[-1] for parts in paths}
    if file_names == {"run.jsonl"} or (len(paths) > 1 and len(file_names) == 1):
        paths = [parts[:-1] for parts in paths]
    shared = _common_prefix_length([parts[:-1] for parts in paths])
    return paths[0][:shared], [os.sep.join(parts[shared:]) for parts in paths]


def _without_shared_ends(texts: Sequence[str]) -> list[str]:
    """Replace the words that all the texts begin or end with by dots.

    On each side, the shared word that is next to the difference is kept.
    """
    split_texts = [re.findall(r"[\W_]*[^\W_]+|[\W_]+", text) for text in texts]
    start = max(0, _common_prefix_length(split_texts) - 1)
    end = max(0, _common_prefix_length([words[start:][::-1] for words in split_texts]) - 1)
    before = "..." if start else ""
    after = "..." if end else ""
    return [before + "".join(words[start : len(words) - end]) + after for words in split_texts]


def _common_prefix_length(lists: Sequence[list[str]]) -> int:
    return sum(1 for _ in takewhile(lambda items: len({*items}) == 1, zip(*lists)))


def _short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    # A text of only dashes and spaces is quoted, so that it does not look absent.
    if isinstance(value, str) and value.strip("- "):
        return shorten(value)
    return shorten(_exact(value))


def _exact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
