"""Handles that reopen on demand, so that thousands of arrays fit in a few descriptors.

`pool` does the same with leases, but a lease costs more than reading a small row. Here eviction
only drops a reference, and a handle closes when the last read that uses it has returned.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from lazyres.core.inherited import release_inherited_handles
from lazyres.core.turns import keeping_turn
from lazyres.core.worker import Held, current_process

T = TypeVar("T")

# A forked worker also inherits as many from its parent, and the limit may be as low as 256.
MAX_OPEN = 48


class Handle(Generic[T]):
    """An open value. Keep the handle, not only the value, for as long as the value is in use."""

    def __init__(self, opener: Callable[[], contextlib.AbstractContextManager[T]]) -> None:
        release_inherited_handles()
        stack = contextlib.ExitStack()
        self.value = stack.enter_context(opener())
        self.process = current_process()
        self.process.end_at_exit()
        weakref.finalize(self, Held(self.value, stack.close, self.process).release).atexit = False


class Slot(Generic[T]):
    """Holds a handle until newer ones push it out. One that weighs nothing stays."""

    def __init__(
        self, opener: Callable[[], contextlib.AbstractContextManager[T]], weight: int = 1
    ) -> None:
        self._opener, self._weight = opener, weight
        self._handle: Handle[T] | None = None

    def get(self) -> Handle[T]:
        handle = self._handle
        if handle is None or handle.process is not current_process():
            # Which sample reopens depends on the concurrency, so it must not count as a wait.
            # Racing threads may each open one; all but the last close after their read.
            with keeping_turn():
                handle = self._handle = Handle(self._opener)
            if self._weight:
                self.weigh(self._weight)
        return handle

    def weigh(self, weight: int) -> None:
        """Count the handle as `weight` open files, and evict the oldest to make room."""
        process, evicted = current_process(), []
        with process.lock:
            weights = process.state.setdefault(Slot, OrderedDict())
            weights.pop(weakref.ref(self), None)
            weights[weakref.ref(self)] = weight
            while sum(weights.values()) > MAX_OPEN:
                evicted.append(weights.popitem(last=False)[0]())
        for slot in filter(None, evicted):  # outside the lock: closing takes h5py's
            slot.close()

    def close(self) -> None:
        self._handle = None
