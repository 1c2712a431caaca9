"""Refusing a file that a writer has locked: the rows that it has yet to write read as zeros."""

import errno
import os
import sys

from lazyres.storage.file import File


def locked(path: str) -> BlockingIOError:
    return BlockingIOError(
        errno.EAGAIN,
        f"{path} is locked by a program that has it open for writing, so rows may be missing. "
        "Wait until that program has closed the file.",
    )


def require_unlocked(file: File) -> None:
    """Test the lock as HDF5 does, which it cannot where lazyres reads the bytes for it."""
    # On Windows the writer's lock makes each read fail anyway.
    if sys.platform == "win32" or not os.path.isabs(file.identity):
        return
    if os.environ.get("HDF5_USE_FILE_LOCKING") in ("FALSE", "0"):
        return
    import fcntl

    try:
        with open(file.identity, "rb", buffering=0) as probe:
            fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        raise locked(file.name) from None
    except OSError:  # the file system has no locks, or the file is open and has lost its name
        pass
