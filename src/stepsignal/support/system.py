"""What differs between the processes of Windows and those of Linux and macOS."""

from __future__ import annotations

import os
import sys

#: Without POSIX signals, a process is ended without notice, and only Ctrl-C can be handled.
HAS_POSIX_SIGNALS = os.name == "posix"

if sys.platform == "win32":
    import ctypes
    from ctypes.wintypes import DWORD, HANDLE

    _ERROR_ACCESS_DENIED, _SYNCHRONIZE = 5, 0x100000
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.OpenProcess.restype = HANDLE

    def is_alive(pid: int) -> bool:
        """Return whether a process runs. On Windows, ``os.kill(pid, 0)`` would send a Ctrl-C."""
        process = HANDLE(_kernel.OpenProcess(_SYNCHRONIZE, False, DWORD(pid)))
        if not process:
            return ctypes.get_last_error() == _ERROR_ACCESS_DENIED
        try:
            return bool(_kernel.WaitForSingleObject(process, 0))
        finally:
            _kernel.CloseHandle(process)

else:

    def is_alive(pid: int) -> bool:
        try:
            os.kill(pid, 0)
        except (OSError, OverflowError) as error:
            return isinstance(error, PermissionError)
        return True
