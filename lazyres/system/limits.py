"""Errors that mean that this machine has run out of something, and not that a peer has failed."""

import errno
import os
import sys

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
