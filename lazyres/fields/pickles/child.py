"""Running a job in a child process, so that the memory it needs goes back to the system.

It is a bare fork. multiprocessing refuses to start a child from a DataLoader worker, and a new
interpreter would not know the classes of the user's script or notebook.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import mmap
import os
import pickle
import posix
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from lazyres.core.errors import add_note
from lazyres.core.worker import logger

#: A child that sleeps this long without a break waits for a lock that the fork left locked.
STUCK_SECONDS = 15.0

_POLL_SECONDS = 0.01
_REPORT_BYTES = 1 << 20
_PR_SET_PDEATHSIG = 1
# Dumping a value recurses where loading it did not. The stack is only reserved, not used.
_STACK_BYTES, _RECURSION_LIMIT = 256 << 20, 100_000


class ChildDied(Exception):
    """The child ended without a report. The text says how."""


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
            pid = posix.fork()  # gevent replaces the `os` versions with ones that need its loop
        except OSError as error:
            logger.warning("Converting in this process, which cannot fork: %s", error)
            return job()
        if pid == 0:
            _be_child(job, report, parent)
        ending = _wait(pid, while_waiting)
        if report[0]:
            if failure := pickle.loads(report[1:]):
                raise failure
            return None
    if ending is not None:
        raise ChildDied(ending)
    logger.warning("Converting in this process, because its child was stuck.")
    return job()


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
        ended, status = posix.waitpid(pid, os.WNOHANG)
    except ChildProcessError:  # the host reaps all children, as gevent and gunicorn do
        return "ended"
    if not ended:
        return None
    code = os.waitstatus_to_exitcode(status)
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        posix.waitpid(pid, 0)


def _ticks_if_asleep(pid: int) -> list[list[bytes]] | None:
    """The CPU time of each thread, if all sleep. Waiting for a disk is another state."""
    try:
        files = Path(f"/proc/{pid}/task").glob("*/stat")
        threads = [file.read_bytes().rpartition(b")")[2].split() for file in files]
    except OSError:
        return None
    asleep = all(fields[:1] == [b"S"] for fields in threads)
    return [fields[11:13] for fields in threads] if asleep else None


def _be_child(job: Callable[[], None], report: mmap.mmap, parent: int) -> NoReturn:
    try:
        gc.disable()  # it would finalize the parent's garbage, and it slows unpickling severalfold
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):  # the parent acts on these, and ends us if so
                action = signal.SIG_DFL if number == signal.SIGCHLD else signal.SIG_IGN
                _unpatched("signal", "signal")(number, action)
        if os.getppid() == parent:
            # This thread has the parent's greenlets, which must not run here too, and its OpenMP
            # pool, whose threads are gone. A new one has neither.
            _unpatched("_thread", "stack_size")(_STACK_BYTES)
            sys.setrecursionlimit(_RECURSION_LIMIT)
            _unpatched("_thread", "start_new_thread")(_work, (job, report))
            while True:
                signal.pause()
    finally:
        os._exit(1)


def _work(job: Callable[[], None], report: mmap.mmap) -> NoReturn:
    try:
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
    finally:
        os._exit(0)


def _unpatched(module: str, name: str) -> Any:
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    return getattr(importlib.import_module(module), name)
