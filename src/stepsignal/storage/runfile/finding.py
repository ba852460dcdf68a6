"""Finds the run files in folders."""

from __future__ import annotations

import os
import re
import warnings
from typing import Callable, Iterable, Iterator

from stepsignal.rows.names import RESERVED
from stepsignal.storage.remote import store
from stepsignal.storage.runfile import parts
from stepsignal.storage.runfile.format import superseded_path
from stepsignal.storage.runfile.meta import read_meta
from stepsignal.storage.runfile.reader import is_torn, open_run
from stepsignal.support.paths import is_url, local_or_url, resolved

_HEAD_CHARACTERS = 2**16
_IN_PARTS = f".jsonl{parts.SUFFIX}"
_SUPERSEDED = ".superseded.jsonl"


def find_runs(paths: Iterable[str], tell: Callable[[str], object] = warnings.warn) -> list[str]:
    """Return each given file, and the run files below each given folder, without duplicates.

    A folder without runs is reported through ``tell``, or is an error if nothing at all is found.
    """
    empty = []
    found: dict[str, str] = {}
    for path in map(local_or_url, paths):
        runs = sorted(_search(path), key=_natural_sort_key) if _is_folder(path) else [path]
        for run in runs:
            found.setdefault(resolved(run), run)
        if not runs:
            empty.append(f"{path} holds no run file; a search looks at those named *.jsonl")
    for problem in empty:
        if not found:
            raise ValueError(problem)
        tell(problem)
    return list(found.values())


def only_run(path: str) -> str:
    """Return the run file at a path, which may be a folder that holds exactly one."""
    first, *others = find_runs([path])
    if others:
        raise ValueError(f"{path} holds {len(others) + 1} runs; choose one, such as {first}")
    return first


def without_superseded(paths: list[str]) -> list[str]:
    """Drop the files of superseded rows whose run is listed too, as by ``runs/*.jsonl``."""
    replaced = set(map(superseded_path, paths))
    return [path for path in paths if path not in replaced]


def _is_folder(path: str) -> bool:
    return any(store.list_folder(path)) if is_url(path) else os.path.isdir(path)


def _walk_store(top: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """Do at a URL what ``os.walk`` does on a disk."""
    folders, files = store.list_folder(top)
    yield top, folders, files
    for name in folders:
        yield from _walk_store(f"{top}/{name}")


def _search(top: str) -> Iterator[str]:
    unreadable: list[OSError] = []
    walk = _walk_store(top) if is_url(top) else os.walk(top, onerror=unreadable.append)
    for folder, folders, files in walk:
        if "snapshot.json" in files and folder != top:
            folders.clear()
            continue
        in_parts = [name[: -len(parts.SUFFIX)] for name in folders if name.endswith(_IN_PARTS)]
        # Hidden folders hold copies, such as Jupyter's .ipynb_checkpoints.
        folders[:] = [
            one for one in folders if not (one.startswith(".") or one.endswith(_IN_PARTS))
        ]
        for name in {*files, *in_parts}:
            path = local_or_url(os.path.join(folder, name))
            is_copy = name.startswith(".") or name.endswith(_SUPERSEDED)
            if (
                name.endswith(".jsonl")
                and not is_copy
                and (name in in_parts or _may_be_a_run(path))
            ):
                yield path
    yield from (error.filename for error in unreadable)  # reading them will say what is wrong


def _may_be_a_run(path: str) -> bool:
    """Return whether a file may be a run. A damaged one counts, so that it gets reported."""
    if not (is_url(path) or os.path.isfile(path)):
        return not os.path.exists(path)  # a broken link counts; a pipe would block
    try:
        with open_run(path) as file:
            head = file.read(_HEAD_CHARACTERS)
    except (OSError, ValueError):
        return True
    has_a_row = all(re.search(rf'"{name}"\s*:', head) for name in RESERVED)
    return has_a_row or is_torn(head.encode(errors="replace")) or bool(read_meta(path).status)


def _natural_sort_key(path: str) -> list[object]:
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", path)
    return [(float(part), part) if at % 2 else part for at, part in enumerate(parts)]
