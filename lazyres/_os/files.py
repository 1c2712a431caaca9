"""Calls on files that behave on every system as they do on POSIX, and the limits that they meet.

A file that others may remove or replace while it is open must be opened with `open_descriptor`,
which also serves as the `opener` of `open`. On Windows, `pread` and `pwrite` move the descriptor's
position, so do not mix them with plain reads.
"""

import errno
import os
import sys
from collections.abc import Callable
from stat import S_IWGRP, S_IWOTH

_SHORTAGE_ADVICE: dict[int | None, str] = {
    errno.EMFILE: "File descriptors have run out: raise `ulimit -n`",
    errno.ENFILE: "File descriptors have run out: raise the system's limit",
    errno.ENOMEM: "Memory has run out: free some",
    errno.ENOBUFS: "Memory for sockets has run out: free some",
}

#: Only on Linux. On macOS some builds of Python lack it, and it refuses a buffer of 2 GB.
preadv: Callable[..., int] | None = None
if sys.platform == "linux":
    preadv = os.preadv

if sys.platform == "win32":
    from lazyres._os.files_windows import *  # noqa: F403  (the same names as below)
else:
    import fcntl

    pread = os.pread
    pwrite = os.pwrite
    stat = os.stat
    fstat = os.fstat
    remove = os.unlink
    replace = os.replace
    user = os.geteuid

    def open_descriptor(path: str | os.PathLike[str], flags: int = os.O_RDONLY) -> int:
        """Like `os.open`. A file that it creates is private to the user."""
        return os.open(path, flags, 0o600)

    def append(descriptor: int, *parts: bytes | memoryview) -> int:
        """Append the parts in one piece, and return the offset at which they start.

        Each thread needs a descriptor of its own, opened with `O_APPEND`.
        """
        length = sum(map(len, parts))
        if os.writev(descriptor, parts) < length:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return os.lseek(descriptor, 0, os.SEEK_CUR) - length

    def try_lock(descriptor: int, position: int = 0) -> bool:
        """Lock one byte, or return False if another process has. A lock stops no read or write."""
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, position)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(descriptor: int, position: int = 0) -> None:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, position)

    def disk_space(status: os.stat_result) -> int:
        """The bytes that a file takes on its disk, which for a sparse file is below its size."""
        return status.st_blocks * 512

    def only_user_writes(status: os.stat_result) -> bool:
        """Whether the file is this user's, and no other user may write to it."""
        return status.st_uid == user() and not status.st_mode & (S_IWGRP | S_IWOTH)

    def descriptor_limit() -> int:
        """How many files and sockets this process may have open."""
        return os.sysconf("SC_OPEN_MAX")


def shortage(error: BaseException | None) -> str | None:
    """If `error` means that this machine has run out of something, say what, and what to do."""
    is_from_torch_allocator = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    if is_from_torch_allocator or isinstance(error, MemoryError):
        return _SHORTAGE_ADVICE[errno.ENOMEM]
    if isinstance(error, OSError):
        return _SHORTAGE_ADVICE.get(error.errno)
    return None
