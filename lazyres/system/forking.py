"""Bare child processes, for work that multiprocessing cannot start or must not disturb.

gevent's versions of these calls need its event loop, and would run the parent's greenlets in the
child. So the originals are used throughout.
"""

import ctypes
import gc
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from lazyres.system.collector import collector_paused
from lazyres.system.gevent import unpatched

assert sys.platform != "win32"  # this also tells mypy to skip the module there

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
# In steps of 10 ms. It must end, because the collection may be this thread's own.
_COLLECTION_WAITS = 500


def fork(job: Callable[[], object]) -> int:
    """Run `job` in a child, which then exits without any of the parent's cleanup. Gives its pid."""
    # A fork takes h5py's lock, and then those of `logging` and `concurrent.futures`. A thread that
    # holds one of the latter and collects an HDF5 file would wait for the first, for ever.
    with collector_paused():
        _wait_for_running_collection()
        pid: int = unpatched("posix", "fork")()
    if pid == 0:
        _run_and_exit(job)
    return pid


def _wait_for_running_collection() -> None:
    finished = _count_collections()
    for _ in range(_COLLECTION_WAITS):
        gc.collect(0)  # does nothing while a collection is under way
        if _count_collections() > finished:
            return
        unpatched("time", "sleep")(0.01)


def _count_collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())


def continue_on_new_thread(job: Callable[[], object]) -> NoReturn:
    """Run `job` and exit. The thread that forked has the parent's greenlets, and so only sleeps."""
    unpatched("_thread", "start_new_thread")(_run_and_exit, (job,))
    while True:
        signal.pause()


def _run_and_exit(job: Callable[[], object]) -> NoReturn:
    try:
        job()
        os._exit(0)
    finally:
        os._exit(1)


def reset_signals(action: signal.Handlers) -> None:
    """In a child, replace the parent's handlers, which may save a checkpoint or requeue a job."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            unpatched("signal", "signal")(number, action)
    unpatched("signal", "signal")(signal.SIGCHLD, signal.SIG_DFL)


def prctl(option: int, value: int) -> None:
    """Set an option of this process. Only Linux has them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def reap(pid: int) -> int | None:
    """The exit code of a child that has ended, negative for a signal. None while it runs.

    Raises `ChildProcessError` where the host reaps all children itself, as gunicorn does.
    """
    ended, status = unpatched("posix", "waitpid")(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None
