"""What the system tells of processes, and lets them set."""

import contextlib
import os
import sys
from pathlib import Path

if sys.platform != "win32":
    import resource


def stat_fields(folder: Path) -> list[bytes]:
    """The `stat` file of a process or thread in /proc, from the state on. The parent comes next."""
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()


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
