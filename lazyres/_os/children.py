"""Bare child processes, for work that multiprocessing cannot start or must not disturb.

Every kind is a `Child`, which can be waited for and stopped. A `ForkedChild` runs a function. A
`ForkedGroup` and a `SpawnedGroup` also end whatever their child has started. Where no process will
do, `call_by` runs a function on a thread.

gevent's versions of the calls around a fork need its event loop, and would run the parent's
greenlets in the child. So the originals are used there.
"""

import abc
import contextlib
import ctypes
import faulthandler
import gc
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import IO, NoReturn, TypeVar

from lazyres._os.gevent import unpatched
from lazyres._os.memory import collector_paused

T = TypeVar("T")

POLL_SECONDS = 0.01
#: How long to wait for a killed process. One that waits for a dead network drive may never end.
KILL_SECONDS = 3.0
# The wait for a garbage collection must end, because the collection may be this thread's own.
_COLLECTION_POLLS = 500
# Options of Linux's `prctl`.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# Linux never sends this signal itself, and programs do not use it.
_SIGSTKFLT = 16

#: The streams that `silence_stdio` has replaced. If freed, they would write what the parent has
#: buffered a second time.
callers_stdio: list[object] = []


class Child(abc.ABC):
    """A child process that has been started."""

    #: Set by `has_ended`, and negative for a signal. It stays None in a host that reaps all
    #: children itself, as gunicorn and gevent do.
    exit_code: int | None = None

    @abc.abstractmethod
    def has_ended(self) -> bool: ...

    @abc.abstractmethod
    def stop(self) -> None:
        """End the child if it still runs, and release what it held."""

    def wait(self, until: float = math.inf) -> None:
        """Return when the child has ended, or when `time.monotonic()` reaches `until`."""
        while not self.has_ended() and time.monotonic() < until:
            time.sleep(POLL_SECONDS)


class ForkedChild(Child):
    """Runs `job`, and then exits without any of the parent's cleanup. Windows cannot start one."""

    def __init__(self, job: Callable[[], object]) -> None:
        self._is_reaped = False
        # A fork takes h5py's lock, and then those of `logging` and `concurrent.futures`. A thread
        # that holds one of the latter and collects an HDF5 file would wait for h5py's for ever.
        with collector_paused():
            _wait_for_running_collection()
            self.pid: int = unpatched("posix", "fork")()
        if self.pid == 0:
            _run_and_exit(job)

    def has_ended(self) -> bool:
        if not self._is_reaped:
            try:
                self.exit_code = _reap(self.pid)
                self._is_reaped = self.exit_code is not None
            except ChildProcessError:  # the host has reaped it
                self._is_reaped = True
        return self._is_reaped

    def stop(self) -> None:
        if not self.has_ended():
            _kill(self.pid)
            self.wait(time.monotonic() + KILL_SECONDS)


class ForkedGroup(ForkedChild):
    """A forked child with all its descendants, even those that leave its process group.

    This process starts a new session, and becomes the parent of every orphan below it. `stop` kills
    all of this process's children. So only a process that exists to supervise the job may make one.
    """

    def __init__(self, job: Callable[[], object]) -> None:
        def lead_group() -> None:
            unpatched("posix", "setpgid")(0, 0)
            job()

        unpatched("posix", "setsid")()  # so that Ctrl-C does not reach the group
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        super().__init__(lead_group)

    def ask_for_stacks(self) -> None:
        """Have each member that has called `write_stack_when_asked` write its stack."""
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGURG)

    def stop(self) -> None:
        import psutil

        _kill(-self.pid)
        give_up = time.monotonic() + KILL_SECONDS
        # These errors say that no child is left, or that there is no /proc to look for one.
        with contextlib.suppress(ChildProcessError, FileNotFoundError):
            while time.monotonic() < give_up:
                if _reap(-1) is not None:
                    continue
                # A process that has left the group becomes our child once its parent is dead.
                # `Process.children` would fail where /proc hides other users' processes.
                for pid in psutil.pids():
                    with contextlib.suppress(psutil.Error):
                        if psutil.Process(pid).ppid() == os.getpid():
                            _kill(pid)
                unpatched("time", "sleep")(POLL_SECONDS / 2)


class SpawnedGroup(Child):
    """A program and all that it starts. They end together: at `stop`, or when this process dies.

    The program must call `end_with_parent`. It gets the descriptors in `passed`, or on Windows the
    handles, under the same numbers. Its standard output is discarded.
    """

    def __init__(
        self, command: list[str], passed: set[int], stdin: IO[bytes], stderr: IO[bytes]
    ) -> None:
        if sys.platform == "win32":
            self._leader = _start_suspended(command, passed, stdin, stderr)
            self._job = _WindowsJob()
            self._job.add_and_resume(self._leader.pid)
        else:
            read_end, write_end = os.pipe()
            self._pipe = open(write_end, "wb")  # noqa: SIM115
            with open(read_end, "rb"):
                self._leader = subprocess.Popen(
                    [*command, str(read_end)],
                    stdin=stdin,
                    stdout=subprocess.DEVNULL,
                    stderr=stderr,
                    pass_fds=[read_end, *passed],
                    start_new_session=True,
                )

    def has_ended(self) -> bool:
        self.exit_code = self._leader.poll()
        return self.exit_code is not None

    def stop(self) -> None:
        if sys.platform == "win32":
            self._job.close()
        else:
            _kill(-self._leader.pid)
            self._pipe.close()
        self._leader.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._leader.wait(KILL_SECONDS)


class TimeIsUp(BaseException):
    """A function is late. This is no `Exception`, so handlers for the function's errors pass it."""

    def __init__(self, thread: threading.Thread) -> None:
        #: The thread on which the function still runs.
        self.thread = thread


def call_by(deadline: float, function: Callable[[], T]) -> T:
    """Call `function` on a new thread. Raise `TimeIsUp` at the deadline, and let the thread run."""
    result: Future[T] = Future()

    def work() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=work, name="lazyres.check", daemon=True)
    thread.start()
    while thread.is_alive():
        if time.monotonic() > deadline:
            raise TimeIsUp(thread)
        thread.join(0.1)  # briefly, because on Windows Ctrl-C does not end this wait
    return result.result()


# What a child calls to set itself up.


def end_with_parent() -> None:
    """In a `SpawnedGroup`'s program, have the group killed when the parent dies.

    A shell waits for the parent's pipe to close, since a thread would need the GIL. On Windows the
    job object does the same.
    """
    if sys.platform != "win32":
        pipe = int(sys.argv.pop())
        command = ["sh", "-c", "read _; kill -s KILL 0"]
        os.posix_spawn("/bin/sh", command, {}, file_actions=[(os.POSIX_SPAWN_DUP2, pipe, 0)])


def end_with_forking_thread() -> None:
    """In a forked child, have Linux kill this process when the thread that forked it ends."""
    if sys.platform == "linux":
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def alarm_after_forking_thread() -> None:
    """The same, but 16 s later, which leaves the process time to end by itself.

    The signal's handler is C's `alarm`, which takes the signal's number for its seconds. So this
    works in a process whose GIL is never released.
    """
    if sys.platform == "linux":
        c_library = ctypes.CDLL(None)
        c_library.signal(_SIGSTKFLT, c_library.alarm)
        _prctl(_PR_SET_PDEATHSIG, _SIGSTKFLT)


def reset_signals(action: signal.Handlers) -> None:
    """Replace the inherited handlers, which may save a checkpoint or requeue a job."""
    set_handler = unpatched("signal", "signal")
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            set_handler(number, action)
    if sys.platform != "win32":
        set_handler(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit codes are lost


def silence_stdio() -> None:
    """Read nothing from the parent's input, and write nothing to its output."""
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    callers_stdio.extend((sys.stdin, sys.stdout, sys.stderr))
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", errors="replace", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="replace", closefd=False)


def write_stack_when_asked(descriptor: int) -> None:
    """Answer `ForkedGroup.ask_for_stacks`, whose signal all other processes ignore by default."""
    if sys.platform != "win32":
        faulthandler.unregister(signal.SIGURG)  # or `register` would not install its handler again
        faulthandler.register(signal.SIGURG, descriptor)


def continue_on_new_thread(job: Callable[[], object]) -> NoReturn:
    """Run `job` and exit. The thread that forked has the parent's greenlets, and so only sleeps."""
    unpatched("_thread", "start_new_thread")(_run_and_exit, (job,))
    while True:
        unpatched("signal", "pause")()


def _run_and_exit(job: Callable[[], object]) -> NoReturn:
    try:
        job()
        os._exit(0)
    finally:
        os._exit(1)


def _wait_for_running_collection() -> None:
    finished = _count_collections()
    for _ in range(_COLLECTION_POLLS):
        gc.collect(0)  # does nothing while a collection is under way
        if _count_collections() > finished:
            return
        unpatched("time", "sleep")(POLL_SECONDS)


def _count_collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())


def _reap(pid: int) -> int | None:
    """The exit code of a forked child, or of any child for -1. None if it still runs."""
    if sys.platform != "win32":
        ended, status = unpatched("posix", "waitpid")(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
    return None


def _kill(pid: int) -> None:
    """Kill a process, or the group that a negative number names, unless it has ended."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


if sys.platform == "win32":
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.CreateJobObjectW.restype = ctypes.c_void_p
    _kernel32.OpenProcess.restype = ctypes.c_void_p
    _CREATE_SUSPENDED = 4
    _MAY_ASSIGN_AND_RESUME = 0x901
    _KILL_ON_JOB_CLOSE = 0x2000
    # The kinds of information that a job object has.
    _BASIC_ACCOUNTING = 1
    _EXTENDED_LIMITS = 9

    def _start_suspended(
        command: list[str], passed: set[int], stdin: IO[bytes], stderr: IO[bytes]
    ) -> subprocess.Popen[bytes]:
        """Start a program that does nothing yet, so that it starts no process outside its job."""
        private = [handle for handle in passed if not os.get_handle_inheritable(handle)]
        try:
            for handle in private:
                os.set_handle_inheritable(handle, True)
            return subprocess.Popen(
                command,
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [*passed]}),
                # With no window it gets no Ctrl-C.
                creationflags=subprocess.CREATE_NO_WINDOW | _CREATE_SUSPENDED,
            )
        finally:
            for handle in private:
                os.set_handle_inheritable(handle, False)

    class _WindowsJob:
        """A job object, whose processes Windows kills when this process dies."""

        def __init__(self) -> None:
            self._handle = ctypes.c_void_p(_kernel32.CreateJobObjectW(None, None))
            limits = (ctypes.c_uint32 * 36)()
            limits[4] = _KILL_ON_JOB_CLOSE  # the member `LimitFlags`
            size = ctypes.sizeof(limits)
            _kernel32.SetInformationJobObject(self._handle, _EXTENDED_LIMITS, limits, size)

        def add_and_resume(self, pid: int) -> None:
            process = ctypes.c_void_p(_kernel32.OpenProcess(_MAY_ASSIGN_AND_RESUME, False, pid))
            _kernel32.AssignProcessToJobObject(self._handle, process)
            ctypes.WinDLL("ntdll").NtResumeProcess(process)
            _kernel32.CloseHandle(process)

        def close(self) -> None:
            _kernel32.TerminateJobObject(self._handle, 1)
            give_up = time.monotonic() + KILL_SECONDS
            while self._count_processes() and time.monotonic() < give_up:
                time.sleep(POLL_SECONDS)
            _kernel32.CloseHandle(self._handle)

        def _count_processes(self) -> int:
            counts = (ctypes.c_uint32 * 12)()
            size = ctypes.sizeof(counts)
            _kernel32.QueryInformationJobObject(self._handle, _BASIC_ACCOUNTING, counts, size, None)
            return int(counts[10])  # the member `ActiveProcesses`
