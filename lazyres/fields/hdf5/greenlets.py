"""Waiting for the network from inside HDF5, which calls `FileObject` under h5py's global lock.

That lock keeps other threads out, but not the other greenlets of this thread. They may enter HDF5
while one waits, and unless such calls nest like function calls the process crashes.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from lazyres.core.worker import current_process
from lazyres.system import gevent
from lazyres.system.collector import collector_paused

#: Shared, since making one would show in the cost of each call.
NOTHING = contextlib.nullcontext()


def exclusive() -> contextlib.AbstractContextManager[object]:
    """A lock to take before calling h5py on a remote file. Greenlets respect this one."""
    if not gevent.is_patched("threading"):
        return NOTHING
    # Made at first use, so that gevent's patching applies.
    lock: threading.RLock = current_process().shared.setdefault(exclusive, threading.RLock())
    return lock


@contextlib.contextmanager
def waiting_inside_hdf5() -> Iterator[None]:
    """Around a read in place. The callers of low-level identifiers take no lock of ours."""
    waits: list[object] = current_process().shared.setdefault(waiting_inside_hdf5, [])
    waits.append(me := object())
    # fsspec reads on a thread of its own. A collection there may free an h5py object, which needs
    # the lock that this thread holds while it waits for that one.
    with collector_paused():
        try:
            yield
        finally:
            try:
                while waits[-1] is not me:  # a greenlet that entered later must leave first
                    time.sleep(0.001)
            finally:
                waits.remove(me)
