"""Run a function in a forked child that ends on time and leaves nothing behind.

The caller forks a keeper, which forks the child. The keeper runs no code of the dataset's, so it
cannot be stuck. It adopts every orphan below it, and kills them all when the child ends, when it
is told to, at the deadline, or when the caller dies.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from lazyres.diagnose.sandbox import isolation
from lazyres.diagnose.sandbox.isolation import unpatched
from lazyres.diagnose.sandbox.journal import SHOW_STACK, Failure, Journal

POLL = 0.01
_STACK_SECONDS = 0.3  # for a stuck process to be scheduled and write its stack
_KILL_SECONDS = 3.0  # a process in uninterruptible sleep, as on a dead NFS mount, may never go
_PR_SET_CHILD_SUBREAPER = 36


class Child:
    """`job(journal)`, running. The keeper's journal tells its `status`, unless it was killed."""

    def __init__(self, path: Path, job: Callable[[Journal], object], deadline: float) -> None:
        self.journal = Journal(path)
        self._keeper_journal = Journal(path.with_suffix(".keeper"))
        self._stop_file = path.with_suffix(".stop")
        self._deadline, self._caller, self._ended = deadline, os.getpid(), False
        self._pid = unpatched("posix", "fork")()
        if self._pid == 0:
            self._keep(job)

    @property
    def status(self) -> int | None:
        """The exit code, negative for a signal. None if the child had to be stopped."""
        status: int | None = self._keeper_journal.read().get("status")
        return status

    def ended(self) -> bool:
        if not self._ended:
            try:
                self._ended = unpatched("posix", "waitpid")(self._pid, os.WNOHANG)[0] != 0
            except ChildProcessError:  # the caller ignores SIGCHLD, or its event loop reaps
                self._ended = True
        return self._ended

    def wait(self, until: float) -> bool:
        while not self.ended() and time.monotonic() < until:
            time.sleep(POLL)
        return self.ended()

    def stop(self) -> None:
        if not self.ended():
            self._stop_file.touch()
        if not self.wait(time.monotonic() + _STACK_SECONDS + _KILL_SECONDS + 2):
            # Only a fork hook of the caller's can have held up the keeper.
            os.kill(self._pid, signal.SIGKILL)
            self.wait(time.monotonic() + 1)

    def _keep(self, job: Callable[[Journal], object]) -> NoReturn:
        try:
            gc.freeze()  # the finalizers of the caller's garbage are the caller's to run
            os.setsid()  # Ctrl-C goes to the caller alone, which then stops us
            isolation.reset_signals()
            if sys.platform == "linux":
                ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
            pid = unpatched("posix", "fork")()
            if pid == 0:
                self._work(job)
            try:
                self._watch(pid)
            finally:
                _kill_descendants(pid)
                isolation.unlink_semaphores(self.journal)
                if os.getppid() != self._caller:
                    shutil.rmtree(self.journal.path.parent, ignore_errors=True)
        except BaseException as error:
            self.journal.add("broken", Failure.of(error))
        finally:
            os._exit(0)

    def _watch(self, pid: int) -> None:
        sleep = unpatched("time", "sleep")
        while time.monotonic() < self._deadline and not self._stop_file.exists():
            ended, status = unpatched("posix", "waitpid")(pid, os.WNOHANG)
            if ended:
                self._keeper_journal.add("status", os.waitstatus_to_exitcode(status))
                return
            if os.getppid() != self._caller:
                return
            sleep(POLL)
        with contextlib.suppress(OSError):
            os.killpg(pid, SHOW_STACK)
        sleep(_STACK_SECONDS)

    def _work(self, job: Callable[[Journal], object]) -> NoReturn:
        def run() -> None:
            try:
                isolation.isolate(self.journal)
                job(self.journal)
            except BaseException as error:
                self.journal.add("broken", Failure.of(error))
            finally:
                os._exit(0)

        os.setpgid(0, 0)
        isolation.run_without_other_greenlets(run)
        os._exit(0)


def _kill_descendants(group: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    give_up = time.monotonic() + _KILL_SECONDS
    while time.monotonic() < give_up:
        try:
            if unpatched("posix", "waitpid")(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return
        # One that left the group becomes our child once its parent is dead.
        for pid in _children():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        unpatched("time", "sleep")(POLL / 2)


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError):
            stat = Path("/proc", name, "stat").read_bytes()
            if int(stat.rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found
