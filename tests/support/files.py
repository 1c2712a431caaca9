"""File operations that work on Windows as they do on Linux, even while the file is open."""

from lazyres._os.files import pwrite, remove, replace, stat

__all__ = ["change_time", "pwrite", "remove", "replace"]


def change_time(path):
    """The file's ctime in nanoseconds. On Windows, `os.stat` gives the time of creation there."""
    return stat(path).st_ctime_ns
