"""Files that reopen on demand, so that thousands of arrays fit in a few descriptors.

`pool` does the same with leases, but a lease costs more than reading a small row. Here eviction
only drops a reference, and a file closes when the last read that uses it has returned.
"""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from lazyres.core.inherited import release_inherited_handles
from lazyres.core.worker import ManagedValue, current_process

T = TypeVar("T")
Opener = Callable[[], contextlib.AbstractContextManager[T]]

# A forked worker also inherits as many from its parent, and the limit may be as low as 256.
MAX_OPEN = 48


class OpenFile(Generic[T]):
    """`value` stays open while this object lives, so keep it in a variable during a read."""

    def __init__(self, opener: Opener[T]) -> None:
        release_inherited_handles()
        stack = contextlib.ExitStack()
        self.value = stack.enter_context(opener())
        self.process = current_process()
        self.process.end_at_exit()
        managed = ManagedValue(self.value, stack.close, self.process)
        weakref.finalize(self, managed.release).atexit = False


class ReopenableFile(Generic[T]):
    """Stays open until the files that were opened after it hold `MAX_OPEN` descriptors.

    One that holds no descriptor, as a remote file does not, is never closed to make room.
    """

    def __init__(self, opener: Opener[T], descriptors: int = 1) -> None:
        self._opener, self._descriptors = opener, descriptors
        self._open: OpenFile[T] | None = None

    def get(self) -> OpenFile[T]:
        opened = self._open
        if opened is None or opened.process is not current_process():
            # Racing threads may each open one. All but the last close after their read.
            opened = self._open = OpenFile(self._opener)
            if self._descriptors:
                self.set_open_count(self._descriptors)
        return opened

    def set_open_count(self, descriptors: int) -> None:
        """Record how many descriptors it holds now, and close the oldest files to make room."""
        process, evicted = current_process(), []
        with process.lock:
            counts = process.shared.setdefault(ReopenableFile, OrderedDict())
            counts.pop(weakref.ref(self), None)
            counts[weakref.ref(self)] = descriptors
            while sum(counts.values()) > MAX_OPEN:
                evicted.append(counts.popitem(last=False)[0]())
        for file in filter(None, evicted):  # outside the lock: closing takes h5py's
            file.close()

    def close(self) -> None:
        with (process := current_process()).lock:
            process.shared.get(ReopenableFile, {}).pop(weakref.ref(self), None)
        self._open = None
