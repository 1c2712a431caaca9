"""A program and all that it starts. They end together: at `close`, or when this process dies.

Bare child processes, for work that multiprocessing cannot start or must not disturb.

gevent's versions of these calls need its event loop, and would run the parent's greenlets in the
child. So the originals are used throughout.

Whether a process is running, and is the one that had its id before.

What the system tells of processes, and lets them set.
"""

import contextlib
import ctypes
import gc
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from lazyres._os.gevent import unpatched
from lazyres._os.memory import collector_paused

if sys.platform != "win32":
    import resource


def stat_fields(folder: Path) -> list[bytes]:
    """The `stat` file of a process or thread in /proc, from the state on. The parent comes next."""
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()


def times_blocked() -> int:
    """How often this process has given up a core of its own accord. Windows does not tell."""
    if sys.platform != "win32":
        return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    return 0


def wake_without_preempting() -> None:
    """Let this thread, when woken, wait for a free core, where the system can do that.

    A thread that preempts its waker finds the GIL taken, and only goes back to sleep.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


if sys.platform == "win32":
    _kernel32 = ctypes.WinDLL("kernel32")
    _kernel32.OpenProcess.restype = ctypes.c_void_p
    _QUERY_AND_WAIT = 0x101000

    def start_time(pid: int) -> str | None:
        # `os.kill(pid, 0)` is no probe here: it sends Ctrl+C.
        if not (
            handle := ctypes.c_void_p(_kernel32.OpenProcess(_QUERY_AND_WAIT, False, pid % 2**31))
        ):
            return None
        times = [ctypes.c_uint64() for _ in range(4)]
        _kernel32.GetProcessTimes(handle, *map(ctypes.byref, times))
        is_running = _kernel32.WaitForSingleObject(handle, 0)
        _kernel32.CloseHandle(handle)
        return str(times[0].value) if is_running else None

else:

    def start_time(pid: int) -> str | None:
        """None if the process has ended. "0" where the system does not tell the time."""
        try:
            if not os.path.exists("/proc/self/stat"):
                os.kill(pid, 0)
                return "0"
            fields = stat_fields(Path("/proc", str(pid)))
        except (FileNotFoundError, ProcessLookupError, PermissionError, OverflowError):
            return None
        return None if fields[0] == b"Z" else fields[19].decode()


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


_KILL_SECONDS = 3.0  # a process that waits for a dead network drive may never go

if sys.platform == "win32":
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = ctypes.c_void_p
    _ACCOUNTING, _LIMITS, _KILL_ON_CLOSE, _MAY_ASSIGN = 1, 9, 0x2000, 0x101
    _SUSPENDED, _MAY_RESUME = 4, 0x800

    class ProcessGroup:
        """A job object. The program gets the handles in `passed` under the same numbers."""

        def __init__(self, command: list[str], passed: set[int], **options: Any) -> None:
            private = [handle for handle in passed if not os.get_handle_inheritable(handle)]
            try:
                for handle in private:
                    os.set_handle_inheritable(handle, True)
                self.leader = subprocess.Popen(
                    command,
                    startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [*passed]}),
                    # With no window it gets no Ctrl-C. It must start nothing outside the job.
                    creationflags=subprocess.CREATE_NO_WINDOW | _SUSPENDED,
                    **options,
                )
            finally:
                for handle in private:
                    os.set_handle_inheritable(handle, False)
            self._job = ctypes.c_void_p(_kernel.CreateJobObjectW(None, None))
            limits = (ctypes.c_uint32 * 36)(0, 0, 0, 0, _KILL_ON_CLOSE)  # up to `LimitFlags`
            _kernel.SetInformationJobObject(self._job, _LIMITS, limits, ctypes.sizeof(limits))
            access = _MAY_ASSIGN | _MAY_RESUME
            process = ctypes.c_void_p(_kernel.OpenProcess(access, False, self.leader.pid))
            _kernel.AssignProcessToJobObject(self._job, process)
            ctypes.WinDLL("ntdll").NtResumeProcess(process)
            _kernel.CloseHandle(process)

        def close(self) -> None:
            _kernel.TerminateJobObject(self._job, 1)
            give_up = time.monotonic() + _KILL_SECONDS
            _reap(self.leader)
            while self._running() and time.monotonic() < give_up:
                time.sleep(0.01)
            _kernel.CloseHandle(self._job)

        def _running(self) -> int:
            counts = (ctypes.c_uint32 * 12)()
            _kernel.QueryInformationJobObject(self._job, _ACCOUNTING, counts, 48, None)
            return int(counts[10])  # `ActiveProcesses`

    def end_with_parent() -> None:
        """The job sees to that."""

else:

    class ProcessGroup:
        """The program gets the descriptors in `passed`, and must call `end_with_parent`."""

        def __init__(self, command: list[str], passed: set[int], **options: Any) -> None:
            far, near = os.pipe()
            self._pipe = open(near, "wb")  # noqa: SIM115
            with open(far, "rb"):
                self.leader = subprocess.Popen(
                    [*command, str(far)], pass_fds=[far, *passed], start_new_session=True, **options
                )

        def close(self) -> None:
            with self._pipe, contextlib.suppress(OSError):
                os.killpg(self.leader.pid, signal.SIGKILL)
            _reap(self.leader)

    def end_with_parent() -> None:
        """Have a shell wait for the end of the parent's pipe. A thread would need the GIL."""
        command = ["sh", "-c", "read _; kill -s KILL 0"]
        pipe = int(sys.argv.pop())
        os.posix_spawn("/bin/sh", command, {}, file_actions=[(os.POSIX_SPAWN_DUP2, pipe, 0)])


def _reap(process: "subprocess.Popen[Any]") -> None:
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_KILL_SECONDS)
