"""The template of snapshot paths, which may hold ``{step}``, ``{epoch}`` and ``{rank}``."""

from __future__ import annotations

import copy
import glob
import os
import re
from string import Formatter

from stepsignal.process.rank import process_rank
from stepsignal.storage.remote.store import require_driver
from stepsignal.support.paths import absolute, is_url, local_or_url, resolved

#: Formatting these numbers shows which padding, separators and letters a format can produce.
_SAMPLES = (0, 0xABCDEF)


class Template:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        given = local_or_url(path)
        self._separator = "/" if is_url(given) else os.sep
        #: The path as the user wrote it, for messages.
        self.text = given if is_url(given) else os.path.normpath(given)
        is_only_bucket = is_url(given) and "/" not in given.partition("{")[0].partition("://")[2]
        if is_only_bucket or os.path.basename(self.text) in ("", ".", ".."):
            raise ValueError(f"a snapshot's path must end in a name, got {os.fspath(path)!r}")
        if is_url(given):
            require_driver(given)
        given_folder = os.path.dirname(self.text.partition("{")[0])
        #: The part after the fixed folder. It stays the same if that is moved or spelled otherwise.
        self.identity = self.text[len(given_folder) :].lstrip("/\\")
        root = given_folder if is_url(given) else os.path.normpath(absolute(given_folder))
        self._root = root.rstrip(self._separator) + self._separator
        self.full_text = self._root + self.identity
        try:
            self.use_rank(process_rank())
        except (ValueError, KeyError, OverflowError) as error:
            raise ValueError(f"bad snapshot path {self.text!r}: {error}") from None

    def use_rank(self, rank: int) -> None:
        """Fix the value of ``{rank}``, and build the patterns that match the template's paths."""
        self._rank = rank
        literals = [self._root]  # the fixed texts around the step and the epoch
        self._pattern = ""
        for literal, field, spec, _ in Formatter().parse(self.identity):
            literals[-1] += literal
            if field == "rank":
                literals[-1] += format(rank, spec or "")
            elif field in ("step", "epoch"):
                digits = {*"0123456789", *"".join(format(n, spec or "") for n in _SAMPLES)}
                self._pattern += f"{re.escape(literals[-1])}[{re.escape(''.join(digits))}]+"
                literals.append("")
            elif field is not None:
                raise ValueError(f"{{{field}}} is none of {{step}}, {{epoch}} and {{rank}}")
        self._pattern += re.escape(literals[-1])
        self._glob = "*".join(map(glob.escape, literals))
        self.is_fixed = len(literals) == 1
        self.folder = os.path.dirname(literals[0])
        #: A text that is the same for every spelling of this template on this machine.
        self.key = resolved(self.folder) + self.fill(1, 2)[len(self.folder) :]

    def is_same(self, other: Template) -> bool:
        """Return whether both templates give the same paths, however they are spelled."""
        twin = copy.copy(other)
        twin.use_rank(self._rank)
        return twin.key == self.key

    def fill(self, step: int, epoch: int) -> str:
        return self._root + self.identity.format(step=step, epoch=epoch, rank=self._rank)

    def matches(self, path: str) -> bool:
        return re.fullmatch(self._pattern, path) is not None

    def existing(self, suffix: str = "") -> list[str]:
        """Return the template's paths that exist on the disk with ``suffix`` added."""
        paths = (path[: len(path) - len(suffix)] for path in glob.glob(self._glob + suffix))
        return sorted(filter(self.matches, paths))
