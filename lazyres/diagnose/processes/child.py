"""Run a function in a forked child that ends on time and leaves nothing behind.

The caller forks a supervisor, which forks the child. The supervisor runs no code of the dataset's,
so it cannot be stuck. It becomes the parent of every orphan below it, and kills them all when the
child ends, when it is told to, at the deadline, or when the caller dies.
"""

import contextlib
import gc
import os
import shutil
import signal
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from lazyres.diagnose.processes import descriptors, events, isolation
from lazyres.diagnose.processes.events import STACK_SECONDS, EventLog, Mark
from lazyres.system import forking, gevent, processes
from lazyres.system.private.multiprocessing import unlink_semaphores

assert sys.platform != "win32"

_POLL_SECONDS = 0.01
_KILL_SECONDS = 3.0  # a process in uninterruptible sleep, as on a dead NFS mount, may never go


class Child:
    """`job(log)`, running. Its log is a new file in `folder`."""

    def __init__(self, job: Callable[[EventLog], object], folder: Path, deadline: float) -> None:
        self.log = EventLog(folder / uuid.uuid4().hex)
        self._stop_file = self.log.path.with_suffix(".stop")
        self._job, self._deadline, self._caller, self._ended = job, deadline, os.getpid(), False
        self._supervisor = forking.fork(self._supervise)

    def wait(self, until: float) -> bool:
        while not self._has_ended() and time.monotonic() < until:
            time.sleep(_POLL_SECONDS)
        return self._has_ended()

    def stop(self) -> None:
        self._stop_file.touch()
        if not self.wait(time.monotonic() + STACK_SECONDS + _KILL_SECONDS + 2):
            # Only a fork hook of the caller's can have held up the supervisor.
            os.kill(self._supervisor, signal.SIGKILL)
            self.wait(time.monotonic() + 1)

    def _has_ended(self) -> bool:
        try:
            self._ended = self._ended or forking.reap(self._supervisor) is not None
        except ChildProcessError:
            self._ended = True
        return self._ended

    def _supervise(self) -> None:
        with self.log.catching():
            gc.freeze()  # the finalizers of the caller's garbage are the caller's to run
            os.setsid()  # Ctrl-C goes to the caller alone, which then stops us
            forking.reset_signals(signal.SIG_DFL)
            forking.prctl(forking.PR_SET_CHILD_SUBREAPER, 1)
            pid = forking.fork(self._be_child)
            try:
                self._watch(pid)
            finally:
                _kill_descendants(pid)
                unlink_semaphores(self.log.path.with_suffix(".tracked"))
                if os.getppid() != self._caller:
                    shutil.rmtree(self.log.path.parent, ignore_errors=True)

    def _watch(self, pid: int) -> None:
        sleep = gevent.unpatched("time", "sleep")
        while time.monotonic() < self._deadline and not self._stop_file.exists():
            if (status := forking.reap(pid)) is not None or os.getppid() != self._caller:
                self.log.record_exit(status)
                return
            sleep(_POLL_SECONDS)
        with contextlib.suppress(OSError):
            os.killpg(pid, events.SHOW_STACK)
        sleep(STACK_SECONDS)

    def _be_child(self) -> None:
        os.setpgid(0, 0)
        if isolation.is_under_gevent():
            # Or at its first wait the child would start serving the caller's requests.
            forking.continue_on_new_thread(self._work)
        self._work()

    def _work(self) -> None:
        import torch

        with self.log.catching():
            descriptors.own_positions()
            isolation.isolate(self.log)
            torch.set_num_threads(1)  # as a worker does: OpenMP's threads are gone after a fork
            self._job(self.log)
            self.log.add(Mark.FINISHED)


def _kill_descendants(group: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    give_up = time.monotonic() + _KILL_SECONDS
    with contextlib.suppress(ChildProcessError):  # none is left
        while time.monotonic() < give_up:
            if forking.reap(-1) is None:
                _kill_children()  # one that left the group becomes ours once its parent is dead
                gevent.unpatched("time", "sleep")(_POLL_SECONDS / 2)


def _kill_children() -> None:
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int(processes.stat_fields(folder)[1]) == os.getpid():
                os.kill(int(folder.name), signal.SIGKILL)
