"""Moves rows from the end of a run file to its sibling, at a cost that follows only those rows.

They are synced in the sibling before the run file is cut. A few rows may have to stay although they
lie behind the cut. Until they are appended again, they are safe in ``<name>.staying``.
"""

from __future__ import annotations

import codecs
import io
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from stepsignal.storage.local import append_whole, retry_while_in_use, sync, sync_file
from stepsignal.storage.runfile.format import superseded_path

_BLOCK = 2**16


def move_tail(file: io.FileIO, path: str, tail: BinaryIO, kept: set[int]) -> int:
    """Move the lines that ``tail`` has yet to read, but for those at the offsets ``kept``.

    ``file`` is the run file at ``path``, open for appending. Return the number of rows moved.
    """
    with retry_while_in_use(io.FileIO, superseded_path(path), "a+") as archive:
        archived = archive.seek(0, os.SEEK_END)
        cut, staying, moved = _archive(tail, kept, archive)
        try:
            if staying:
                Path(_staying_path(path)).write_bytes(b"%d %d\n%s" % (cut, len(staying), staying))
                sync(_staying_path(path))
            retry_while_in_use(file.truncate, cut)
        except OSError:
            archive.truncate(archived)  # the next try moves the rows again
            raise
    finish_cut(file, path)
    return moved


def finish_cut(file: io.FileIO, path: str) -> None:
    """Append the rows that are to stay, as far as the file has been cut and still lacks them."""
    if not os.path.isfile(_staying_path(path)):
        return
    head, _, staying = Path(_staying_path(path)).read_bytes().partition(b"\n")
    with suppress(ValueError):  # if it is torn, the run file has not been cut
        cut, length = map(int, head.split())
        size = file.seek(0, os.SEEK_END)
        file.seek(cut)
        if length == len(staying) and cut <= size and staying.startswith(file.read(length)):
            append_whole(file, staying[size - cut :], size)
            sync_file(file.fileno())
    os.remove(_staying_path(path))


def _staying_path(path: str) -> str:
    return f"{path}.staying"


def _archive(tail: BinaryIO, kept: set[int], archive: io.FileIO) -> tuple[int, bytes, int]:
    """Append the lines that go to the archive, and sync it.

    Return the offset of the first of them, the later lines that stay, and the number of rows.
    """
    offset = cut = tail.tell()
    size = archive.tell()
    archive.seek(max(0, size - 1))
    pending = bytearray(b"" if archive.read(1) in (b"", b"\n") else b"\n")
    staying, moved = bytearray(), 0
    for line in tail:
        if offset in kept and offset == cut:
            cut += len(line)
        elif offset in kept:
            staying += line
        elif line.strip():
            pending += line[len(codecs.BOM_UTF8) :] if line.startswith(codecs.BOM_UTF8) else line
            moved += 1
        offset += len(line)
        if len(pending) > _BLOCK:
            append_whole(archive, bytes(pending), size)
            pending.clear()
    append_whole(archive, bytes(pending), size)
    sync_file(archive.fileno())
    return cut, bytes(staying), moved
