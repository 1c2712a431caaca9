"""`shard`: each worker of each rank reads its own share of a stream.

Noticing that a loader's workers give `shard` different items, whose shares would overlap.

The stock loader has no channel between its workers, so they append to one small temporary file.
"""

import contextlib
import dis
import hashlib
import hmac
import itertools
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from lazyres._os.private.multiprocessing import call_at_exit, is_pickling_for_worker
from lazyres._runtime.scopes import worker_info

_DIFFERENT = (
    "The workers give shard() different items, or a stream in different orders, so samples would "
    "be lost and repeated. Pass a list of the same keys in every worker, which each may shuffle: "
    "shard(keys), and not a generator over them. Read, draw and augment after shard()."
)

_compared_in_pid = 0


class Agreement:
    """What the workers of one loader have seen at each position."""

    def __init__(self, path: Path) -> None:
        self._path = path
        call_at_exit(self._remove)

    def require(self, position: int, seen: object) -> None:
        """Raise if another worker has seen something else here. Of two, the later one does."""
        start = f"{position:08} "
        line = start + hashlib.sha256(ascii(seen).encode()).hexdigest()
        try:
            with self._path.open("a") as file:
                print(line, file=file)
            lines = self._path.read_text().splitlines()
        except OSError:  # the disk is full, or a worker that has ended has removed the file
            return
        for other in lines:
            # A shorter line is still being written.
            if other.startswith(start) and len(other) == len(line) and other != line:
                raise ValueError(_DIFFERENT)

    def _remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def first_agreement() -> Agreement | None:
    """Only for a worker's first `shard`. After an epoch that is cut short, calls do not pair up."""
    global _compared_in_pid
    worker = worker_info()
    parent = multiprocessing.parent_process()
    if worker is None or worker.num_workers == 1 or parent is None:
        return None
    if _compared_in_pid == os.getpid():
        return None
    _compared_in_pid = os.getpid()
    # Workers may rightly start with different streams, as when each picks its next source or file.
    if _is_called_in_loop():
        return None
    # A loader's workers have consecutive seeds, and consecutive numbers in their default names.
    process = multiprocessing.current_process()
    number = process.name.replace(":", "-").rpartition("-")[2]
    if not number.isdigit():
        return None
    loader = f"{parent.pid} {int(number) - worker.id} {worker.seed - worker.id}"
    # Only this program's processes have the key, so no other can know the file's name.
    name = hmac.new(process.authkey, loader.encode(), "sha256").hexdigest()[:32]
    try:
        return Agreement(Path(tempfile.gettempdir(), f"lazyres-shard-{name}"))
    except OSError:  # no folder can be written to
        return None


def _is_called_in_loop() -> bool:
    """Whether a function of the worker's dataset has got here from within a loop's body."""
    for frame, _ in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "multiprocessing":  # beyond it, a forked worker has the training loop
            break
        if package in ("lazyres", "torch"):
            continue
        for step in dis.get_instructions(frame.f_code):
            is_jump = step.opcode in dis.hasjrel or step.opcode in dis.hasjabs
            if is_jump and step.argval < frame.f_lasti < step.offset:
                return True
    return False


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
    from lazyres._loader import shard_order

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
    from lazyres._loader import shard_order

    if len(items) == 0:
        return []
    keys = shard_order.sort_keys(items)
    positions = shard_order.sorted_positions(keys)
    if agreement:
        spread = positions[:: len(positions) // _COMPARED_ITEMS + 1]
        agreement.require(0, [len(keys), *(keys[position] for position in spread)])
    return positions


def _compared_start(stream: Iterator[T], agreement: Agreement) -> Iterator[T]:
    from lazyres._loader import shard_order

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
