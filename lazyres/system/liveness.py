"""Whether a process is running, and is the one that had its id before."""

import ctypes
import os
import sys
from pathlib import Path

from lazyres.system.processes import stat_fields

if sys.platform == "win32":
    _kernel = ctypes.WinDLL("kernel32")
    _kernel.OpenProcess.restype = ctypes.c_void_p
    _QUERY_AND_WAIT = 0x101000

    def start_time(pid: int) -> str | None:
        # `os.kill(pid, 0)` is no probe here: it sends Ctrl+C.
        if not (
            handle := ctypes.c_void_p(_kernel.OpenProcess(_QUERY_AND_WAIT, False, pid % 2**31))
        ):
            return None
        times = [ctypes.c_uint64() for _ in range(4)]
        _kernel.GetProcessTimes(handle, *map(ctypes.byref, times))
        is_running = _kernel.WaitForSingleObject(handle, 0)
        _kernel.CloseHandle(handle)
        return str(times[0].value) if is_running else None

else:

    def start_time(pid: int) -> str | None:
        """None if the process has ended. "0" where the system does not tell the time."""
        try:
            if not os.path.exists("/proc/self/stat"):
                os.kill(pid, 0)
                return "0"
            fields = stat_fields(Path("/proc", str(pid)))
        except (FileNotFoundError, ProcessLookupError, PermissionError, OverflowError):
            return None
        return None if fields[0] == b"Z" else fields[19].decode()
