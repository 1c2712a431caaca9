"""Running a job in a child process, so that the memory it needs goes back to the system.

It is a bare fork. multiprocessing refuses to start a child from a DataLoader worker, and a new
interpreter would not know the classes of the user's script or notebook. So it is for Linux only:
Windows has no fork, and macOS's own libraries may abort or hang in a forked child.

Running a conversion in the process that asked for it, where no child can.
"""

import contextlib
import gc
import mmap
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from lazyres._formats.dicts.trust import ChildDied
from lazyres._os import processes
from lazyres._os import processes as forking
from lazyres._os.gevent import unpatched
from lazyres._os.memory import collector_paused
from lazyres._runtime.errors import add_note
from lazyres._runtime.scopes import logger

T = TypeVar("T")

# Dumping a value recurses where loading it did not. Windows takes no stack of 256 MB or more.
STACK_BYTES, RECURSION_LIMIT = 255 << 20, 100_000

_one_at_a_time = threading.Lock()


def run_here(job: Callable[[], None]) -> None:
    with collector_paused():  # it slows unpickling severalfold
        job()


def on_deep_stack(function: Callable[[], T]) -> T:
    """Call it on a thread that can recurse far. The limit is every thread's, so it is put back."""

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            running.release()

    outcome: Future[T] = Future()
    running, stack_size = (
        unpatched("_thread", "allocate_lock")(),
        unpatched("_thread", "stack_size"),
    )
    with _one_at_a_time:
        limit, size = sys.getrecursionlimit(), stack_size(STACK_BYTES)
        sys.setrecursionlimit(max(limit, RECURSION_LIMIT))
        try:
            running.acquire()
            unpatched("_thread", "start_new_thread")(run, ())
            running.acquire()
        finally:
            stack_size(size)
            sys.setrecursionlimit(limit)
    return outcome.result()


assert sys.platform == "linux"

#: A child that sleeps this long without a break waits for a lock that the fork left locked.
STUCK_SECONDS = 15.0

_POLL_SECONDS = 0.01
_REPORT_BYTES = 1 << 20


def run_in_child(job: Callable[[], None], while_waiting: Callable[[], None]) -> None:
    """Run `job`, and raise what it raises: built-in or lazyres's errors only.

    Where no child can do it, the job runs here: too much memory is better than a hang.
    """
    # Not a pipe, whose end another thread's fork could hold open.
    with mmap.mmap(-1, _REPORT_BYTES) as report:
        for stream in (sys.stdout, sys.stderr):  # or the child might print the same text again
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        parent = os.getpid()
        try:
            pid = forking.fork(lambda: _be_child(job, report, parent))
        except OSError as error:
            logger.warning("Converting in this process, which cannot fork: %s", error)
            return run_here(job)
        ending = _wait(pid, while_waiting)
        if report[0]:
            if failure := pickle.loads(report[1:]):
                raise failure
            return None
    if ending is not None:
        raise ChildDied(ending)
    logger.warning("Converting in this process, because its child was stuck.")
    return run_here(job)


def _wait(pid: int, while_waiting: Callable[[], None]) -> str | None:
    """How the child ended, or None if it was stuck. Either way it is gone afterwards."""
    last, polls_asleep = None, 0  # polls, not the clock, which runs on while a job is suspended
    with contextlib.ExitStack() as unless_ended:
        unless_ended.callback(_kill, pid)
        while polls_asleep * _POLL_SECONDS < STUCK_SECONDS:
            if ending := _ending(pid):
                unless_ended.pop_all()
                return ending
            while_waiting()
            time.sleep(_POLL_SECONDS)
            ticks = _ticks_if_asleep(pid)
            last, polls_asleep = ticks, polls_asleep + 1 if ticks and ticks == last else 0
    return None


def _ending(pid: int) -> str | None:
    try:
        code = forking.reap(pid)
    except ChildProcessError:  # the host reaps all children, as gevent and gunicorn do
        return "ended"
    if code is None:
        return None
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        unpatched("posix", "waitpid")(pid, 0)


def _ticks_if_asleep(pid: int) -> list[list[bytes]] | None:
    """The CPU time of each thread, if all sleep. Waiting for a disk is another state."""
    try:
        threads = list(map(processes.stat_fields, Path(f"/proc/{pid}/task").iterdir()))
    except OSError:
        return None
    asleep = all(fields[:1] == [b"S"] for fields in threads)
    return [fields[11:13] for fields in threads] if asleep else None


def _be_child(job: Callable[[], None], report: mmap.mmap, parent: int) -> None:
    gc.disable()  # it would finalize the parent's garbage, and it slows unpickling severalfold
    forking.prctl(forking.PR_SET_PDEATHSIG, signal.SIGKILL)
    forking.reset_signals(signal.SIG_IGN)  # the parent acts on them, and ends this child if so
    if os.getppid() == parent:
        unpatched("_thread", "stack_size")(STACK_BYTES)
        sys.setrecursionlimit(RECURSION_LIMIT)
        # A new thread also starts without this one's OpenMP pool, whose threads the fork has lost.
        forking.continue_on_new_thread(lambda: _work(job, report))


def _work(job: Callable[[], None], report: mmap.mmap) -> None:
    failure = None
    try:
        job()
    except Exception as error:
        failure = error
        trace = "".join(traceback.format_exception(error.__cause__ or error, limit=-20))
        add_note(error, f"In the converting process:\n{trace[-_REPORT_BYTES // 16 :]}")
    report.seek(1)
    report.write(pickle.dumps(failure))
    report[0] = 1
