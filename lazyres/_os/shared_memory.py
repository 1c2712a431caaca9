"""Memory that one process makes and another maps, and that ends with the last process to map it.

It has no name in any folder, so nothing is left after `kill -9`, and on Linux it takes no room in
/dev/shm. Once both have mapped it, neither holds a descriptor for it.
"""

import ctypes
import mmap
import sys
import tempfile
import uuid
import weakref
from multiprocessing import reduction
from typing import IO, Any

from lazyres._os.memory import map_file, memory_file, move_map


def nameless_file(label: str) -> IO[bytes]:
    """Open a new file that is in memory, where the system has those. /proc shows the label."""
    if sys.platform == "linux":
        return open(memory_file(label), "r+b")
    return tempfile.TemporaryFile()


if sys.platform == "win32":

    class NewSharedMemory:
        def __init__(self, size: int) -> None:
            self._name = f"lazyres-{uuid.uuid4().hex}"
            self.view = memoryview(mmap.mmap(-1, size, self._name))

        def hand_over(self) -> Any:
            return self._name

    class ReceivedSharedMemory:
        def __init__(self, ticket: Any, size: int) -> None:
            self.view = memoryview(mmap.mmap(-1, size, ticket))

        def keep_writes_private(self) -> None:
            """There is no fork to keep them from."""

else:

    class NewSharedMemory:
        """`view` is full of zeros, and a page takes memory only once it is used."""

        def __init__(self, size: int) -> None:
            self._file = nameless_file("lazyres.batch")
            self._close = weakref.finalize(self, self._file.close)
            self._file.truncate(size)
            self.view = memoryview(map_file(self._file.fileno(), size, mmap.MAP_SHARED)).cast("B")

        def hand_over(self) -> Any:
            """Return a picklable ticket for one other process. This one must live to serve it."""
            ticket = reduction.DupFd(self._file.fileno())
            self._close()
            return ticket

    class ReceivedSharedMemory:
        def __init__(self, ticket: Any, size: int) -> None:
            self._private: ctypes.Array[ctypes.c_char] | None = None
            with open(ticket.detach(), "r+b", buffering=0) as file:
                self._shared = map_file(file.fileno(), size, mmap.MAP_SHARED)
                if sys.platform == "linux":
                    # Made now, since it needs the descriptor. Unused, it takes only addresses.
                    self._private = map_file(file.fileno(), size, mmap.MAP_PRIVATE)
            self.view = memoryview(self._shared).cast("B")

        def keep_writes_private(self) -> None:
            """From now on, a write to `view` is seen by no other process, nor by a later fork.

            Nothing is copied, and other threads may be using the memory. It works on Linux only.
            """
            if self._private is not None:
                move_map(self._private, onto=self._shared)
                self._private = None
