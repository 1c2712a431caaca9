"""Send an object through pickle as a spawned worker's dataset goes, without copying its bulk."""

import collections
import contextlib
import copyreg
import io
import itertools
import marshal
import pickle
import types
from collections.abc import Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import cloudpickle

from lazyres._check.events import CaughtError
from lazyres._check.memory_use import is_arrow_column
from lazyres._objects import walk as objects
from lazyres._objects.pickling import Script
from lazyres._os.children import call_by
from lazyres._os.private.multiprocessing import as_if_spawning

_CHUNK = 1024
# Millions of objects of one class would take minutes, and say no more than the first thousands.
_CHUNKS_ALIKE = 16
# To pickle one of these moves its data to shared memory, or opens it anew for the receiver.
_HANDED_OVER = {
    *("torch.storage.UntypedStorage", "socket.socket"),
    *("multiprocessing.connection.Connection", "multiprocessing.connection.PipeConnection"),
}

#: Copies are never freed: their `__del__` might remove a folder that the original still uses.
kept_alive: list[object] = []


class NotImportable(Exception):
    """Pickle finds a class or function here, but a worker would not."""


class PickleFailure(NamedTuple):
    #: False if the object was dumped, and then failed to load.
    at_dump: bool
    failure: CaughtError


def _untested_chunks(container: Any) -> Iterator[tuple[Iterable[Any], list[Any]]]:
    """A container's keys and items, in runs, without the runs that are plain data."""
    base = objects.container_type(container)
    is_dict = issubclass(base, dict)
    if not is_dict and objects.ATOMS.issuperset(map(type, objects.values(container))):
        return
    values = objects.values(container)
    keys = iter(base.keys(container)) if is_dict else None
    for start in range(0, base.__len__(container), _CHUNK):
        chunk = list(itertools.islice(values, _CHUNK))
        names = list(itertools.islice(keys, _CHUNK)) if keys else None
        try:
            marshal.dumps((names, chunk))  # several times as fast as pickle, and runs no hooks
        except (ValueError, TypeError, BufferError):
            yield names or itertools.count(start), chunk


class PickleTester:
    """Pickles and unpickles objects, and remembers what was in them.

    With a `script` they go as to a spawned worker, and without one as a sample comes back from it.
    `by_value` sends classes and functions that workers cannot import, as `lazyres.DataLoader` does.

    A `deadline` means that this is the caller's own process. Nothing is then unpickled, since a
    copy's `__setstate__` would be given the original's lists and arrays, and could change them.
    """

    def __init__(
        self, script: Script | None, by_value: bool = False, deadline: float | None = None
    ) -> None:
        self.script, self.by_value, self.deadline = script, by_value, deadline
        #: By id: the arrays, tensors and long containers that would travel.
        self.bulk: dict[int, Any] = {}
        #: The names that a worker will look up in `__main__`.
        self.from_main: set[str] = set()
        #: The ids of the values that did not get through.
        self.failed: set[int] = set()
        self._untested: dict[int, tuple[Any, list[Any]]] = {}
        self._tested: collections.Counter[frozenset[type]] = collections.Counter()

    def send(self, value: Any, trusted: dict[int, Any] | None = None) -> PickleFailure | None:
        """Dump and load `value`. The `trusted` objects, by id, are passed through untested."""
        if self.deadline is None:
            return self._send(value, trusted or {})
        return call_by(self.deadline, lambda: self._send(value, trusted or {}))

    def can_send_by_value(self, value: Any, trusted: dict[int, Any] | None = None) -> bool:
        return not PickleTester(self.script, True, self.deadline).send(value, trusted)

    def _send(self, value: Any, trusted: dict[int, Any]) -> PickleFailure | None:
        file, at_dump = io.BytesIO(), True
        try:
            pickler = _Pickler(file, self, trusted)
            with as_if_spawning() if self.script else contextlib.nullcontext():
                pickler.dump(value)
            if self.deadline is None:
                at_dump = False
                file.seek(0)
                unpickler = _Unpickler(file, pickler.passed)
                kept_alive.append(unpickler)
                kept_alive.append(unpickler.load())
        except (Exception, SystemExit) as error:
            self.failed.add(id(value))
            return PickleFailure(at_dump, CaughtError.of(error))
        return None

    def untested_items(self, container: Any) -> list[Any]:
        """The runs of (key, item) that are worth testing."""
        if id(container) not in self._untested:
            kept: list[Any] = []
            for keys, values in _untested_chunks(container):
                kinds = frozenset(map(type, values))
                self._tested[kinds] += len(values) == _CHUNK
                if not kept or self._tested[kinds] <= _CHUNKS_ALIKE:
                    kept.append(list(zip(keys, values, strict=False)))
            self._untested[id(container)] = container, kept
        return self._untested[id(container)][1]


class _Pickler(ForkingPickler):
    def __init__(self, file: io.BytesIO, tester: PickleTester, trusted: dict[int, Any]) -> None:
        import numpy as np
        import torch

        super().__init__(file)
        self._tester, self._trusted = tester, trusted
        self._arrays, self._tensors = (np.ndarray, np.memmap), (torch.Tensor, torch.nn.Parameter)
        self.passed: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> Any:
        kind, contents = type(value), None
        if kind in objects.ATOMS:
            return None
        if self._tester.deadline and f"{kind.__module__}.{kind.__name__}" in _HANDED_OVER:
            return id(value), None
        if id(value) not in self._trusted:
            is_long = kind in (list, tuple, dict, set, frozenset) and len(value) > _CHUNK
            is_passed = self._is_buffer(value) or self._is_callers_class(value)
            if not is_long and not is_passed and not self._goes_by_value(value):
                return None
            self._tester.bulk[id(value)] = value
            if is_long and id(value) not in self.passed:
                # A persistent id is itself pickled and loaded, so the items put in it are tested.
                contents = _Items(self._tester.untested_items(value))
        self.passed[id(value)] = value
        return id(value), contents

    def _is_callers_class(self, value: Any) -> bool:
        """A class of the main script in a sample. The main process can always look it up.

        This worker may not: without a `__main__` guard it has been sent a copy of the class.
        """
        is_class = not self._tester.script and issubclass(type(value), type)
        return is_class and value.__module__ == "__main__" and "<locals>" not in value.__qualname__

    def _goes_by_value(self, value: Any) -> bool:
        script = self._tester.script
        if not (script and self._tester.by_value and is_definition(value)):
            return False
        is_hidden = value.__module__ == "__main__" and script.obstacle(value)
        if not is_hidden and "<" not in value.__qualname__:
            return False
        cloudpickle.dumps(value)  # which fails if it has captured a lock, say
        return True

    def _is_buffer(self, value: Any) -> bool:
        if is_arrow_column(type(value)):
            return True
        if type(value) in self._tensors:
            return value.is_leaf or not value.requires_grad
        return type(value) in self._arrays and not value.dtype.hasobject

    def reducer_override(self, value: Any) -> Any:
        if self._tester.script and is_definition(value):
            if obstacle := self._tester.script.obstacle(value):
                raise NotImportable(f"{value.__qualname__} {obstacle}")
            if value.__module__ in ("__main__", "__mp_main__"):
                self._tester.from_main.add(value.__qualname__.partition(".")[0])
        elif self._tester.deadline and type(value) not in self.dispatch_table:
            _ask_for_setstate(value)
        return NotImplemented


def _ask_for_setstate(value: Any) -> None:
    """The one step of loading that a `__getattr__` breaks, on a blank instance."""
    kind = type(value)
    has = [any(name in vars(b) for b in kind.__mro__) for name in ("__getattr__", "__setstate__")]
    if has == [True, False]:
        recipe: list[Any] = [*value.__reduce_ex__(pickle.DEFAULT_PROTOCOL), None, None]
        make, arguments, state = recipe[:3]
        if make is vars(copyreg)["__newobj__"] and state is not None:
            kept_alive.append(blank := make(*arguments))
            getattr(blank, "__setstate__", id)({})


def is_definition(value: object) -> bool:
    return issubclass(type(value), type | types.FunctionType)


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
