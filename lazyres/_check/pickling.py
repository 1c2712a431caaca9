"""Testing whether an object gets through pickle, without copying its bulk data."""

import collections
import contextlib
import copyreg
import io
import itertools
import pickle
import types
from collections.abc import Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, NoReturn

from lazyres._check.events import CaughtError
from lazyres._check.memory_use import is_arrow_column
from lazyres._objects.pickling import (
    MAIN_MODULES,
    ByValuePickler,
    LookupUnpickler,
    Script,
    is_definition,
    outermost_name,
)
from lazyres._objects.walk import ATOMS, container_type, length, values
from lazyres._os.children import call_by
from lazyres._os.private.multiprocessing import as_if_spawning

#: Objects by their ids.
ById = dict[int, object]
#: Neighbouring items of a container, each with its key or index.
Chunk = list[tuple[object, object]]

# A longer container is tested in chunks of this many items.
_CHUNK_LENGTH = 1024
# Millions of objects of one class would take minutes, and say no more than the first thousands.
_MOST_CHUNKS_ALIKE = 16
# To pickle one of these moves its data to shared memory, or opens it anew for the receiver.
_HANDED_OVER = {
    "torch.storage.UntypedStorage",
    "socket.socket",
    "multiprocessing.connection.Connection",
    "multiprocessing.connection.PipeConnection",
}

#: Copies are never freed: their `__del__` might remove a folder that the original still uses.
kept_alive: list[object] = []


class NotImportable(Exception):
    """Pickle finds a class or function here, but a worker would not."""


class PickleFailure(NamedTuple):
    #: False if the object was dumped, and then failed to load.
    at_dump: bool
    error: CaughtError


class PickleTester:
    """Pickles and unpickles objects, and remembers what was in them.

    Args:
        script: With one, objects go as to a spawned worker. With None, as a sample comes back.
        by_value: Whether definitions go by value where they must, as in `lazyres.DataLoader`.
        deadline: When to give up. Pass one only to test in the user's own process. Nothing is then
            unpickled, since a copy's `__setstate__` could change the original's lists and arrays.
    """

    def __init__(
        self, script: Script | None, by_value: bool = False, deadline: float | None = None
    ) -> None:
        self.script = script
        self.by_value = by_value
        self.deadline = deadline
        #: The arrays, tensors and long containers that would travel.
        self.bulk: ById = {}
        #: The names that a worker will look up in `__main__`.
        self.from_main: set[str] = set()
        #: The ids of the values that did not get through.
        self.failed: set[int] = set()
        # By a container's id. The container is kept, so that no other object can get its id.
        self._chunks: dict[int, tuple[object, list[Chunk]]] = {}
        # How many full chunks have had each set of types.
        self._chunks_alike: collections.Counter[frozenset[type]] = collections.Counter()

    @property
    def is_in_caller(self) -> bool:
        return self.deadline is not None

    def send(self, value: object, trusted: ById | None = None) -> PickleFailure | None:
        """Dump and load `value`. The `trusted` objects in it are passed through untested."""
        if self.deadline is None:
            return self._send(value, trusted or {})
        return call_by(self.deadline, lambda: self._send(value, trusted or {}))

    def can_send_by_value(self, value: object, trusted: ById | None = None) -> bool:
        tester = PickleTester(self.script, by_value=True, deadline=self.deadline)
        return tester.send(value, trusted) is None

    def chunks_to_test(self, container: object) -> list[Chunk]:
        """Return a container's items, leaving out plain data and most objects of a common kind."""
        if id(container) not in self._chunks:
            chunks: list[Chunk] = []
            for keys, items in _chunks_with_objects(container):
                kinds = frozenset(map(type, items))
                if len(items) == _CHUNK_LENGTH:
                    self._chunks_alike[kinds] += 1
                if not chunks or self._chunks_alike[kinds] <= _MOST_CHUNKS_ALIKE:
                    chunks.append(list(zip(keys, items, strict=False)))
            self._chunks[id(container)] = container, chunks
        return self._chunks[id(container)][1]

    def _send(self, value: object, trusted: ById) -> PickleFailure | None:
        file = io.BytesIO()
        at_dump = True
        try:
            pickler = _TestPickler(file, self, trusted)
            with as_if_spawning() if self.script else contextlib.nullcontext():
                pickler.dump(value)
            at_dump = False
            if not self.is_in_caller:
                unpickler = LookupUnpickler(file.getvalue(), pickler.look_up)
                kept_alive.append(unpickler)  # if loading fails, its memo has the copies so far
                kept_alive.append(unpickler.load())
        except (Exception, SystemExit) as error:
            self.failed.add(id(value))
            return PickleFailure(at_dump, CaughtError.of(error))
        return None


def _chunks_with_objects(container: object) -> Iterator[tuple[Iterable[object], list[object]]]:
    """Yield the keys and the items of each chunk of a container that is not plain data."""
    base = container_type(container)
    is_dict = issubclass(base, dict)
    if not is_dict and ATOMS.issuperset(map(type, values(container))):
        return
    all_keys = iter(base.keys(container) if is_dict else ())
    all_items = values(container)
    for start in range(0, length(container), _CHUNK_LENGTH):
        keys = list(itertools.islice(all_keys, _CHUNK_LENGTH))
        items = list(itertools.islice(all_items, _CHUNK_LENGTH))
        try:
            _PlainDataPickler().dump((keys, items))
        except (pickle.PicklingError, RecursionError, ValueError):
            yield (keys if is_dict else itertools.count(start)), items


class _PlainDataPickler(pickle.Pickler):
    """Refuses all but the builtin numbers, strings and containers. It runs no hooks of a value."""

    def __init__(self) -> None:
        super().__init__(types.SimpleNamespace(write=len), pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: object) -> NoReturn:
        raise pickle.PicklingError("not plain data")


class _ChunkList:
    """Pickles as a list, without being taken for a long one that is itself to be left out."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self._chunks = chunks

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self._chunks)


class _TestPickler(ForkingPickler):
    """The stock loader's pickler, but it leaves out what needs no test or must not be touched."""

    def __init__(self, file: io.BytesIO, tester: PickleTester, trusted: ById) -> None:
        import numpy as np
        import torch

        super().__init__(file)
        self._tester = tester
        self._trusted = trusted
        self._array_types = (np.ndarray, np.memmap)
        self._tensor_types = (torch.Tensor, torch.nn.Parameter)
        self._left_out: ById = {}

    def look_up(self, persistent_id: tuple[int, object]) -> object:
        return self._left_out[persistent_id[0]]

    def persistent_id(self, value: Any) -> tuple[int, _ChunkList | None] | None:
        """Leave out trusted objects, arrays, long containers, and definitions that go another way.

        `look_up` puts the originals back. Of a long container, only `chunks_to_test` is pickled.
        """
        kind = type(value)
        tester = self._tester
        if kind in ATOMS:
            return None
        if tester.is_in_caller and f"{kind.__module__}.{kind.__name__}" in _HANDED_OVER:
            return id(value), None
        chunks = None
        if id(value) not in self._trusted:
            is_long = kind in (list, tuple, dict, set, frozenset) and len(value) > _CHUNK_LENGTH
            if not is_long and not self._is_buffer(value) and not self._is_sent_otherwise(value):
                return None
            tester.bulk[id(value)] = value
            if is_long and id(value) not in self._left_out:
                # A persistent id is itself pickled and loaded, so the items put in it are tested.
                chunks = _ChunkList(tester.chunks_to_test(value))
        self._left_out[id(value)] = value
        return id(value), chunks

    def reducer_override(self, value: Any) -> Any:
        tester = self._tester
        if tester.script and is_definition(value):
            obstacle = tester.script.obstacle(value)
            if obstacle:
                raise NotImportable(f"{value.__qualname__} {obstacle}")
            if value.__module__ in MAIN_MODULES:
                tester.from_main.add(outermost_name(value))
        elif tester.is_in_caller and type(value) not in self.dispatch_table:
            _ask_for_setstate(value)
        return NotImplemented

    def _is_buffer(self, value: Any) -> bool:
        """Whether it is an array of numbers, which is certain to pickle."""
        if type(value) in self._tensor_types:
            return bool(value.is_leaf or not value.requires_grad)
        if type(value) in self._array_types:
            return not value.dtype.hasobject
        return is_arrow_column(type(value))

    def _is_sent_otherwise(self, value: Any) -> bool:
        """Whether it is a definition that arrives, although pickle may not find it by name."""
        if not is_definition(value):
            return False
        script = self._tester.script
        if script is None:
            # A sample holds a class of `__main__`. If the script has no guard, this worker was sent
            # a copy, which pickle cannot find by name. The main process will find its own class.
            is_global = value.__module__ == "__main__" and "<locals>" not in value.__qualname__
            return is_global and isinstance(value, type)
        if self._tester.by_value and script.must_send(value):
            # This raises if the definition has captured a lock, say.
            ByValuePickler(io.BytesIO(), for_worker=False).dump(value)
            return True
        return False


def _ask_for_setstate(value: object) -> None:
    """Take the one step of loading that a `__getattr__` can break, on a blank instance."""
    namespaces = [vars(base) for base in type(value).__mro__]
    if not any("__getattr__" in names for names in namespaces):
        return
    if any("__setstate__" in names for names in namespaces):
        return
    recipe: list[Any] = [*value.__reduce_ex__(pickle.DEFAULT_PROTOCOL), None, None]
    make, arguments, state = recipe[:3]
    if make is vars(copyreg)["__newobj__"] and state is not None:
        blank = make(*arguments)
        kept_alive.append(blank)
        if hasattr(blank, "__setstate__"):
            blank.__setstate__({})
