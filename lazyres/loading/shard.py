"""`shard`: each worker of each rank reads its own share of a stream."""

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from lazyres.core.worker import worker_info
from lazyres.loading.shard_agreement import Agreement, first_agreement
from lazyres.system.private.multiprocessing import is_pickling_for_worker

T = TypeVar("T")

#: Each wraps a whole stream before it is split by position. `check` adds one, to compare workers'
#: orders. None sees a list, which is split by content.
observers: list[Callable[[Iterable[Any]], Iterable[Any]]] = []

# Workers compare this many items. Two shuffles nearly always differ within the first few.
_COMPARED_ITEMS = 32


def shard(
    iterable: Iterable[T],
    *,
    rank: int | None = None,
    world_size: int | None = None,
    even: bool = True,
) -> Iterator[T]:
    """Yield this worker's share of `iterable`.

        def __iter__(self):
            for key in lazyres.shard(self.keys):
                yield self.store[key]

    A list, or another container in memory, is divided by content, so each worker may shuffle it
    first. Any other iterable is divided by position, and must have one order in all workers.

    A distributed run must give `rank` and `world_size`: 0 and 1 under Accelerate, which splits
    streams itself. `even` repeats the first items until all ranks have equally many, because
    uneven shares hang DDP.
    """
    if rank is None and world_size is None and not _is_distributed():
        rank, world_size = 0, 1
    if rank is None or world_size is None:
        raise ValueError(
            "shard() needs both rank= and world_size= in a distributed run, or every rank would "
            "read the same samples. Store dist.get_rank() and dist.get_world_size() in __init__ "
            "and pass them. Under Accelerate, which splits streams itself, pass 0 and 1."
        )
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, not {rank} of {world_size}.")
    return _share(iterable, rank, world_size, even, first_agreement())


def _share(
    iterable: Iterable[T], rank: int, world_size: int, even: bool, agreement: Agreement | None
) -> Iterator[T]:
    # It imports NumPy, which `adopt` and `LazyMixin` must not load.
    from lazyres.loading import shard_order

    def divide(whole: Iterable[Any]) -> Iterator[Any]:
        if even and world_size > 1:
            of_rank = _padded_share(whole, rank, world_size)
        else:
            of_rank = itertools.islice(whole, rank, None, world_size)
        return itertools.islice(of_rank, worker_id, None, workers)

    worker = worker_info()
    worker_id = 0 if worker is None else worker.id
    workers = 1 if worker is None else worker.num_workers
    items = shard_order.in_memory(iterable) if world_size * workers > 1 else None
    if items is not None:
        for position in sorted(divide(_common_order(items, agreement))):
            yield items[position]
        return
    for observe in observers:
        iterable = observe(iterable)
    if agreement and not observers:  # an observer compares the orders itself
        stream = iter(iterable)
        iterable = itertools.chain(_compared_start(stream, agreement), stream)
    yield from divide(iterable)


def _padded_share(whole: Iterable[T], rank: int, world_size: int) -> Iterator[T]:
    """One item of each round of `world_size`. A last, short round goes on with the first items."""
    stream = iter(whole)
    first = current = list(itertools.islice(stream, world_size))
    while len(current) == world_size:
        yield current[rank]
        current = list(itertools.islice(stream, world_size))
    if rank < len(current):
        yield current[rank]
    elif current:
        yield first[(rank - len(current)) % len(first)]


def _common_order(items: Sequence[Any], agreement: Agreement | None) -> Sequence[int]:
    """The items' positions, in an order of their content that all workers and ranks have."""
    from lazyres.loading import shard_order

    if len(items) == 0:
        return []
    keys = shard_order.sort_keys(items)
    positions = shard_order.sorted_positions(keys)
    if agreement:
        spread = positions[:: len(positions) // _COMPARED_ITEMS + 1]
        agreement.require(0, [len(keys), *(keys[position] for position in spread)])
    return positions


def _compared_start(stream: Iterator[T], agreement: Agreement) -> Iterator[T]:
    from lazyres.loading import shard_order

    for position, item in enumerate(itertools.islice(stream, _COMPARED_ITEMS)):
        agreement.require(position, shard_order.names_in(item))
        yield item


class _Distributed:
    """Unpickling this tells a spawned worker that its parent is one of several ranks."""

    in_parent = False

    def __reduce__(self) -> tuple[Any, ...]:
        return setattr, (_Distributed, "in_parent", True)


def distributed_marker() -> dict[str, object]:
    """What to add to a dataset's state, if that is on its way to a worker of a distributed run."""
    if is_pickling_for_worker() and _is_distributed():
        return {"_lazyres_distributed": _Distributed()}
    return {}


def _is_distributed() -> bool:
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return bool(dist.get_world_size() > 1)
    # A spawned worker has no process group, but has the launcher's environment or the marker.
    return _Distributed.in_parent or os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1")
