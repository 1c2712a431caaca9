"""`shard`: each worker of each rank reads its own share of a stream."""

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from lazyres.core.worker import worker_info
from lazyres.system.private.multiprocessing import is_pickling_for_worker

T = TypeVar("T")

#: Each wraps the whole stream before it is split. `check` adds one, to compare workers' orders.
observers: list[Callable[[Iterable[Any]], Iterable[Any]]] = []


def shard(
    iterable: Iterable[T],
    *,
    rank: int | None = None,
    world_size: int | None = None,
    even: bool = True,
) -> Iterator[T]:
    """Yield this worker's share of `iterable`, whose order must be the same in every worker.

        def __iter__(self):
            for key in lazyres.shard(self.keys):
                yield self.store[key]

    A distributed run must give `rank` and `world_size`: 0 and 1 under Accelerate, which splits
    streams itself. `even` drops the remainder across ranks, because uneven shares hang DDP.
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
    if type(iterable) in (set, frozenset):
        raise TypeError("A set's order differs between processes. Pass sorted(...) to shard().")
    for observe in observers:
        iterable = observe(iterable)
    return _share(iterable, rank, world_size, even)


def _share(iterable: Iterable[T], rank: int, world_size: int, even: bool) -> Iterator[T]:
    if even:  # only whole rounds, of one item for each rank
        rounds = zip(*[iter(iterable)] * world_size, strict=False)
        mine: Iterator[T] = (items[rank] for items in rounds)
    else:
        mine = itertools.islice(iterable, rank, None, world_size)
    info = worker_info()
    yield from mine if info is None else itertools.islice(mine, info.id, None, info.num_workers)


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
