"""The shared memory that carries batches from a worker to the training process, again and again.

Fresh memory costs a page fault for every 4 KB, in both processes, which is most of what a large
batch costs the stock loader. So each worker has a `BufferPool`, and *lends* its buffers to the
`Borrower` in the training process. A buffer carries one tensor, one array or one pickle.

A buffer is written only while it is free, which takes two things:

1. The worker has no array over it. Every tensor or view that is made from one keeps it alive.
2. The training process has none either. When its last one has gone, it clears a flag in the buffer.

A fork of the training process inherits the arrays, and nobody learns when it is done with them. So
before a fork every lent buffer is *retired*: the worker forgets it, and the system frees it in the
end. For the same reason a worker that dies harms no batch.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazyres._os.shared_memory import NewSharedMemory, ReceivedSharedMemory
from lazyres._runtime.errors import warn_once

Bytes = NDArray[np.uint8]
#: The worker's process id, and its number for the buffer.
BufferId = tuple[int, int]

# A buffer starts with two flags. Its data is on the next page, which aligns it for any dtype.
_IS_LENT = 0
_IS_RETIRED = 1
_HEADER_BYTES = 4096

# A new buffer has a descriptor until the training process has mapped it. So a batch of many large
# tensors gets only this many new ones, and the pool grows over several batches.
_MOST_NEW_BUFFERS = 8
# A buffer that no batch has needed for this long, as after a burst of large ones, is dropped.
_IDLE_BATCHES = 16
# A loop that keeps many batches gets copies instead: soon if a copy costs less than a new buffer,
# and in any case before it reaches Linux's limit of 65,530 maps.
_CHEAP_COPY_BYTES = 4 << 20
_MOST_BORROWED_IF_CHEAP = 512
_MOST_BORROWED = 16_384


class Loan(NamedTuple):
    """The data in one buffer, on its way to the training process."""

    buffer_id: BufferId
    size: int
    capacity: int
    #: To map the buffer with. It comes with the first loan only.
    ticket: Any


def _data_of(view: memoryview, size: int) -> Bytes:
    """Its views, and any tensor or array over its memory, keep this very array alive."""
    return np.frombuffer(view, np.uint8, size, _HEADER_BYTES)


def address_of(data: Bytes) -> int:
    return data.ctypes.data


# In the worker


class Buffer:
    def __init__(self, number: int, capacity: int) -> None:
        self.id = (os.getpid(), number)
        self.capacity = capacity
        self._memory = NewSharedMemory(_HEADER_BYTES + capacity)
        self.address = address_of(self.read(1))
        self._is_new = True
        self.idle_batches = 0
        # Weak references: to the array that `take` gave out, and to the owner of a reservation.
        self._taken: Callable[[], object] = lambda: None
        self._reserved: Callable[[], object] = lambda: None

    def take(self, size: int) -> Bytes:
        data = self.read(size)
        self._taken = weakref.ref(data)
        self.idle_batches = 0
        return data

    def reserve_for(self, owner: object) -> None:
        """Keep the data as it is for as long as `owner` lives, even if it is no longer taken."""
        self._reserved = weakref.ref(owner)

    def read(self, size: int) -> Bytes:
        return _data_of(self._memory.view, size)

    def is_taken(self) -> bool:
        return self._taken() is not None

    def is_retired(self) -> bool:
        return bool(self._memory.view[_IS_RETIRED])

    def is_free(self) -> bool:
        # In the order in which a batch passes through them, since another thread may be sending it.
        if self.is_taken() or self._reserved() is not None:
            return False
        return not self._memory.view[_IS_LENT] and not self.is_retired()

    def lend(self, size: int) -> Loan:
        ticket = self._memory.hand_over() if self._is_new else None
        self._is_new = False
        self._memory.view[_IS_LENT] = True
        return Loan(self.id, size, self.capacity, ticket)


class BufferPool:
    """One worker's buffers. It makes another whenever none of the right size is free."""

    def __init__(self) -> None:
        self._by_address: dict[int, Buffer] = {}
        self._numbers = itertools.count()
        self._added_for_batch = 0
        self._can_lend = True
        #: The dataset's own threads may collate too.
        self._lock = threading.RLock()

    def take(self, size: int) -> Bytes:
        """Return memory to write to. It is the caller's until all references to it have gone."""
        with self._lock:
            buffer = self._find_free(size) or self._add(size)
            return buffer.take(size)

    def try_take(self, size: int) -> Bytes | None:
        """The same, but None if the pool would have to grow and has enough new buffers for now."""
        with self._lock:
            if self._added_for_batch >= _MOST_NEW_BUFFERS and self._find_free(size) is None:
                return None
            return self.take(size)

    def buffer_of(self, data: Bytes) -> Buffer | None:
        """Return the buffer whose data starts where `data` does."""
        return self._by_address.get(address_of(data))

    def lend(self, buffer: Buffer, size: int) -> Loan | bytearray:
        """Where no descriptor can be passed, the result is a copy of the data."""
        if self._can_lend:
            try:
                return buffer.lend(size)
            except OSError as error:
                self._can_lend = False
                warn_once(
                    "Batches are copied through a pipe, which is slow, because a worker cannot "
                    f"make a socket in its temporary folder ({error}). Set TMPDIR to a short path."
                )
        return bytearray(buffer.read(size).data)

    def drop_unneeded(self) -> list[BufferId]:
        """Call this once a batch. Returns the ids of the buffers that the borrower may forget."""
        dropped = []
        with self._lock:
            self._added_for_batch = 0
            for buffer in list(self._by_address.values()):
                if buffer.is_free():
                    buffer.idle_batches += 1
                if buffer.is_retired() or buffer.idle_batches > _IDLE_BATCHES:
                    del self._by_address[buffer.address]
                    dropped.append(buffer.id)
        return dropped

    def _find_free(self, size: int) -> Buffer | None:
        # Always the oldest, so that those which are not needed stay idle.
        capacity = _capacity_for(size)
        for buffer in self._by_address.values():
            if buffer.capacity == capacity and buffer.is_free():
                return buffer
        return None

    def _add(self, size: int) -> Buffer:
        buffer = Buffer(next(self._numbers), _capacity_for(size))
        self._by_address[buffer.address] = buffer
        self._added_for_batch += 1
        return buffer


def _capacity_for(size: int) -> int:
    """The next power of two, so that batches whose sizes vary fit the same buffers."""
    return 1 << (size - 1).bit_length()


# In the training process


class _BorrowedBuffer:
    def __init__(self, loan: Loan) -> None:
        pid, _ = loan.buffer_id
        death = f"DataLoader worker (pid {pid}) exited unexpectedly"
        try:
            self._memory = ReceivedSharedMemory(loan.ticket, _HEADER_BYTES + loan.capacity)
        except (ConnectionError, EOFError) as error:
            raise RuntimeError(death) from error
        if not self._memory.view[_IS_LENT]:  # Windows makes new memory for a name that has gone
            raise RuntimeError(death)
        self._is_retired = False

    def borrow(self, size: int) -> Bytes:
        data = _data_of(self._memory.view, size)
        _borrowed.add(self)
        finalizer = weakref.finalize(data, self._give_back)
        finalizer.atexit = False  # the user's own exit handlers may still read the batch
        return data

    def _give_back(self) -> None:
        # The collector may call this on any thread and between any two steps, so it takes no lock.
        _borrowed.discard(self)
        if not self._is_retired:
            self._memory.view[_IS_LENT] = False

    def retire(self) -> None:
        if not self._is_retired:
            self._is_retired = True
            self._memory.view[_IS_RETIRED] = True
            self._memory.keep_writes_private()


class Borrower:
    """Has the buffers of one iterator's workers mapped. A batch that is kept outlives it."""

    def __init__(self) -> None:
        self.id = next(_borrower_ids)
        self._buffers: dict[BufferId, _BorrowedBuffer] = {}
        borrowers[self.id] = self

    def receive(self, loans: list[Loan | bytearray], dropped: list[BufferId]) -> list[Bytes]:
        """Return each loan's data. Its buffer goes back once all references to that have gone."""
        received = [self._borrow(loan) for loan in loans]
        for buffer_id in dropped:
            self._buffers.pop(buffer_id, None)
        return received

    def _borrow(self, loan: Loan | bytearray) -> Bytes:
        if isinstance(loan, bytearray):
            return np.frombuffer(loan, np.uint8)
        if loan.ticket is not None:
            self._buffers[loan.buffer_id] = _BorrowedBuffer(loan)
        with _no_fork:
            data = self._buffers[loan.buffer_id].borrow(loan.size)
        most = _MOST_BORROWED_IF_CHEAP if loan.size < _CHEAP_COPY_BYTES else _MOST_BORROWED
        return data if len(_borrowed) <= most else data.copy()

    def forget_buffers(self) -> None:
        self._buffers.clear()


#: By id. A batch names its borrower, since torch's queue unpickles it out of the iterator's sight.
borrowers: weakref.WeakValueDictionary[int, Borrower] = weakref.WeakValueDictionary()
_borrower_ids = itertools.count()
#: The buffers that this process has arrays over.
_borrowed: set[_BorrowedBuffer] = set()
#: Held during a fork, so that no other thread borrows a buffer once the others have been retired.
_no_fork = threading.RLock()


def _before_fork() -> None:
    _no_fork.acquire()
    for buffer in _borrowed.copy():
        buffer.retire()


def _after_fork_in_child() -> None:
    global _no_fork
    _no_fork = threading.RLock()
    # The child's maps of the free buffers would keep their memory alive for as long as it runs.
    for borrower in list(borrowers.values()):
        borrower.forget_buffers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _no_fork.release(),
        after_in_child=_after_fork_in_child,
    )
