"""How a batch of `lazyres.DataLoader` gets from its worker process to the training loop.

The worker pickles the batch right where it has made it, so one that cannot be pickled is an error.
In the stock loader the queue's own thread does that, and after a failure there the training loop
waits for ever.

Each large tensor or array travels in a buffer of the worker's pool, and the loop gets it there.
`default_collate` stacks straight into such a buffer, and other data is copied into one. All the
rest is in the pickle, which takes a buffer too unless it is short. So only a short message passes
through torch's queue.
"""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lazyres._loader.batch_pickler import (
    LARGE_BYTES,
    BatchPickler,
    Chunks,
    new_storage,
    storage_over,
)
from lazyres._loader.buffers import Buffer, BufferId, BufferPool, Bytes, Loan, borrowers
from lazyres._loader.report import Collate, end_handover
from lazyres._objects.pickling import Reduced
from lazyres._os.memory import keep_freed_memory
from lazyres._os.private.torch import replace_shared_allocator
from lazyres._runtime.errors import add_note
from lazyres._runtime.scopes import process_local

# A pipe holds 64 KB. A longer message would pass in turns, with a wait for the GIL at each.
_LONGEST_MESSAGE_BYTES = 32 << 10

_pool = process_local(BufferPool)


def init_sending(init_worker: Callable[[int], None], number: int) -> None:
    """A `worker_init_fn` that has batches collated into the pool, and then calls `init_worker`."""
    replace_shared_allocator(new_batch_storage)
    keep_freed_memory()  # for the samples, and for what a `collate_fn` makes of them
    init_worker(number)


def new_batch_storage(size: int) -> torch.UntypedStorage:
    """Return a storage that can go to the training loop without a copy, if that is worth it."""
    data = _pool().try_take(size) if size >= LARGE_BYTES else None
    if data is None:
        return new_storage(size)
    return storage_over(data)


def collate_and_send(collate: Collate, borrower_id: int, samples: Any) -> Reduced:
    """Return an object that arrives in the training process as `collate(samples)`."""
    batch = collate(samples)
    parcel = _Parcel(_pool())
    try:
        parcel.pack(batch)
    except Exception as error:
        add_note(error, "A batch must be picklable to leave its worker. Return plain data.")
        raise
    del batch  # or the worker would seem to be keeping it
    message = parcel.send()
    end_handover()
    return Reduced(_receive, lambda: (borrower_id, *message))


class _Parcel:
    """One batch on its way out."""

    def __init__(self, pool: BufferPool) -> None:
        self._pool = pool
        #: The buffers in the pickle's order, and how many bytes of each are used.
        self._sizes: dict[Buffer, int] = {}
        self._short_pickle: bytes | None = None

    def pack(self, batch: object) -> None:
        chunks = Chunks()
        BatchPickler(chunks, self._stays_in_band).dump(batch)
        size = sum(chunk.nbytes for chunk in chunks)
        if size <= _LONGEST_MESSAGE_BYTES:
            self._short_pickle = b"".join(chunks)
            return
        data = self._pool.take(size)
        np.concatenate([np.frombuffer(chunk, np.uint8) for chunk in chunks], out=data)
        self._add(data)

    def _stays_in_band(self, offered: pickle.PickleBuffer) -> bool:
        data = np.frombuffer(offered.raw(), np.uint8)
        if data.size < LARGE_BYTES:
            return True
        buffer = self._pool.buffer_of(data)
        if buffer is None or buffer in self._sizes:
            copy = self._pool.try_take(data.size)
            if copy is None:
                return True
            copy[:] = data
            data = copy
        self._add(data)
        return False

    def _add(self, data: Bytes) -> None:
        self._sizes[self._reserve(data)] = data.size

    def _reserve(self, data: Bytes) -> Buffer:
        buffer = self._pool.buffer_of(data)
        assert buffer is not None
        buffer.reserve_for(self)
        return buffer

    def send(self) -> tuple[bytes | None, list[Loan | bytearray], list[BufferId]]:
        loans = [self._lend(buffer, size) for buffer, size in self._sizes.items()]
        return self._short_pickle, loans, self._pool.drop_unneeded()

    def _lend(self, buffer: Buffer, size: int) -> Loan | bytearray:
        if buffer.is_taken():
            # The dataset or `collate_fn` has kept this tensor. It may write to it or send it again.
            copy = self._pool.take(size)
            copy[:] = buffer.read(size)
            buffer = self._reserve(copy)
        return self._pool.lend(buffer, size)


def _receive(
    borrower_id: int,
    short_pickle: bytes | None,
    loans: list[Loan | bytearray],
    dropped: list[BufferId],
) -> Any:
    pieces = borrowers[borrower_id].receive(loans, dropped)
    pickled = pieces.pop().data if short_pickle is None else short_pickle
    return pickle.loads(pickled, buffers=pieces)
