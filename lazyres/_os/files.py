"""Errors that mean that this machine has run out of something, and not that a peer has failed.

Calls on files, as POSIX has them. `files_windows` has the same names for Windows.

A file that others may remove or replace while it is open must be opened with `open_descriptor`,
which also serves as the `opener` of `open`. On Windows, `pread` and `pwrite` move the descriptor's
position, so do not mix them with plain reads.
"""

import errno
import os
import stat as modes
import sys
from collections.abc import Callable

#: On macOS some builds of Python lack it, and it refuses a buffer of 2 GB.
preadv: Callable[..., int] | None = None
if sys.platform == "linux":
    preadv = os.preadv

if sys.platform == "win32":
    from lazyres._os.files_windows import *  # noqa: F403
else:
    import fcntl

    pread, pwrite = os.pread, os.pwrite
    stat, fstat, remove, replace, user = os.stat, os.fstat, os.unlink, os.replace, os.geteuid

    def open_descriptor(path: str | os.PathLike[str], flags: int = os.O_RDONLY) -> int:
        """A new file is private."""
        return os.open(path, flags, 0o600)

    def append(descriptor: int, *parts: bytes | memoryview) -> int:
        """Write in one piece, and give the offset. A thread needs its own `O_APPEND` file."""
        if os.writev(descriptor, parts) < (length := sum(map(len, parts))):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return os.lseek(descriptor, 0, os.SEEK_CUR) - length

    def try_lock(descriptor: int, position: int = 0) -> bool:
        """False if another process has locked this byte. Reads and writes go on regardless."""
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, position)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(descriptor: int, position: int = 0) -> None:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, position)

    def disk_space(status: os.stat_result) -> int:
        return status.st_blocks * 512

    def only_user_writes(status: os.stat_result) -> bool:
        return status.st_uid == user() and not status.st_mode & (modes.S_IWGRP | modes.S_IWOTH)


_ADVICE = {
    errno.EMFILE: "File descriptors have run out: raise `ulimit -n`",
    errno.ENFILE: "File descriptors have run out: raise the system's limit",
    errno.ENOMEM: "Memory has run out: free some",
    errno.ENOBUFS: "Memory for sockets has run out: free some",
}


def shortage(error: BaseException | None) -> str | None:
    """What has run out and what to do about it, if that is what `error` means."""
    # torch's allocator raises a plain RuntimeError.
    from_torch = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    if from_torch or isinstance(error, MemoryError):
        return _ADVICE[errno.ENOMEM]
    return _ADVICE.get(error.errno or 0) if isinstance(error, OSError) else None


def descriptor_limit() -> int:
    """How many files and sockets this process may have open."""
    if sys.platform == "win32":
        return 8192  # the C runtime's, for files. Sockets have none.
    return os.sysconf("SC_OPEN_MAX")
