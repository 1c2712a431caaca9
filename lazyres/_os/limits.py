"""How many threads and cores Linux lets this process use, by `ulimit -u` and by its cgroups."""

import contextlib
import math
import os
import sys
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def spare_threads() -> float:
    """Return how many more threads and processes could start now. Infinite if no limit is known."""
    spare = _spare_threads_of_user()
    for folder in _cgroup_folders("pids"):
        with contextlib.suppress(OSError, ValueError):  # it may say "max"
            limit = int((folder / "pids.max").read_text())
            spare = min(spare, limit - int((folder / "pids.current").read_text()))
    return spare


def _spare_threads_of_user() -> float:
    """`ulimit -u` counts all the threads of the user's processes. Root is exempt."""
    if sys.platform == "linux":
        import resource

        limit, _ = resource.getrlimit(resource.RLIMIT_NPROC)
        if limit != resource.RLIM_INFINITY and os.getuid() != 0:
            with contextlib.suppress(OSError):  # there may be no /proc
                return limit - _threads_of(os.getuid())
    return math.inf


def _threads_of(user: int) -> int:
    threads = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # the process has just ended
            tasks = os.stat(f"/proc/{pid}/task")
            if tasks.st_uid == user:
                threads += tasks.st_nlink - 2  # a folder has two links, and one for each subfolder
    return threads


def _cgroup_folders(controller: str) -> list[Path]:
    """Return the folders of this process's cgroup and of those above it, under cgroups 1 and 2.

    Some may not exist: a container often has its own cgroup mounted as the root.
    """
    folders = []
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                folders += [_CGROUPS / controllers / level for level in (own, *own.parents)]
    return folders
