"""Putting lambdas and local functions into any pickle, also one that the stock loader makes.

cloudpickle makes a pickle of its own for them, inside the outer one. Whatever a lambda has captured
would be copied into it: `lambda: connect(self.url)` would bring a second dataset. So such objects
are left out of the inner pickle, and travel beside it in the outer one.
"""

import collections
import functools
import gc
import io
import itertools
import pickle
import types
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import cloudpickle

from lazyres.loading.dataset_pickling import WorkerPickler, defined_by_script
from lazyres.retrofit.objects import container_type, is_opaque, values
from lazyres.system.private.multiprocessing import is_pickling_for_worker

_OBJECTS, _WIDTH = 20_000, 256

_is_inside = ContextVar("lazyres_by_value", default=False)
_is_opaque: Callable[[Any], bool] = functools.lru_cache(maxsize=1024)(is_opaque)


class ByValue:
    """Unpickles as `value`. The objects for which `is_outside` holds go by the outer pickle."""

    def __init__(self, value: object, is_outside: Callable[[Any], bool]) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file, is_outside)
        pickler.dump(value)
        self._arguments = file.getvalue(), pickler.outside

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, self._arguments


def with_lambdas(state: object, owner: object) -> object:
    """What to pickle for a worker in the place of `owner`'s state, which may hold lambdas.

    Only the objects that lead to a lambda go into the inner pickle. So a list of rows or a random
    generator that two datasets share is still one object in the worker.
    """
    if _is_inside.get():
        return state
    seen, leading = _ways_to_lambdas(state, owner)
    if not leading:
        return state

    def is_outside(value: Any) -> bool:
        if issubclass(type(value), type):  # `lazyres.DataLoader` must see each class that it sends
            return bool(value.__module__ != "builtins")
        is_tensor_data = type(value).__name__ == "UntypedStorage"  # which `check` must not share
        return is_tensor_data or (id(value) in seen and id(value) not in leading)

    token = _is_inside.set(True)
    try:
        return ByValue(state, is_outside)
    finally:
        _is_inside.reset(token)


def _ways_to_lambdas(state: object, owner: object) -> tuple[dict[int, object], set[int]]:
    """The objects near the top of `state` by id, and the ids of those that lead to a lambda."""
    seen, holders = {id(owner): owner, id(state): state}, collections.defaultdict(list)
    queue, found = collections.deque([state]), []
    while queue and len(seen) < _OBJECTS:
        value = queue.popleft()
        if type(value) is types.FunctionType:
            if _can_import(value):
                continue
            found.append(id(value))
            cells = gc.get_referents(*value.__closure__ or ())
            children: Iterable[Any] = [*cells, *(value.__defaults__ or ())]
        elif (base := container_type(value)) and base.__len__(value) > _WIDTH:
            # Rows are much alike, so the first few stand for all.
            children = [*itertools.islice(values(value), 16), *_default_factory(value)]
        else:
            children = gc.get_referents(value)
        for child in children:
            if not (issubclass(type(child), type) or _is_opaque(type(child))):
                holders[id(child)].append(id(value))
                if id(child) not in seen:
                    seen[id(child)] = child
                    queue.append(child)
    leading: set[int] = set()
    while found:
        if (each := found.pop()) not in leading:
            leading.add(each)
            found += holders[each]
    return seen, leading


def _can_import(function: types.FunctionType) -> bool:
    name = function.__qualname__
    is_guarded = function.__module__ == "__main__" and name.split(".")[0] not in defined_by_script()
    return "<" not in name and not is_guarded


def _default_factory(container: object) -> list[Any]:
    return [container.default_factory] if isinstance(container, collections.defaultdict) else []


class _Pickler(WorkerPickler):
    def __init__(self, file: io.BytesIO, is_outside: Callable[[Any], bool]) -> None:
        if not (for_worker := is_pickling_for_worker()):  # no tensor may go by shared memory
            object.__setattr__(self, "dispatch_table", cloudpickle.Pickler.dispatch_table)
        # A worker uses the script's own classes, since a sample of a copy could not come back.
        super().__init__(file, prefer_main=for_worker)
        self._is_outside = is_outside
        self.outside: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if not self._is_outside(value):
            return None
        self.outside.append(value)
        return len(self.outside) - 1


class _Unpickler(pickle.Unpickler):
    outside: list[Any]

    def persistent_load(self, number: int) -> Any:
        return self.outside[number]


def _load(data: bytes, outside: list[Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.outside = outside
    return unpickler.load()
