"""`shard`: each worker of each rank reads its own share of a stream.

A stream is divided by position, and the workers compare its first items. A list is divided by an
order of its content, at which every process arrives however it has shuffled the list.

`LazyMixin` imports this module, so it must not import NumPy or torch.
"""

import collections
import contextlib
import dataclasses
import hashlib
import hmac
import itertools
import multiprocessing
import os
import sys
import tempfile
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from lazyres._objects.bytecode import loops
from lazyres._objects.code import cached_per_class, is_subclass, package_of
from lazyres._os.private.multiprocessing import call_at_exit, is_pickling_for_worker
from lazyres._runtime.scopes import process_local, worker_info

T = TypeVar("T")
StreamObserver = Callable[[Iterable[Any]], Iterable[Any]]
#: A text or an integer that tells an item from the others, such as a path or an id.
_Name = str | int

# Workers compare this many items. Two shuffles nearly always differ within the first few.
_COMPARED_ITEMS = 32
# A longer tuple or list is data, such as tokens, and its further parts do not name it.
_MOST_NAMING_PARTS = 8

_IN_MEMORY: tuple[type[Any], ...] = (
    *(list, tuple, dict, set, frozenset, collections.deque, collections.UserList),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
# `ascii` shows the whole value of these, and alike in every process.
_PRINTABLE = {str, int, float, complex, bool, type(None)}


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
        rank = 0
        world_size = 1
    if rank is None or world_size is None:
        raise ValueError(
            "shard() needs both rank= and world_size= in a distributed run, or every rank would "
            "read the same samples. Store dist.get_rank() and dist.get_world_size() in __init__ "
            "and pass them. Under Accelerate, which splits streams itself, pass 0 and 1."
        )
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, not {rank} of {world_size}.")
    return _share(iterable, rank, world_size, even, _first_comparison())


def _share(
    iterable: Iterable[T], rank: int, world_size: int, even: bool, comparison: "_Comparison | None"
) -> Iterator[T]:
    worker = worker_info()
    worker_id = 0 if worker is None else worker.id
    workers = 1 if worker is None else worker.num_workers

    def divide(whole: Iterable[Any]) -> Iterator[Any]:
        if even and world_size > 1:
            of_rank = _padded_share(whole, rank, world_size)
        else:
            of_rank = itertools.islice(whole, rank, None, world_size)
        return itertools.islice(of_rank, worker_id, None, workers)

    items = _in_memory(iterable) if world_size * workers > 1 else None
    if items is not None:
        for position in sorted(divide(_positions_by_content(items, comparison))):
            yield items[position]
        return
    observer = _shard_calls().observer
    if observer is not None:  # it compares the workers' orders itself
        iterable = observer(iterable)
    elif comparison is not None:
        stream = iter(iterable)
        iterable = itertools.chain(_compared_start(stream, comparison), stream)
    yield from divide(iterable)


def _padded_share(whole: Iterable[T], rank: int, world_size: int) -> Iterator[T]:
    """Yield one item of each round of `world_size`. The first items fill a short last round."""
    stream = iter(whole)
    first_round = list(itertools.islice(stream, world_size))
    current = first_round
    while len(current) == world_size:
        yield current[rank]
        current = list(itertools.islice(stream, world_size))
    if rank < len(current):
        yield current[rank]
    elif current:
        yield first_round[(rank - len(current)) % len(first_round)]


def distributed_marker() -> dict[str, object]:
    """Return what to add to a dataset's state on its way to a worker of a distributed run."""
    if is_pickling_for_worker() and _is_distributed():
        return {"_lazyres_distributed": _DistributedMarker()}
    return {}


class _DistributedMarker:
    """Unpickling this tells a spawned worker that its parent is one of several ranks."""

    was_received = False

    def __reduce__(self) -> tuple[Any, ...]:
        return setattr, (_DistributedMarker, "was_received", True)


def _is_distributed() -> bool:
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return bool(dist.get_world_size() > 1)
    # A spawned worker has no process group, but has the marker or the launcher's environment.
    is_launched = os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1")
    return _DistributedMarker.was_received or is_launched


# Noticing that a loader's workers have different items, whose shares would overlap.


@dataclasses.dataclass
class _ShardCalls:
    has_been_called: bool = False
    observer: StreamObserver | None = None


_shard_calls = process_local(_ShardCalls)


def observe_streams(observer: StreamObserver | None) -> None:
    """Have `observer` wrap each stream that this process divides by position, as `check` does."""
    _shard_calls().observer = observer


class _Comparison:
    """What the workers of one loader have seen at each position.

    The stock loader has no channel between its workers, so they append to one temporary file.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        call_at_exit(self._remove)

    def require_same(self, position: int, seen: object) -> None:
        """Raise if another worker has already seen something else at this position."""
        start = f"{position:08} "
        line = start + hashlib.sha256(ascii(seen).encode()).hexdigest()
        try:
            with self._path.open("a") as file:
                print(line, file=file)
            lines = self._path.read_text().splitlines()
        except OSError:  # the disk is full, or a worker that has ended has removed the file
            return
        for other in lines:
            is_complete = len(other) == len(line)  # else its worker is still writing it
            if other.startswith(start) and is_complete and other != line:
                raise ValueError(
                    "The workers give shard() different items, or a stream in different orders, so "
                    "samples would be lost and repeated. Pass a list of the same keys in every "
                    "worker, which each may shuffle: shard(keys), and not a generator over them. "
                    "Read, draw and augment after shard()."
                )

    def _remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def _first_comparison() -> _Comparison | None:
    """Return a comparison with the other workers, if this is a worker's first call of `shard`.

    Later calls are not compared: after an epoch that was cut short, they would not pair up.
    """
    worker = worker_info()
    parent = multiprocessing.parent_process()
    if worker is None or worker.num_workers == 1 or parent is None:
        return None
    if _shard_calls().has_been_called:
        return None
    _shard_calls().has_been_called = True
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
        return _Comparison(Path(tempfile.gettempdir(), f"lazyres-shard-{name}"))
    except OSError:  # no folder can be written to
        return None


def _is_called_in_loop() -> bool:
    """Whether a function of the worker's dataset has got here from within a loop's body."""
    for frame, _ in traceback.walk_stack(None):
        package = package_of(frame.f_globals)
        if package == "multiprocessing":  # beyond this, a forked worker has the training loop
            return False
        if package in ("lazyres", "torch"):
            continue
        # At a loop's very start the frame only asks for the next item, as from a wrapped stream.
        if any(frame.f_lasti in loop[1:] for loop in loops(frame.f_code)):
            return True
    return False


def _compared_start(stream: Iterator[T], comparison: _Comparison) -> Iterator[T]:
    for position, item in enumerate(itertools.islice(stream, _COMPARED_ITEMS)):
        comparison.require_same(position, _names_of(item))
        yield item


def _names_of(item: Any) -> Sequence[_Name]:
    """Return what tells a stream's item from the others. Its arrays and floats may be augmented."""
    if is_subclass(type(item), "torch", "Tensor") and item.ndim == 0:  # as from torch.randperm
        item = item.item()
    name = _as_name(item)
    if name is not None:
        return [name]
    names = [_as_name(part) for part in _parts(item).values()]
    texts = [name for name in names if isinstance(name, str)]
    integers = [name for name in names if isinstance(name, int)]
    return sorted(texts) or sorted(integers)


# Ordering a list by its content.


def _in_memory(iterable: Any) -> Sequence[Any] | None:
    """Return the items by position if they are all in memory, and None for a stream."""
    kind = type(iterable)
    is_column = is_subclass(kind, "pandas", "Series") or is_subclass(kind, "pandas", "Index")
    if is_column or isinstance(iterable, _IN_MEMORY):
        return list(iterable)
    # A subclass of ndarray, such as a memmap, may be too large to read.
    is_array = kind is getattr(sys.modules.get("numpy"), "ndarray", None)
    if is_array or is_subclass(kind, "torch", "Tensor"):
        rows: Sequence[Any] = iterable
        return rows
    return None


def _positions_by_content(items: Sequence[Any], comparison: _Comparison | None) -> Sequence[int]:
    """Return the items' positions, in an order of their content that all workers and ranks have."""
    if len(items) == 0:
        return []
    if is_subclass(type(items), "torch", "Tensor"):
        items = _as_array(items)
    positions: Sequence[int]
    keys = _array_keys(items)
    if keys is not None:
        positions = keys.argsort(kind="stable")
    else:
        keys = _sort_keys(items)
        positions = sorted(range(len(keys)), key=keys.__getitem__)
    if comparison is not None:
        spread = positions[:: len(positions) // _COMPARED_ITEMS + 1]
        comparison.require_same(0, [len(keys), *(keys[position] for position in spread)])
    return positions


def _array_keys(items: Any) -> Any:
    """Return an array of sort keys if `items` is an array that NumPy can sort, or else None."""
    if not is_subclass(type(items), "numpy", "ndarray"):
        return None
    if items.dtype.kind not in "biufSU" or not items.size:  # neither numbers nor text
        return None
    if items.ndim == 1:
        return items
    if items.dtype == "longdouble":  # its bytes include padding
        return None
    rows = sys.modules["numpy"].ascontiguousarray(items).reshape(len(items), -1)
    return rows.view(f"S{rows[0].nbytes}").ravel()


def _sort_keys(items: Sequence[Any]) -> Sequence[Any]:
    """Return for each item a key that is alike in any process, and equal only for equal items."""
    names = [_as_name(item) for item in items]
    if set(map(type, names)) in ({str}, {int}):
        return names
    # Rows often have a part that names them. The others may then be large, or differ by worker.
    for column in _name_columns(items):
        if len(set(column)) == len(items):
            return column
    try:
        digests = _ContentDigests()
        return [digests.of(item) for item in items]
    except Exception as error:
        raise TypeError(
            "shard() divides a list by its items' content, since each worker may have shuffled it, "
            f"and cannot compare these items: {error}. Shard their keys or indices instead. If "
            "all workers have the list in one order, you may also pass iter(items)."
        ) from error


def _name_columns(items: Sequence[Any]) -> Iterator[list[_Name | None]]:
    """Yield each part that is text in all items, and then each that is an integer in all."""
    rows = [_parts(item) for item in items]
    labels = sorted((label for label in rows[0] if type(label) in (str, int)), key=repr)
    for kind in (str, int):
        for label in labels:
            if type(_as_name(rows[0][label])) is kind:
                column = [_as_name(row.get(label)) for row in rows]
                if set(map(type, column)) == {kind}:
                    yield column


def _parts(item: object) -> Mapping[Any, object]:
    if isinstance(item, dict):
        return item
    if isinstance(item, tuple | list):
        return dict(enumerate(item[:_MOST_NAMING_PARTS]))
    return getattr(item, "__dict__", {})


def _as_name(value: object) -> _Name | None:
    if type(value) is str or type(value) is int:
        return value
    convert = _conversion_to_name(type(value))
    return None if convert is None else convert(value)


@cached_per_class
def _conversion_to_name(kind: type) -> Callable[[Any], _Name] | None:
    if issubclass(kind, os.PathLike):
        return os.fsdecode
    if is_subclass(kind, "numpy", "integer"):
        return int
    if is_subclass(kind, "numpy", "str_"):
        return str
    return None


class _ContentDigests:
    """Digests of content. A pickle would not do: it shows addresses, and the order of sets."""

    def __init__(self) -> None:
        # Many items may refer to one object. Each is kept alive, so that no other gets its id.
        self._by_id: dict[int, tuple[object, bytes]] = {}

    def of(self, value: Any) -> bytes:
        if type(value) in _PRINTABLE:
            return ascii(value).encode()
        if type(value) in (list, tuple) and _PRINTABLE.issuperset(map(type, value)):  # in one step
            return hashlib.sha256(ascii(value).encode()).digest()
        if id(value) not in self._by_id:
            digest = hashlib.sha256(type(value).__name__.encode())
            for piece in self._pieces(value):
                digest.update(b"%d:%b" % (len(piece), piece))
            self._by_id[id(value)] = (value, digest.digest())
        return self._by_id[id(value)][1]

    def _pieces(self, value: Any) -> list[bytes]:
        if is_subclass(type(value), "torch", "Tensor"):
            value = _as_array(value)
        kind = type(value)
        if is_subclass(kind, "h5py", "HLObject"):
            return [self.of((value.file.filename, value.name))]
        if isinstance(value, bytes | bytearray):
            return [bytes(value)]
        if is_subclass(kind, "numpy", "ndarray") or is_subclass(kind, "numpy", "generic"):
            if value.dtype.hasobject or value.dtype.names:  # pointers, or padding between fields
                return [self.of(value.tolist())]
            return [f"{value.dtype} {value.shape}".encode(), value.tobytes()]
        if isinstance(value, list | tuple):
            return [self.of(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(self.of(item) for item in value)
        if isinstance(value, dict):
            return sorted(self.of(pair) for pair in value.items())
        if isinstance(value, type | types.BuiltinFunctionType):
            return [value.__qualname__.encode()]
        # Lambdas and local functions share their names, and fail in `__reduce_ex__`.
        if isinstance(value, types.FunctionType) and "<" not in value.__qualname__:
            return [value.__qualname__.encode()]
        reduced = value.__reduce_ex__(2)
        return [self.of(list(part) if isinstance(part, Iterator) else part) for part in reduced]


def _as_array(tensor: Any) -> Any:
    if tensor.dtype is sys.modules["torch"].bfloat16:  # NumPy has no such type
        tensor = tensor.float()
    return tensor.numpy(force=True)
