"""h5py's private names. h5py itself is never imported."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any


def holds_global_lock() -> bool:
    """Whether this thread holds the lock that h5py takes around every call into HDF5."""
    lock = getattr(sys.modules.get("h5py._objects"), "phil", None)
    return lock is not None and bool(getattr(lock, "_is_owned", bool)())


@contextlib.contextmanager
def without_global_lock() -> Iterator[None]:
    """Let go of that lock during the block, however often this thread has taken it."""
    with contextlib.ExitStack() as stack:
        while holds_global_lock():
            (lock := sys.modules["h5py._objects"].phil).release()
            stack.callback(lock.acquire)
        yield


@functools.cache
def guard_lock_at_fork() -> None:
    """Let no child inherit the lock from a thread that it lacks. Later h5py does this too."""
    lock = sys.modules["h5py._objects"].phil
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


def attributes_owner(attributes: Any) -> Any:
    """The low-level identifier of the object whose `.attrs` these are."""
    return attributes._id
