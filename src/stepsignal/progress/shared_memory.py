"""Memory that other processes of this user can map by its address, on each operating system."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import weakref

if sys.platform == "win32":

    def new_shared_memory(size: int, owner: object) -> tuple[str, mmap.mmap]:
        """Return an address and new memory. It has no file, which Windows could not remove."""
        address = f"stepsignal-{os.urandom(16).hex()}"
        return address, shared_memory_at(address, size)

    def shared_memory_at(address: str, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, tagname=address)

else:

    def new_shared_memory(size: int, owner: object) -> tuple[str, mmap.mmap]:
        """Return an address and new memory. The address is valid while ``owner`` lives."""
        import tempfile

        descriptor, path = tempfile.mkstemp(prefix="stepsignal-")
        os.write(descriptor, bytes(size))
        address = f"/proc/{os.getpid()}/fd/{descriptor}"
        if os.path.exists(address):
            os.remove(path)  # so that not even a kill leaves it behind
            weakref.finalize(owner, os.close, descriptor).atexit = False
        else:
            address = path
            weakref.finalize(owner, _remove, descriptor, path, os.getpid())
        return address, mmap.mmap(descriptor, size)

    def _remove(descriptor: int, path: str, creator: int) -> None:
        os.close(descriptor)
        if os.getpid() == creator:
            with contextlib.suppress(OSError):
                os.remove(path)

    def shared_memory_at(address: str, size: int) -> mmap.mmap:
        if os.path.getsize(address) != size:
            raise FileNotFoundError(f"{address} is another file by now")
        with open(address, "r+b") as file:
            return mmap.mmap(file.fileno(), size)
