"""How many threads and how much of the CPU the system lets this process have."""

import contextlib
import math
import os
import sys
from pathlib import Path
from typing import NamedTuple

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


class CoreTimes(NamedTuple):
    """A thread's seconds on a core, and in the queue for one. A spent CPU quota means queueing."""

    ran: float = 0.0
    queued: float = 0.0


def core_times(native_id: int) -> CoreTimes:
    """Return the times of one of this process's threads. They are 0 where Linux does not tell."""
    try:
        with open(f"/proc/self/task/{native_id}/schedstat", "rb", buffering=0) as file:
            ran, queued, *_ = file.read(128).split()
        return CoreTimes(int(ran) / 1e9, int(queued) / 1e9)
    except (OSError, ValueError):
        return CoreTimes()


def load_on_each_core() -> float:
    """Return how many threads have lately wanted each core of the machine. 0 on Windows."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            return os.getloadavg()[0] / (os.cpu_count() or 1)
    return 0.0


def usable_cores() -> int:
    """Return how many cores this process may keep busy, by its affinity and its CPU quota."""
    cores = os.cpu_count() or 1
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))
    for folder in _cgroup_folders("cpu"):
        with contextlib.suppress(OSError, ValueError):  # it may say "max"
            cores = min(cores, _cores_in_quota(folder) or cores)
    return cores


def _cores_in_quota(folder: Path) -> int | None:
    if (folder / "cpu.max").exists():
        quota, period = (folder / "cpu.max").read_text().split()
    else:
        quota = (folder / "cpu.cfs_quota_us").read_text()
        period = (folder / "cpu.cfs_period_us").read_text()
    return math.ceil(int(quota) / int(period)) if int(quota) > 0 else None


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
