"""Tells how much more memory this process may use."""

from __future__ import annotations

import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import Iterator

#: A control group's files for its limits and its use, and how the keys begin that count its cached
#: files, which the system can drop. The entries are for version 2 and version 1.
_CGROUP_NAMES = (
    (("memory.max", "memory.high"), "memory.current", ""),
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
)


def available_bytes() -> float:
    """Return the bytes that this process can still take, on its machine and in its container."""
    if sys.platform == "linux":
        return available_on_linux(Path("/"))
    import psutil

    return int(psutil.virtual_memory().available)


def available_on_linux(root: Path) -> float:
    """Return `available_bytes` by the kernel's files, which lie below ``root``."""
    of_machine = _numbers_in(root / "proc/meminfo").get("MemAvailable:", math.inf) * 1024
    return min([of_machine, *(room for group in _control_groups(root) for room in _room_in(group))])


def _control_groups(root: Path) -> Iterator[Path]:
    """Yield the folders of this process's control groups for memory, and of those around them.

    A container may see its own group as the top folder, so some of these may not exist.
    """
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers == "" or "memory" in controllers.split(","):
                own = Path(name.lstrip("/"))
                for folder in (own, *own.parents):
                    yield root / "sys/fs/cgroup" / controllers / folder


def _room_in(group: Path) -> Iterator[float]:
    """Yield the bytes that are left below each limit that a control group has."""
    for limit_files, use_file, prefix in _CGROUP_NAMES:
        for limit_file in limit_files:
            with suppress(OSError, ValueError):  # without a limit, the file says "max"
                room = int((group / limit_file).read_text()) - int((group / use_file).read_text())
                use = _numbers_in(group / "memory.stat")
                yield room + sum(
                    use.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive")
                )


def _numbers_in(path: Path) -> dict[str, float]:
    """Read a file that has a key and a number on each line. A missing file has none."""
    with suppress(OSError):
        rows = map(str.split, path.read_text().splitlines())
        return {key: int(number) for key, number, *_ in rows}
    return {}
