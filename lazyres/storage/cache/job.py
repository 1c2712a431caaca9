"""Which job this process belongs to, and whether another is still running."""

import contextlib
import os
import socket
import time
import zlib

from lazyres.system.liveness import start_time
from lazyres.system.private.multiprocessing import passed_to_children

# Another machine's processes cannot be seen. They count as running for this long after their last
# sign of life, which must outlast the pause between two epochs.
_UNSEEN_SECONDS = 3600


def this_process() -> str:
    """MACHINE-PID-START. The start time tells it from a later process with the same id."""
    return f"{machine()}-{os.getpid()}-{start_time(os.getpid())}"


def machine() -> str:
    """Stands for the set of processes that this one can see. A container has its own."""
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        name += os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def is_running(process: str, last_seen: float) -> bool:
    place, pid, started = process.split("-")
    if place != machine():
        return time.time() - last_seen < _UNSEEN_SECONDS
    return start_time(int(pid)) == started


def _job() -> dict[str, str]:
    job: dict[str, str] | None = passed_to_children().get(__name__)
    if job is None:
        job = {"process": this_process(), "token": os.urandom(8).hex()}
        job = passed_to_children().setdefault(__name__, job)
    return job


def job_process() -> str:
    """The process that started this job's workers. It lives between epochs too."""
    return _job()["process"]


def job_token() -> str:
    """The same in all processes of this job."""
    return _job()["token"]


# A parent may never open a field. But it imports this module to declare one, before it has workers.
_job()
