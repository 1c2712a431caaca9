"""What the system tells of processes, and lets them set."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

if sys.platform == "win32":
    _kernel32 = ctypes.WinDLL("kernel32")
    _kernel32.OpenProcess.restype = ctypes.c_void_p
    _MAY_QUERY_AND_WAIT = 0x101000
else:
    import resource


def start_time(pid: int) -> str | None:
    """When a process started, which tells it from a later one with its id. None if it has ended.

    The cache stores this text and compares it in other programs, so it is the system's own number:
    clock ticks since the boot on Linux, a FILETIME on Windows, and "0" elsewhere. psutil's
    `create_time` will not do. It is rounded, it changes when the clock is set, and each spawned
    worker would have to import psutil as it starts.
    """
    if sys.platform == "win32":
        return _start_time_on_windows(pid)
    try:
        if not os.path.exists("/proc/self/stat"):
            os.kill(pid, 0)
            return "0"
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError, PermissionError, OverflowError):
        return None
    # The program's name, in parentheses, may hold spaces. After it comes field 3, the state.
    fields = stat.rpartition(b")")[2].split()
    is_zombie = fields[0] == b"Z"
    return None if is_zombie else fields[19].decode()


def times_blocked() -> int:
    """How often this process has given up a core of its own accord. Windows does not tell."""
    if sys.platform != "win32":
        return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    return 0


def wake_without_preempting() -> None:
    """Let this thread, when woken, wait for a free core, where the system can do that.

    A thread that preempts its waker finds the GIL taken, and only goes back to sleep.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


if sys.platform == "win32":

    def _start_time_on_windows(pid: int) -> str | None:
        # `os.kill(pid, 0)` is no test here: it sends Ctrl-C.
        handle = ctypes.c_void_p(_kernel32.OpenProcess(_MAY_QUERY_AND_WAIT, False, pid % 2**31))
        if not handle:
            return None
        created, *other_times = (ctypes.c_uint64() for _ in range(4))
        _kernel32.GetProcessTimes(handle, ctypes.byref(created), *map(ctypes.byref, other_times))
        is_running = _kernel32.WaitForSingleObject(handle, 0) != 0
        _kernel32.CloseHandle(handle)
        return str(created.value) if is_running else None
