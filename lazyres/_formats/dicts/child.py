"""Running a conversion in a child process, so that the memory it needs goes back to the system.

The child is a bare fork. multiprocessing refuses to start a child from a DataLoader worker, and a
new interpreter would not know the classes of the user's script or notebook. So only Linux uses a
child: Windows has no fork, and macOS's own libraries may abort or hang after one.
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
from typing import TypeVar

from lazyres._os.children import (
    POLL_SECONDS,
    ForkedChild,
    continue_on_new_thread,
    end_with_forking_thread,
    reset_signals,
)
from lazyres._os.gevent import unpatched
from lazyres._os.memory import collector_paused
from lazyres._runtime.errors import add_note
from lazyres._runtime.scopes import logger

T = TypeVar("T")

#: A child that sleeps this long without a break waits for a lock that the fork left locked.
STUCK_SECONDS = 15.0
# Dumping a value recurses where loading it did not. Windows takes no stack of 256 MB or more.
_STACK_BYTES = 255 << 20
_RECURSION_LIMIT = 100_000
# The child's report is one byte that says whether it is complete, and then a pickled error or None.
_REPORT_BYTES = 1 << 20
_TRACEBACK_CHARACTERS = _REPORT_BYTES // 16

_deep_stack_lock = threading.Lock()


class ChildDied(Exception):
    """The converting child ended without a report. The text says how."""


def run_in_child(job: Callable[[], None], while_waiting: Callable[[], None]) -> None:
    """Run `job`, and raise what it raises, which must be a built-in error or one of lazyres's.

    Where no child can do it, the job runs here: too much memory is better than a hang.
    """
    if sys.platform != "linux" or not _try_in_child(job, while_waiting):
        run_here(job)


def run_here(job: Callable[[], None]) -> None:
    with collector_paused():  # the collector slows unpickling severalfold
        job()


def on_deep_stack(function: Callable[[], T]) -> T:
    """Call `function` on a thread that can recurse far."""
    result: Future[T] = Future()
    # A real lock and a real thread, since a greenlet of gevent's would not get the larger stack.
    running = unpatched("_thread", "allocate_lock")()
    set_stack_size = unpatched("_thread", "stack_size")

    def run() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)
        finally:
            running.release()

    # Both settings hold for the whole process, so they are put back.
    with _deep_stack_lock:
        former_limit = sys.getrecursionlimit()
        former_size = set_stack_size(_STACK_BYTES)
        sys.setrecursionlimit(max(former_limit, _RECURSION_LIMIT))
        try:
            running.acquire()
            unpatched("_thread", "start_new_thread")(run, ())
            running.acquire()
        finally:
            set_stack_size(former_size)
            sys.setrecursionlimit(former_limit)
    return result.result()


def _try_in_child(job: Callable[[], None], while_waiting: Callable[[], None]) -> bool:
    """Run `job` in a child. Returns False if none could start, or if the child got stuck."""
    for stream in (sys.stdout, sys.stderr):  # or the child might print the same text again
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    parent = os.getpid()
    # The report is no pipe, because another thread's fork could hold a pipe's end open.
    with mmap.mmap(-1, _REPORT_BYTES) as report:
        try:
            child = ForkedChild(lambda: _child_main(job, report, parent))
        except OSError as error:
            logger.warning("Converting in this process, which cannot fork: %s", error)
            return False
        try:
            is_stuck = _wait_unless_stuck(child, while_waiting)
        finally:
            child.stop()
        if report[0]:
            failure = pickle.loads(report[1:])
            if failure is not None:
                raise failure
            return True
    if not is_stuck:
        raise ChildDied(_describe_exit(child.exit_code))
    logger.warning("Converting in this process, because its child was stuck.")
    return False


def _wait_unless_stuck(child: ForkedChild, while_waiting: Callable[[], None]) -> bool:
    """Wait for the child to end. Returns True if it is stuck instead."""
    # Polls are counted, because the clock runs on while a job is suspended.
    polls_asleep = 0
    earlier_times = None
    while not child.has_ended():
        if polls_asleep * POLL_SECONDS >= STUCK_SECONDS:
            return True
        while_waiting()
        time.sleep(POLL_SECONDS)
        times = _cpu_times_if_asleep(child.pid)
        has_not_run = times is not None and times == earlier_times
        polls_asleep = polls_asleep + 1 if has_not_run else 0
        earlier_times = times
    return False


def _cpu_times_if_asleep(pid: int) -> list[float] | None:
    """The CPU time of each of a process's threads, if all sleep. Waiting for a disk is no sleep."""
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        threads = psutil.Process(pid).threads()
        # On Linux, a thread's id may be used as a process's.
        states = {psutil.Process(thread.id).status() for thread in threads}
        if states == {psutil.STATUS_SLEEPING}:
            return [thread.user_time + thread.system_time for thread in threads]
    return None


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "ended"
    if code < 0:
        return f"was killed by signal {-code}"
    return f"exited with status {code}"


def _child_main(job: Callable[[], None], report: mmap.mmap, parent: int) -> None:
    gc.disable()  # it would finalize the parent's garbage, and it slows unpickling severalfold
    end_with_forking_thread()
    reset_signals(signal.SIG_IGN)  # the parent handles them, and stops this child if need be
    if os.getppid() != parent:  # the parent died before this child was set to end with it
        return
    unpatched("_thread", "stack_size")(_STACK_BYTES)
    sys.setrecursionlimit(_RECURSION_LIMIT)
    # A new thread also starts without this one's OpenMP pool, whose threads the fork has lost.
    continue_on_new_thread(lambda: _run_and_report(job, report))


def _run_and_report(job: Callable[[], None], report: mmap.mmap) -> None:
    failure = None
    try:
        job()
    except Exception as error:
        failure = error
        trace = "".join(traceback.format_exception(error.__cause__ or error, limit=-20))
        add_note(error, f"In the converting process:\n{trace[-_TRACEBACK_CHARACTERS:]}")
    report.seek(1)
    report.write(pickle.dumps(failure))
    report[0] = 1
