"""Run a function in a spawned child that ends on time and leaves nothing behind.

The child runs multiprocessing's own code, but `Process.start` is not used. It would run a script
without a guard again, refuse a daemonic caller, fix the start method, leave a resource tracker
running, and block on its pipe for as long as the child is stuck in an import.

Run a function in a forked child that ends on time and leaves nothing behind.

The caller forks a supervisor, which forks the child. The supervisor runs no code of the dataset's,
so it cannot be stuck. It becomes the parent of every orphan below it, and kills them all when the
child ends, when it is told to, at the deadline, or when the caller dies.

Run the dataset's code in the caller's own process, and stop waiting for it on time.
"""

import contextlib
import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import IO, NoReturn, TypeVar

from lazyres._check import descriptors, events
from lazyres._check import descriptors as isolation
from lazyres._check import events as stacks
from lazyres._check.events import STACK_SECONDS, STARTING, UNPICKLING, EventLog, Mark
from lazyres._os import gevent, processes
from lazyres._os import processes as forking
from lazyres._os.private import multiprocessing as private
from lazyres._os.private.multiprocessing import unlink_semaphores
from lazyres._os.processes import ProcessGroup, end_with_parent

T = TypeVar("T")


class TimeIsUp(BaseException):
    """It passes the handlers that catch the dataset's own errors."""

    def __init__(self, stack: list[stacks.Frame]) -> None:
        self.stack = stack


def call_by(deadline: float, function: Callable[[], T]) -> T:
    """A thread cannot be killed, so one that is late is left to itself."""
    result: Future[T] = Future()

    def work() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    (thread := threading.Thread(target=work, name="lazyres.check", daemon=True)).start()
    while thread.is_alive():
        if time.monotonic() > deadline:
            raise TimeIsUp(stacks.of_thread(thread))
        thread.join(0.1)  # on Windows, Ctrl-C does not end this wait
    return result.result()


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


_PROGRAM = (
    "import sys; sys.path[:] = {path!a}; from {module} import main; main({log!a}, {deadline})"
)


class Spawned:
    """A child whose log is a new file in `folder`. Call `prepare`, and then `start`."""

    def __init__(self, folder: Path, deadline: float) -> None:
        self.log, self._deadline = EventLog(folder / uuid.uuid4().hex), deadline
        # It has no name, as a dataset may hold secrets.
        self._input = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._group: ProcessGroup | None = None

    def prepare(
        self,
        job: Callable[[EventLog], object],
        dump: Callable[[object, IO[bytes]], object],
        imports_main: bool,
    ) -> None:
        """Pickle `job(log)` with `dump`, which runs the dataset's code."""
        process = multiprocessing.get_context("spawn").Process(
            target=_work, args=(_Arrival(self.log), job), daemon=True
        )
        with private.as_if_spawning() as self._passed:
            dump(private.spawn_preparation(imports_main), self._input)
            dump(process, self._input)
        self._input.seek(0)

    def start(self) -> None:
        self.log.add(STARTING)
        path, log = [entry for entry in sys.path if type(entry) is str], str(self.log.path)
        program = _PROGRAM.format(path=path, module=__name__, log=log, deadline=self._deadline)
        with open(self.log.path.with_suffix(".stderr"), "ab") as errors:
            self._group = ProcessGroup(
                [*private.spawned_interpreter(), "-c", program],
                self._passed,
                stdin=self._input,
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )

    def wait(self, until: float) -> None:
        if until >= self._deadline:
            until += STACK_SECONDS
        while self._group and self._group.leader.poll() is None and time.monotonic() < until:
            time.sleep(0.01)

    def stop(self) -> None:
        with self._input:
            if self._group:
                status = self._group.leader.poll()
                self._group.close()
                self.log.record_exit(status)
                private.unlink_semaphores(self.log.path.with_suffix(".tracked"))


class _Arrival:
    """Unpickles as the log. That is after the import of the script, and before the dataset."""

    def __init__(self, log: EventLog) -> None:
        self.log = log

    def __reduce__(self) -> tuple[object, ...]:
        return _arrive, (self.log,)


def _arrive(log: EventLog) -> EventLog:
    log.add(UNPICKLING)
    return log


def main(path: str, deadline: float) -> NoReturn:
    end_with_parent()
    pickles, log = os.dup(0), EventLog(Path(path))
    with log.catching():
        isolation.isolate(log, deadline)
        private.run_as_spawned(pickles)
    os._exit(1)


def _work(log: EventLog, job: Callable[[EventLog], object]) -> NoReturn:
    with log.catching():
        job(log)
        log.add(Mark.FINISHED)
    os._exit(0)  # the `__del__` of a copy might remove a folder that the original still uses
