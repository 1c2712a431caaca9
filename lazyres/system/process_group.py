"""A program and all that it starts. They end together: at `close`, or when this process dies."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from typing import Any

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
