"""A path that may hold ``{step}``, ``{epoch}`` and ``{rank}``."""

from __future__ import annotations

import glob
import os
import re
from string import Formatter

from stepsignal.process.rank import process_rank


class Template:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.text = os.path.normpath(os.fspath(path))
        if os.path.basename(self.text) in ("", ".", ".."):
            raise ValueError(f"a snapshot's path must end in a name, got {os.fspath(path)!r}")
        try:
            self._literals = self._split()
            self.fill(0, 0)
        except (ValueError, KeyError) as error:
            raise ValueError(f"bad snapshot path {self.text!r}: {error}") from None
        self.is_fixed = len(self._literals) == 1
        self.folder = os.path.dirname(self._literals[0]) or "."
        #: The same for a template whose folder has been moved, or is spelled another way.
        self.identity = self.text[len(os.path.dirname(self.text.partition("{")[0])) :].lstrip("/\\")

    def _split(self) -> list[str]:
        """The text around the fields that vary."""
        literals = [""]
        for literal, field, spec, _ in Formatter().parse(self.text):
            literals[-1] += literal
            if field == "rank":
                literals[-1] += format(process_rank(), spec or "")
            elif field in ("step", "epoch"):
                literals.append("")
            elif field is not None:
                raise ValueError(f"{{{field}}} is none of {{step}}, {{epoch}} and {{rank}}")
        return literals

    def fill(self, step: int, epoch: int) -> str:
        return self.text.format(step=step, epoch=epoch, rank=process_rank())

    def existing(self, suffix: str = "") -> list[str]:
        """The paths that the template could have given, and that exist with ``suffix`` added."""
        pattern = re.compile(r"[\d ,_.]+".join(map(re.escape, self._literals)))
        found = glob.glob("*".join(map(glob.escape, self._literals)) + suffix)
        paths = (path[: len(path) - len(suffix)] for path in found)
        return sorted(path for path in paths if pattern.fullmatch(path))
