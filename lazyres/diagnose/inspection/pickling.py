"""Send an object through pickle as a spawned worker's dataset goes, without copying its bulk."""

from __future__ import annotations

import collections
import contextlib
import io
import itertools
import marshal
import multiprocessing.context
import os
import pickle
import types
from collections.abc import Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from lazyres.diagnose.inspection import graph
from lazyres.diagnose.inspection.script import Script
from lazyres.diagnose.sandbox.journal import Failure

_CHUNK = 1024
# Millions of objects of one class would take minutes, and say no more than the first thousands.
_CHUNKS_ALIKE = 16

#: Until the process is gone: a copy's `__del__` might remove a folder that the original still uses.
kept_alive: list[object] = []


class NotImportable(Exception):
    """Pickle finds a class or function here, but a worker would not."""


class Refusal(NamedTuple):
    #: False if the object was dumped, and then failed to load.
    at_dump: bool
    failure: Failure


def _doubtful_chunks(container: Any) -> Iterator[tuple[Iterable[Any], list[Any]]]:
    """A container's keys and items, in runs, without the runs that are plain data."""
    base = graph.container_type(container)
    if base is not dict and graph.ATOMS.issuperset(map(type, graph.values(container))):
        return
    values = graph.values(container)
    keys = iter(dict.keys(container)) if base is dict else None
    for start in range(0, base.__len__(container), _CHUNK):
        chunk = list(itertools.islice(values, _CHUNK))
        names = list(itertools.islice(keys, _CHUNK)) if keys else None
        try:
            marshal.dumps((names, chunk))  # several times as fast as pickle, and runs no hooks
        except (ValueError, TypeError, BufferError):
            yield names or itertools.count(start), chunk


class Courier:
    """Tries round trips, and remembers what they carried.

    With a `script` they lead to a worker that is being spawned, and without one back from a worker.
    """

    def __init__(self, script: Script | None) -> None:
        self.script = script
        #: By id: the arrays, tensors and long containers that would travel.
        self.bulk: dict[int, Any] = {}
        #: The names that a worker will look up in `__main__`.
        self.from_main: set[str] = set()
        self._doubtful: dict[int, tuple[Any, list[Any]]] = {}
        self._tested: collections.Counter[frozenset[type]] = collections.Counter()

    def send(self, value: Any, trusted: dict[int, Any] | None = None) -> Refusal | None:
        """Dump and load `value`. The `trusted` objects, by id, are passed through untested."""
        file, at_dump = io.BytesIO(), True
        try:
            pickler = _Pickler(file, self, trusted or {})
            with _starting_a_process() if self.script else contextlib.nullcontext():
                pickler.dump(value)
            at_dump = False
            file.seek(0)
            unpickler = _Unpickler(file, pickler.passed)
            kept_alive.append(unpickler)
            kept_alive.append(unpickler.load())
        except (Exception, SystemExit) as error:
            return Refusal(at_dump, Failure.of(error))
        return None

    def doubtful(self, container: Any) -> list[Any]:
        """The runs of (key, item) that are worth testing."""
        if id(container) not in self._doubtful:
            kept: list[Any] = []
            for keys, values in _doubtful_chunks(container):
                kinds = frozenset(map(type, values))
                self._tested[kinds] += len(values) == _CHUNK
                if not kept or self._tested[kinds] <= _CHUNKS_ALIKE:
                    kept.append(list(zip(keys, values, strict=False)))
            self._doubtful[id(container)] = container, kept
        return self._doubtful[id(container)][1]


class _Pickler(ForkingPickler):
    def __init__(self, file: io.BytesIO, courier: Courier, trusted: dict[int, Any]) -> None:
        import numpy as np
        import torch

        super().__init__(file)
        self._courier, self._trusted = courier, trusted
        self._arrays, self._tensors = (np.ndarray, np.memmap), (torch.Tensor, torch.nn.Parameter)
        self.passed: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> Any:
        kind, contents = type(value), None
        if kind in graph.ATOMS:
            return None
        if id(value) not in self._trusted:
            is_long = kind in (list, tuple, dict, set, frozenset) and len(value) > _CHUNK
            if not is_long and not self._is_numbers(value) and not self._is_going_home(value):
                return None
            self._courier.bulk[id(value)] = value
            if is_long and id(value) not in self.passed:
                # An id is itself pickled and loaded, which tests the items that ride in it.
                contents = _Items(self._courier.doubtful(value))
        self.passed[id(value)] = value
        return id(value), contents

    def _is_going_home(self, value: Any) -> bool:
        """A class of the main script's. The worker of an unguarded one has it, but not by name."""
        is_class = not self._courier.script and issubclass(type(value), type)
        return is_class and value.__module__ == "__main__" and "<locals>" not in value.__qualname__

    def _is_numbers(self, value: Any) -> bool:
        if type(value) in self._tensors:
            return value.is_leaf or not value.requires_grad
        return type(value) in self._arrays and not value.dtype.hasobject

    def reducer_override(self, value: Any) -> Any:
        if self._courier.script and issubclass(type(value), type | types.FunctionType):
            if obstacle := self._courier.script.obstacle(value):
                raise NotImportable(f"{value.__qualname__} {obstacle}")
            if value.__module__ in ("__main__", "__mp_main__"):
                self._courier.from_main.add(value.__qualname__.partition(".")[0])
        return NotImplemented


class _Items:
    """Pickles as a list, without being taken for a long one that needs an id of its own."""

    def __init__(self, chunks: list[Any]) -> None:
        self.chunks = chunks

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self.chunks)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, passed: dict[int, Any]) -> None:
        super().__init__(file)
        self._passed = passed

    def persistent_load(self, pid: tuple[int, Any]) -> Any:
        return self._passed[pid[0]]


class _Launch:
    """Stands in for the process being started. Locks and queues pickle only while there is one."""

    class DupFd(NamedTuple):
        fd: int

        def detach(self) -> int:
            return os.dup(self.fd)

    def duplicate_for_child(self, fd: int) -> int:
        return fd


@contextlib.contextmanager
def _starting_a_process() -> Iterator[None]:
    announce = vars(multiprocessing.context)["set_spawning_popen"]
    announce(_Launch())
    try:
        yield
    finally:
        announce(None)
