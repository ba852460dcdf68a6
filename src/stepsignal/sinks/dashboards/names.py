"""Maps the user's names to names that a dashboard tool accepts."""

from __future__ import annotations

import re
import zlib
from collections import Counter
from typing import Callable

from stepsignal.support.errors import logger


class Names:
    """Gives each name one that the tool accepts, and that no other name has."""

    def __init__(self, tool: str, clean: Callable[[str], str] = str) -> None:
        self._tool, self._clean = tool, clean
        self._given: dict[str, str] = {}
        self._taken: set[str] = set()
        self._tries: Counter[str] = Counter()

    def of(self, name: str) -> str:
        """Return the tool's name for this one, and warn the first time if the two differ."""
        if name not in self._given:
            given = clean = self._clean(writable(name))
            while not self._is_free(given):
                self._tries[clean] += 1
                given = f"{clean}_{self._tries[clean] + 1}"
            self._give(name, given)
            if given != name:
                logger.warning("%s gets %r as %r", self._tool, name, given)
        return self._given[name]

    def changed(self) -> dict[str, str]:
        """Return the changed names for saving, since a resumed run may meet them in any order."""
        return {name: given for name, given in self._given.items() if given != name}

    def restore(self, changed: dict[str, str]) -> None:
        for name, given in changed.items():
            self._give(name, given)

    def _is_free(self, given: str) -> bool:
        return given not in self._taken

    def _give(self, name: str, given: str) -> None:
        self._given[name] = given
        self._taken.add(given)


def writable(text: str) -> str:
    """Escape what UTF-8 cannot encode, such as the surrogates of an undecodable file name."""
    return text.encode("utf-8", "backslashreplace").decode()


def in_ascii(name: str, refused: str) -> str:
    """Replace the characters that match the pattern ``refused`` by underscores.

    A word in another script leaves only underscores, so a checksum tells such names apart.
    """
    clean = re.sub(refused, "_", name)
    return f"{clean}_{_checksum(name)}" if re.search(r"[^\x00-\x7f]{2}", name) else clean


def shortened(name: str, most_bytes: int) -> str:
    """Cut a name down to this many bytes. A name that is cut ends in a checksum of the whole."""
    encoded = writable(name).encode()
    if len(encoded) <= most_bytes:
        return name
    return f"{encoded[: most_bytes - 9].decode(errors='ignore')}_{_checksum(name)}"


def _checksum(name: str) -> str:
    return f"{zlib.crc32(writable(name).encode()):08x}"
